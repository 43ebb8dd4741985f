"""Reading many whole files: in batches, whose lookups overlap the reads of the batches before.

A batch is tried twice, since copies move and devices fail. What is left then, and every file that
is too large for a batch, is read alone, which finds the other copies or names the error.
"""

import errno
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from nvstore.api import paths
from nvstore.api.paths import Where
from nvstore.base.errors import Error, InvalidArgument, NotFound, Stale, at_path
from nvstore.base.tasks import for_each
from nvstore.base.text import quoted
from nvstore.extents.batches import Found
from nvstore.extents.devices import Devices
from nvstore.extents.tables import fetch_files, learn_moves
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol.limits import MAX_PATH_BYTES
from nvstore.protocol.tables import FileTable, LocateMany, RowStatus

Errors = Literal["raise", "return"]

_BATCH_FILES = 512
_KNOWN_BATCH_FILES = 4096
"""With no lookup to overlap, the fewest requests are best."""
_BATCHES_AT_ONCE = 4
_SINGLES_AT_ONCE = 8


@dataclass(slots=True)
class Reading:
    """One call. Its files are numbered from 0."""

    count: int
    path_of: Callable[[int], bytes]
    start: int
    errors: Errors
    mutable: bool
    table: FileTable | None = None
    rows: Sequence[int] = ()
    """Where the table has each file."""
    results: list[Found | Error] = field(default_factory=list)
    inodes: dict[int, int] | None = None
    """If given, it gets the inode of each file that was located and read in a batch."""
    missed: bool = False
    """Some file was not to be had from where the table says that it lies."""

    def __post_init__(self) -> None:
        if self.errors not in ("raise", "return"):
            raise InvalidArgument(f"errors is 'raise' or 'return', not {self.errors!r:.40}")

    async def run(self, filesystem: FileSystem) -> None:
        await self.read_from_table(filesystem.devices)
        await self.read_the_rest(filesystem)

    async def read_from_table(self, devices: Devices) -> None:
        """It needs no lease, and leaves None among the results for each file that does."""
        self.results = [None] * self.count
        if self.table:
            order = sorted(range(self.count), key=self.rows.__getitem__)
            await _in_batches(partial(self._read_known, devices), order, _KNOWN_BATCH_FILES)

    async def read_the_rest(self, filesystem: FileSystem) -> None:
        if self.is_unfinished:
            pending = [number for number, data in enumerate(self.results) if data is None]
            # Neighbours share directories, pages of the database, extents and reads of the device.
            pending.sort(key=self.path_of)
            await _in_batches(partial(self._read_by_path, filesystem), pending, _BATCH_FILES)

    @property
    def is_unfinished(self) -> bool:
        return not all(self.results) and None in self.results

    async def _read_known(self, devices: Devices, numbers: list[int]) -> None:
        table, results = self.table, self.results
        assert table is not None
        for _ in range(2):  # The second try avoids the devices that failed in the first.
            rows = list(map(self.rows.__getitem__, numbers))
            found = await fetch_files(devices, table, rows, self.mutable)
            for number, data in zip(numbers, found, strict=True):
                results[number] = data
            unread = () if all(found) else (n for n in numbers if results[n] is None)
            if not (
                numbers := [n for n in unread if table.statuses[self.rows[n]] == RowStatus.MAPPED]
            ):
                return
        self.missed = True

    async def _read_by_path(self, filesystem: FileSystem, pending: list[int]) -> None:
        singles: list[int] = []
        for _ in range(2):
            if pending:
                pending = await self._locate_and_read(filesystem, pending, singles)
        singles += pending

        async def read_single(number: int) -> None:
            try:
                data = await _read_alone(filesystem, Where(self.path_of(number), start=self.start))
                self.results[number] = data if self.mutable else bytes(data)
            except Error as error:
                self._fail(number, error)

        await for_each(read_single, singles, min(len(singles), _SINGLES_AT_ONCE))

    async def _locate_and_read(
        self, filesystem: FileSystem, numbers: Sequence[int], singles: list[int]
    ) -> list[int]:
        """Return those that were mapped, and yet not read."""
        wanted = tuple(map(self.path_of, numbers))
        if max(map(len, wanted)) > MAX_PATH_BYTES:
            wanted = tuple(path if len(path) <= MAX_PATH_BYTES else b"" for path in wanted)
        request = LocateMany(self.start, wanted)
        located = await filesystem.lease.call(request)
        dirty = {inode for inode in filesystem.files if filesystem.is_dirty(inode)}
        if dirty and (own := dirty.intersection(memoryview(located.inodes).cast("Q"))):
            for inode in own:
                await filesystem.settle(inode)
            located = await filesystem.lease.call(request)
        table, failed, results = located.table, list[int](), self.results
        if self.table:
            learn_moves(self.table, map(self.rows.__getitem__, numbers), table)
        rows = list(range(len(wanted)))
        found = await fetch_files(filesystem.devices, table, rows, self.mutable)
        if self.inodes is not None:
            read = zip(numbers, memoryview(located.inodes).cast("Q"), found, strict=True)
            self.inodes.update((number, inode) for number, inode, data in read if data is not None)
        for number, data, status in zip(numbers, found, table.statuses, strict=True):
            if data is not None:
                results[number] = data
            elif status == RowStatus.MISSING:
                self._fail(number, NotFound(f"{quoted(self.path_of(number))} does not exist"))
            else:
                (failed if status == RowStatus.MAPPED else singles).append(number)
        return failed

    def _fail(self, number: int, error: Error) -> None:
        error = at_path(error, os.fsdecode(self.path_of(number)), "read")
        if self.errors == "raise":
            raise error from None
        self.results[number] = error


async def _in_batches(
    read: Callable[[list[int]], Awaitable[None]], numbers: list[int], most_files: int
) -> None:
    count, batches = len(numbers), -(-len(numbers) // most_files)
    cut = (numbers[count * n // batches : count * (n + 1) // batches] for n in range(batches))
    await for_each(read, cut, min(batches, _BATCHES_AT_ONCE))


async def _read_alone(filesystem: FileSystem, where: Where) -> bytearray:
    try:
        return await _read_whole(filesystem, where, held=False)
    except Stale:  # It was replaced or removed, and freed before it had been read.
        return await _read_whole(filesystem, where, held=True)


async def _read_whole(filesystem: FileSystem, where: Where, held: bool) -> bytearray:
    handle = await paths.open_existing(filesystem, where, writable=False, held=held)
    try:
        size_bytes = (await handle.file.attr_for_reading(0, 0)).size
        try:
            data = bytearray(size_bytes)
        except MemoryError:
            raise Error(f"{quoted(where.path)} does not fit in memory", errno.ENOMEM) from None
        count = await handle.read_into(0, memoryview(data))
        return data if count == len(data) else data[:count]
    finally:
        filesystem.release(handle)
