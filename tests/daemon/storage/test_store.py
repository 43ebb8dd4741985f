import dataclasses

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import (
    AlreadyExists,
    CopyMissing,
    Corrupt,
    DeviceFailed,
    InvalidArgument,
    NoSpace,
)
from nvstore_daemon.storage.index import read_superblock
from tests.daemon.storage.rig import (
    CLUSTER_ID,
    InlineSystem,
    content,
    get,
    key,
    new_disk,
    open_store,
    put,
    put_request,
)


async def fill(store, first_number=0, **options):
    """Store one-block copies until there is no room, and return their numbers."""
    stored = []

    async def try_put(number):
        try:
            await put(store, number, **options)
            stored.append(number)
        except NoSpace:
            pass

    async with trio.open_nursery() as nursery:
        for number in range(first_number, first_number + 2 * store.capacity_bytes // BLOCK_BYTES):
            nursery.start_soon(try_put, number)
    return stored


@pytest.mark.parametrize("size_blocks", [1, 16, 17, 64, 65, 1024])
async def test_any_range_of_a_copy_reads_back_after_a_restart(size_blocks):
    disk = new_disk(2048)
    await put(open_store(disk), 1, size_blocks)
    store, data = open_store(disk), content(1, size_blocks)
    for first in (size_blocks - 1, size_blocks // 2, 0):
        assert await get(store, 1, size_blocks - first, first) == data[first * BLOCK_BYTES :]
    with pytest.raises(InvalidArgument):
        await get(store, 1, 1, size_blocks)
    with pytest.raises(CopyMissing):
        await get(store, 2)


@pytest.mark.parametrize("size_blocks", [1, 80])
async def test_a_key_is_never_overwritten_and_the_same_put_succeeds(size_blocks):
    store, other = open_store(new_disk()), content(2, size_blocks)
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(put, store, 1, size_blocks)
    assert store.used_bytes <= (size_blocks + 1) * BLOCK_BYTES
    with pytest.raises(AlreadyExists):
        await store.put(put_request(store.id, 1, other), memoryview(other))
    assert await get(store, 1, size_blocks) == content(1, size_blocks)


async def test_data_that_does_not_match_its_checksums_is_not_stored():
    store, data = open_store(new_disk()), content(1, 2)
    request = put_request(store.id, 1, data)
    with pytest.raises(Corrupt):
        await store.put(request, memoryview(data[:-1] + b"x"))
    with pytest.raises(Corrupt):
        await store.put(dataclasses.replace(request, shard=4), memoryview(data))
    assert store.used_bytes == 0


async def test_small_puts_that_arrive_together_share_a_hand_off_and_a_flush():
    disk, system = new_disk(), InlineSystem()
    store = open_store(disk, system)
    disk.writes = disk.flushes = 0
    async with trio.open_nursery() as nursery:
        for number in range(50):
            nursery.start_soon(put, store, number)
    assert (system.hand_offs, disk.writes, disk.flushes) == (1, 2, 1)


async def test_a_get_is_one_read_unless_its_checksums_have_left_the_cache():
    disk = new_disk()
    store = open_store(disk, cached_copies=1)
    for number, size_blocks in enumerate((16, 40, 40)):
        await put(store, number, size_blocks)
    costs = []
    for number in (0, 2, 1, 1, 2):
        disk.reads = 0
        await get(store, number, 1, first_block=9)
        costs.append(disk.reads)
    assert costs == [1, 1, 2, 1, 2]


async def test_a_full_device_keeps_headroom_for_upkeep_and_can_still_delete():
    store = open_store(new_disk(400))
    numbers = await fill(store)
    assert store.used_bytes == store.capacity_bytes == len(numbers) * BLOCK_BYTES
    upkeep = await fill(store, 10_000, for_upkeep=True)
    assert upkeep
    await store.delete(map(key, numbers + upkeep), 1)
    assert store.used_bytes == 0
    await put(store, 20_000, store.capacity_bytes // BLOCK_BYTES - 1)


async def test_the_index_has_room_for_a_device_full_of_the_smallest_copies():
    disk = new_disk(8192)
    store = open_store(disk)
    numbers = await fill(store, for_upkeep=True)
    assert len(numbers) == len(read_superblock(disk, CLUSTER_ID)[0].data_blocks)
    for number in numbers[:50]:
        await store.delete([key(number)], 1)
        await put(store, 100_000 + number, for_upkeep=True)
    assert len(open_store(disk).keys) == len(numbers)


async def test_a_fragmented_device_still_fills():
    disk = new_disk(2600)
    store = open_store(disk)
    await fill(store, for_upkeep=True)
    data_blocks = read_superblock(disk, CLUSTER_ID)[0].data_blocks
    await store.delete([key(int(disk.block(block)[:8])) for block in data_blocks[::2]], 1)
    await put(store, 100_000, 1024, for_upkeep=True)
    store = open_store(disk)
    assert await get(store, 100_000, 1024) == content(100_000, 1024)
    assert await get(store, 100_000, 2, 700) == content(100_000, 702)[700 * BLOCK_BYTES :]


async def test_blocks_are_reused_only_after_their_release_is_durable():
    system = InlineSystem()
    store = open_store(new_disk(100), system)
    numbers = await fill(store)
    system.gate = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.delete, map(key, numbers), 1)
        await wait_all_tasks_blocked()
        used_bytes = store.used_bytes
        system.gate.set()
    assert (used_bytes, store.used_bytes) == (store.capacity_bytes, 0)


async def test_blocks_are_not_reused_under_a_reader():
    system = InlineSystem()
    store = open_store(new_disk(100), system)
    await put(store, 1, 4)
    system.gate = reading = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(get, store, 1, 4)
        await wait_all_tasks_blocked()
        system.gate = None
        await store.delete([key(1)], 1)
        others = await fill(store, 10)
        reading.set()
    assert store.used_bytes == len(others) * BLOCK_BYTES


@pytest.mark.parametrize("size_blocks", [1, 80])
async def test_a_cancelled_put_holds_its_buffer_until_it_is_written(size_blocks):
    system = InlineSystem()
    store = open_store(new_disk(), system)

    async def put_then_reuse_buffer(number):
        buffer = memoryview(bytearray(content(number, size_blocks)))
        try:
            await store.put(put_request(store.id, number, buffer), buffer)
        finally:
            buffer[:] = bytes(len(buffer))

    system.gate = trio.Event()
    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(put_then_reuse_buffer, number)
            await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            await wait_all_tasks_blocked()
        system.gate.set()
    for number in range(4):
        assert await get(store, number, size_blocks) == content(number, size_blocks)


@pytest.mark.parametrize("size_blocks", [1, 80])
@pytest.mark.parametrize("operation", ["write", "flush"])
async def test_a_failed_write_or_flush_fails_the_device_for_good(operation, size_blocks):
    disk = new_disk()
    store = open_store(disk)
    await put(store, 1)
    disk.failing = {operation}
    with pytest.raises(DeviceFailed, match="Input/output error"):
        await put(store, 2, size_blocks)
    disk.failing, disk.writes = set(), 0
    for attempt in (put(store, 3), get(store, 1), store.delete([key(1)], 1), store.seal()):
        with pytest.raises(DeviceFailed):
            await attempt
    assert disk.writes == 0


async def test_an_unreadable_block_or_damaged_checksums_fail_that_read_alone():
    disk = new_disk()
    store = open_store(disk)
    await put(store, 1, 20)
    await put(store, 2)
    disk.flip_bit(read_superblock(disk, CLUSTER_ID)[0].data_blocks[0], offset=5)
    store = open_store(disk)
    with pytest.raises(Corrupt, match="checksums"):
        await get(store, 1)
    disk.failing = {"read"}
    with pytest.raises(Corrupt, match="Input/output error"):
        await get(store, 2)
    disk.failing = set()
    assert await get(store, 2) == content(2, 1)


async def test_the_witness_is_durable_and_never_falls():
    disk = new_disk()
    store = open_store(disk)
    await put(store, 1)
    await store.delete([], 9)
    await store.delete([key(1)], 4)
    disk.cached.clear()
    assert [open_store(disk).witness for _ in range(2)] == [9, 9]
