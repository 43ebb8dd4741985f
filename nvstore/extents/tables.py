"""Reading the files of a table, in one request to each device unless that would be too large."""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from typing import cast

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import Unreachable
from nvstore.base.tasks import for_each
from nvstore.extents import _tables
from nvstore.extents.batches import Found, ReadBatch
from nvstore.extents.devices import UNTRUSTED, Devices
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.tables import COPY, SOURCE_BYTES, FileTable

_REQUESTS_AT_ONCE = 256


class _Grants:
    """Stands in for a tuple, with no object for each: a forked worker would copy their pages."""

    def __init__(self) -> None:
        self._joined, self._starts = bytearray(), array("Q", [0])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> bytes:
        return bytes(self._joined[self._starts[number] : self._starts[number + 1]])

    def extend(self, grants: tuple[bytes, ...]) -> None:
        self._starts.extend(itertools.accumulate(map(len, grants), initial=self._starts.pop()))
        self._joined += b"".join(grants)


class TableBuilder:
    """Joins tables one after another. Either all of them have grants or none has."""

    def __init__(self) -> None:
        self._statuses, self._sources, self._copies = bytearray(), bytearray(), bytearray()
        self._part_starts, self._copy_starts = array("I", [0]), array("I", [0])
        self._parts, self._grants = array("I"), _Grants()

    def add(self, table: FileTable) -> int:
        """Return the row that the table's first file gets."""
        parts = array("I", table.parts)
        parts[::3] = array("I", map((len(self._copy_starts) - 1).__add__, parts[::3]))
        self._parts += parts
        _continue(self._part_starts, table.part_starts)
        _continue(self._copy_starts, table.copy_starts)
        self._sources += table.sources
        self._copies += table.copies
        self._grants.extend(table.grants)
        self._statuses += table.statuses
        return len(self._statuses) - len(table.statuses)

    def finish(self) -> FileTable:
        """Its copies stay writable, for `learn_moves`."""
        columns = (self._part_starts, self._parts, self._sources, self._copy_starts)
        part_starts, parts, sources, copy_starts = map(bytes, columns)
        copies, grants = cast("bytes", self._copies), cast("tuple[bytes, ...]", self._grants)
        statuses = bytes(self._statuses)
        return FileTable(statuses, part_starts, parts, sources, copy_starts, copies, grants)


def _continue(starts: "array[int]", more: bytes) -> None:
    starts.extend(map(starts[-1].__add__, _numbers(more)[1:]))


def learn_moves(table: FileTable, rows: Iterable[int], newer: FileTable) -> None:
    """Give these rows of a built table the copies that a newer one has of the same shards."""
    current = {
        name: newer.copies[span]
        for name, span in _sources_of(newer, range(len(newer.statuses)))
        if span.start < span.stop
    }
    for name, span in _sources_of(table, rows):
        if copies := current.get(name):
            room = span.stop - span.start
            memoryview(table.copies)[span] = (copies * (room // COPY.size))[:room]


def _sources_of(table: FileTable, rows: Iterable[int]) -> Iterator[tuple[bytes, slice]]:
    """Yield each source of these rows, and where its copies are."""
    part_starts, parts = _numbers(table.part_starts), _numbers(table.parts)
    copy_starts = _numbers(table.copy_starts)
    for source in {parts[3 * n] for r in rows for n in range(part_starts[r], part_starts[r + 1])}:
        name = table.sources[source * SOURCE_BYTES : (source + 1) * SOURCE_BYTES]
        yield name, slice(copy_starts[source] * COPY.size, copy_starts[source + 1] * COPY.size)


async def fetch_files(
    devices: Devices, table: FileTable, rows: list[int], mutable: bool
) -> list[Found]:
    """Return the contents of these rows, which are best given in order.

    Each range is tried once, and hedged if it is slow.
    """
    await devices.prepare()
    if (sole := _tables.sole_parts(table.part_starts, rows)) is not None:
        return await _fetch_parts(devices, table, sole, mutable)
    part_starts, statuses = _numbers(table.part_starts), table.statuses
    spans = [range(part_starts[row], part_starts[row + 1]) for row in rows]
    parts = iter(await _fetch_parts(devices, table, [n for span in spans for n in span], mutable))
    found: list[Found] = []
    for row, span in zip(rows, spans, strict=True):
        own = [part for _, part in zip(span, parts, strict=False) if part]
        if statuses[row] or len(own) < len(span):
            found.append(None)
        else:
            found.append(own[0] if len(own) == 1 else (bytearray() if mutable else b"").join(own))
    return found


async def _fetch_parts(
    devices: Devices, table: FileTable, parts: list[int], mutable: bool
) -> list[Found]:
    found: list[Found] = [None] * len(parts)

    async def elsewhere(batch: ReadBatch, slots: list[int]) -> list[Found]:
        plan = _plan(devices, table, [parts[slot] for slot in slots], avoided=batch.device)
        again: list[Found] = [None] * len(slots)
        if sum(len(places) for _, places in plan) == len(slots):
            for other, places in plan:
                for place, data in zip(places, await other.fetch(devices, mutable), strict=True):
                    again[place] = data
        if None in again:
            raise Unreachable("some ranges have no other copy")
        return again

    async def read(planned: tuple[ReadBatch, list[int]]) -> None:
        batch, slots = planned
        size_bytes = batch.size_blocks * BLOCK_BYTES
        await devices.batches_in_flight.take(size_bytes)
        try:
            first, second = partial(batch.fetch, devices, mutable), partial(elsewhere, *planned)
            contents, beaten = await devices.hedger.race(first, second, size_bytes)
        finally:
            devices.batches_in_flight.give(size_bytes)
        if beaten:
            devices.note_slow(batch.device)
        for slot, data in zip(slots, contents, strict=True):
            found[slot] = data

    plan = _plan(devices, table, parts)
    await for_each(read, plan, min(len(plan), _REQUESTS_AT_ONCE))
    return found


def _plan(
    devices: Devices, table: FileTable, wanted: list[int], avoided: int = 0
) -> list[tuple[ReadBatch, list[int]]]:
    """Return requests, each with the places in `wanted` of its ranges."""

    def burden_of(device: DeviceId) -> int | None:
        """The nearest device is best. Among equals, each client starts with another."""
        cost = devices.device_cost(device)
        usable = cost < UNTRUSTED and device != avoided
        return (cost << 40) + devices.preference(device) % 16 if usable else None

    columns, plan = (table.parts, table.sources, table.copy_starts, table.copies), []
    for device, keys, prefixes, sources, ranges, size_blocks, slots in _tables.plan(
        *columns, wanted, burden_of
    ):
        grants = list(map(table.grants.__getitem__, sources)) if table.grants else []
        plan.append((ReadBatch(device, keys, prefixes, grants, ranges, size_blocks), slots))
    return plan


def _numbers(column: bytes) -> memoryview:
    return memoryview(column).cast("I")
