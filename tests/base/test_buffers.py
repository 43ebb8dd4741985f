import ctypes
import mmap
import weakref

import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from nvstore.base.buffers import Budget, BufferPool, skip_bytes
from nvstore.base.units import KIB, MIB

repeatable = settings(derandomize=True, deadline=None, database=None)


async def test_small_claims_do_not_overtake_a_large_one_until_it_is_cancelled(nursery):
    budget, granted, large = Budget(10), [], trio.CancelScope()

    async def claim(size_bytes, scope):
        with scope:
            await budget.take(size_bytes)
            granted.append(size_bytes)

    await budget.take(6)
    for size_bytes, scope in ((10, large), (1, trio.CancelScope())):
        nursery.start_soon(claim, size_bytes, scope)
        await wait_all_tasks_blocked()
    assert granted == []
    assert not budget.try_take(1)
    large.cancel()
    await wait_all_tasks_blocked()
    assert (granted, budget.free_bytes) == ([1], 3)


async def test_a_claim_granted_as_it_is_cancelled_is_given_back():
    budget = Budget(10)
    await budget.take(10)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(budget.take, 4)
        await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
        budget.give(10)
    assert budget.free_bytes == 10


def test_a_buffer_is_aligned_and_is_reused_after_any_slice_of_it_returns():
    pool = BufferPool(MIB)
    first = pool.try_take(600 * KIB)
    assert len(first) == 600 * KIB
    assert ctypes.addressof(ctypes.c_char.from_buffer(first)) % mmap.PAGESIZE == 0
    assert pool.try_take(600 * KIB) is None
    pool.give(first[5:9])
    assert pool.try_take(MIB).obj is first.obj


@repeatable
@given(st.lists(st.integers(-MIB, MIB), max_size=50))
def test_lent_and_idle_buffers_together_fit_the_pool(steps):
    pool, lent, mapped = BufferPool(2 * MIB), [], weakref.WeakSet()
    for step in steps:
        if step > 0:
            lent += filter(None, [pool.try_take(step)])
            mapped.update(buffer.obj for buffer in lent)
        elif lent:
            pool.give(lent.pop(step % len(lent)))
        assert sum(map(len, mapped)) <= 2 * MIB


@repeatable
@given(st.lists(st.binary(max_size=5), max_size=5), st.integers(0, 30))
def test_skipping_bytes_leaves_the_rest(buffers, count):
    assert b"".join(skip_bytes(buffers, count)) == b"".join(buffers)[count:]
