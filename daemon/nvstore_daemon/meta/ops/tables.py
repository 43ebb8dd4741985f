"""Mapping many small files in one reply."""

import itertools
import stat
from array import array
from collections.abc import Sequence
from typing import Any

from nvstore.base.checksum import checksum_prefix
from nvstore.base.errors import Error, InvalidArgument
from nvstore.extents.get import split_by_shard
from nvstore.protocol import grants
from nvstore.protocol.extents import ExtentId, shard_bytes
from nvstore.protocol.files import Attr, Entry
from nvstore.protocol.limits import EXTENT_BYTES, MAX_PAGE_ENTRIES, WINDOW_BYTES
from nvstore.protocol.tables import (
    COPY,
    MAX_LOCATED_PATHS,
    FilePage,
    FileTable,
    ListFiles,
    Located,
    LocateMany,
    RowStatus,
)
from nvstore_daemon.meta.db import copies as copy_rows
from nvstore_daemon.meta.db import heads, inodes, modes, runs
from nvstore_daemon.meta.db.heads import Head
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import maps, paths
from nvstore_daemon.meta.ops.finding import UNDECIDED, Finder
from nvstore_daemon.meta.ops.granting import issuer

_WALK_ROWS = 4096
"""A page ends once following its links one by one has taken so many."""

_Piece = tuple[int, ExtentId, int]
"""A length, an extent and an offset in it."""
_Source = tuple[ExtentId, int]


def locate_many(tx: Transaction, request: LocateMany) -> Located:
    if not 0 < len(request.paths) <= MAX_LOCATED_PATHS:
        raise InvalidArgument(f"a request locates from 1 to {MAX_LOCATED_PATHS} paths")
    found = Finder(tx, inodes.require(tx, request.start)).find(request.paths)
    found = _readable(tx, found)
    numbers = array("Q", [head[0] if head else 0 for head in found])
    return Located(_table(tx, found), numbers.tobytes())


def list_files(tx: Transaction, request: ListFiles, grant_life_s: int = 0) -> FilePage:
    """A token's files are mapped only for a stored index, whose grants get a life of their own."""
    directory = inodes.require_directory(tx, request.directory)
    listed = heads.page(tx, directory.inode, request.after, MAX_PAGE_ENTRIES)
    next_after = listed[-1][0] if len(listed) == MAX_PAGE_ENTRIES else b""
    links = [name for name, head in listed if stat.S_ISLNK(head[1])]
    files, directories = dict[bytes, Head](), []
    followed = dict(zip(links, Finder(tx, directory).find(links) if links else (), strict=True))
    most_rows = tx.db.rows + _WALK_ROWS
    for name, own in listed:
        head = followed.get(name, own)
        if stat.S_ISDIR(own[1]):
            directories.append(Entry(directory.inode, name, own[0]))
        elif head and stat.S_ISREG(head[1]):
            files[name] = head
        elif head and (head is UNDECIDED or stat.S_ISLNK(head[1])):
            if _leads_to_a_file(tx, directory, name):
                files[name] = UNDECIDED
            if tx.db.rows >= most_rows:
                next_after = name
                break
    mapped = tx.lease.snapshot and (grant_life_s or not tx.token)
    table = _table(tx, _readable(tx, [*files.values()]), grant_life_s) if mapped else None
    return FilePage(tuple(files), table, tuple(directories), next_after)


def _readable(tx: Transaction, found: list[Head | None]) -> list[Head | None]:
    """Leave unmapped the files that the token's user may not read."""
    if not modes.is_bound(tx):
        return found
    attrs = inodes.find_many(tx, [head[0] for head in found if head])
    denied = {one for one, attr in attrs.items() if not modes.allow_data(tx, attr, modes.READ)}
    return [UNDECIDED if head and head[0] in denied else head for head in found]


def _leads_to_a_file(tx: Transaction, directory: Attr, name: bytes) -> bool:
    try:
        return paths.walk(tx, directory, name).is_file
    except Error:
        return False


