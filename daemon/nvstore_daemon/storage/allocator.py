"""Free space, as runs of blocks. It is rebuilt from the index at every start."""

from collections import defaultdict
from collections.abc import Iterable

from nvstore_daemon.storage.format.records import MAX_COPY_BLOCKS, BlockRun

_LARGEST_CLASS = MAX_COPY_BLOCKS + 1
"""Every run at least this long can hold any copy, so all of them share one class."""


class Allocator:
    """Best fit in constant time, and as few runs as possible when no single one fits."""

    def __init__(self, blocks: range, used: Iterable[tuple[int, int]] = ()) -> None:
        """`used` is in the order of the device. Raise ValueError if its runs overlap or stray."""
        self.free_blocks = 0
        self._starts_by_end: dict[int, int] = {}
        self._ends_by_start: dict[int, int] = {}
        self._classes: defaultdict[int, dict[int, None]] = defaultdict(dict)
        self._filled_classes = 0  # A bit for each class that has a run.
        position = blocks.start
        for first_block, size_blocks in used:
            if first_block < position or first_block + size_blocks > blocks.stop:
                raise ValueError(f"block {first_block} is used twice or is outside the data area")
            if first_block > position:
                self._insert(position, first_block)
            position = first_block + size_blocks
        if position < blocks.stop:
            self._insert(position, blocks.stop)

    def allocate(self, size_blocks: int) -> tuple[BlockRun, ...]:
        assert size_blocks <= min(self.free_blocks, _LARGEST_CLASS)
        runs = []
        while size_blocks:
            if fitting := self._filled_classes >> size_blocks:
                size_class = size_blocks + (fitting & -fitting).bit_length() - 1
            else:
                size_class = self._filled_classes.bit_length() - 1
            start, _ = self._classes[size_class].popitem()
            end = self._remove(start)
            taken = min(size_blocks, end - start)
            if start + taken < end:
                self._insert(start + taken, end)
            runs.append(BlockRun(start, taken))
            size_blocks -= taken
        return tuple(runs)

    def free(self, runs: Iterable[BlockRun]) -> None:
        for start, size_blocks in runs:
            end = start + size_blocks
            if end in self._ends_by_start:
                end = self._remove(end)
            if start in self._starts_by_end:
                start = self._starts_by_end[start]
                self._remove(start)
            self._insert(start, end)

    def _insert(self, start: int, end: int) -> None:
        size_class = min(end - start, _LARGEST_CLASS)
        self._ends_by_start[start] = end
        self._starts_by_end[end] = start
        self._classes[size_class][start] = None
        self._filled_classes |= 1 << size_class
        self.free_blocks += end - start

    def _remove(self, start: int) -> int:
        end = self._ends_by_start.pop(start)
        del self._starts_by_end[end]
        size_class = min(end - start, _LARGEST_CLASS)
        self._classes[size_class].pop(start, None)
        if not self._classes[size_class]:
            self._filled_classes &= ~(1 << size_class)
        self.free_blocks -= end - start
        return end
