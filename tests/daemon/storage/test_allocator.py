import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvstore_daemon.storage.allocator import Allocator

BLOCKS = range(100, 3100)


def blocks_of(runs):
    return [block for first, size in runs for block in range(first, first + size)]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 1025)), max_size=60))
def test_no_block_is_given_twice_and_freed_runs_join_again(steps):
    allocator, held, used = Allocator(BLOCKS), [], set()
    for allocating, number in steps:
        if allocating and number <= allocator.free_blocks:
            held.append(allocator.allocate(number))
            blocks = set(blocks_of(held[-1]))
            assert len(blocks) == number
            assert blocks <= set(BLOCKS) - used
            used |= blocks
        elif held:
            runs = held.pop(number % len(held))
            allocator.free(runs)
            used -= set(blocks_of(runs))
        assert allocator.free_blocks == len(BLOCKS) - len(used)
    for runs in held:
        allocator.free(runs)
    assert [allocator.allocate(1000) for _ in range(3)] == [
        ((first, 1000),) for first in BLOCKS[::1000]
    ]


def test_the_smallest_hole_that_fits_is_used_else_the_largest_ones():
    allocator = Allocator(range(30), [(8, 1), (12, 1), (18, 11)])
    assert allocator.allocate(3) == ((9, 3),)
    assert allocator.allocate(13) == ((0, 8), (13, 5))


@pytest.mark.parametrize("used", [[(99, 2)], [(3099, 2)], [(200, 5), (204, 1)]])
def test_runs_that_overlap_or_stray_are_refused(used):
    with pytest.raises(ValueError, match="used twice or is outside"):
        Allocator(BLOCKS, used)