def _table(
    tx: Transaction, found: Sequence[Head | None], grant_life_s: int = grants.LIFE_S
) -> FileTable:
    statuses, part_starts, pieces = _pieces(tx, found)
    lengths, extents, offsets = zip(*pieces, strict=True) if pieces else ((), (), ())
    shard_sizes: dict[ExtentId, int] = {}
    copies: dict[_Source, list[bytes]] = {}
    rows = copy_rows.data_shards_of(tx.db, list(dict.fromkeys(extents)))
    for row, numbers in runs.members_among(tx.db, set(extents).difference(row[0] for row in rows)):
        rows += [
            (one.id, copy.shard, copy.device, copy.key, one.data_shards, one.size_bytes)
            for one in row.extents(numbers)
            for copy in one.copies[: None if one.data_shards == 1 else one.data_shards]
        ]
    for extent, shard, device, key, data_shards, size_bytes in rows:
        copies.setdefault((extent, shard), []).append(COPY.pack(device, key))
        if data_shards > 1:
            shard_sizes[extent] = shard_bytes(size_bytes, data_shards)
    wanted: Sequence[_Source] = list(zip(extents, itertools.repeat(0)))
    if shard_sizes:
        part_starts, in_shards = _by_shard(part_starts, pieces, shard_sizes)
        lengths, wanted, offsets = zip(*in_shards, strict=True)
    sources = dict(zip(dict.fromkeys(wanted), itertools.count()))
    parts = [0] * (3 * len(wanted))
    parts[::3], parts[1::3], parts[2::3] = map(sources.__getitem__, wanted), offsets, lengths
    held = [copies.get(source, ()) for source in sources]
    return FileTable(
        bytes(statuses),
        array("I", part_starts).tobytes(),
        array("I", parts).tobytes(),
        b"".join(itertools.starmap(checksum_prefix, sources)),
        array("I", itertools.accumulate(map(len, held), initial=0)).tobytes(),
        b"".join(itertools.chain.from_iterable(held)),
        _grants(tx, list(sources), held, parts, grant_life_s),
    )


def _pieces(
    tx: Transaction, found: Sequence[Head | None]
) -> tuple[bytes, Sequence[int], list[_Piece]]:
    """Return each file's status and where its pieces start, and the pieces.

    Only a file that a few slices cover, with no hole, is mapped.
    """
    whole: list[Any] = [head[3:] for head in found if head and head[2] == head[3]]
    if len(whole) == len(found):
        return bytes(len(found)), range(len(found) + 1), whole
    split = [head[0] for head in found if head and head[3] and head[3] < head[2] <= WINDOW_BYTES]
    slices = maps.few_slices(tx, split)
    statuses, starts, pieces = bytearray(), [0], list[_Piece]()
    for head in found:
        inode, mode, size, length, extent, offset = head or UNDECIDED
        own = [(one.length, one.extent, one.extent_offset) for one in slices.get(inode, ())]
        own = [(size, extent, offset)] if length == size else own
        if stat.S_ISREG(mode) and sum(piece[0] for piece in own) == size:
            statuses.append(RowStatus.MAPPED)
            pieces += own
        else:
            statuses.append(RowStatus.UNMAPPED if head else RowStatus.MISSING)
        starts.append(len(pieces))
    return bytes(statuses), starts, pieces


def _by_shard(
    starts: Sequence[int], pieces: list[_Piece], shard_sizes: dict[ExtentId, int]
) -> tuple[list[int], list[tuple[int, _Source, int]]]:
    parts: list[tuple[int, _Source, int]] = []
    first_parts = [0]
    for length, extent, offset in pieces:
        cut = split_by_shard(shard_sizes.get(extent, EXTENT_BYTES), offset, length)
        parts += [(count, (extent, shard), start) for shard, start, count in cut]
        first_parts.append(len(parts))
    return [first_parts[start] for start in starts], parts


def _grants(
    tx: Transaction,
    sources: list[_Source],
    held: Sequence[Sequence[bytes]],
    parts: list[int],
    life_s: int,
) -> tuple[bytes, ...]:
    if tx.token is None:
        return ()
    blocks, signing = [0] * len(sources), issuer(tx, tx.token)
    for source, offset, length in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        blocks[source] |= grants.range_bits(offset, length)
    return tuple(
        signing.for_extent(extent, bits, (COPY.unpack(one)[0] for one in copies), life_s)
        for (extent, _), bits, copies in zip(sources, blocks, held, strict=True)
    )
