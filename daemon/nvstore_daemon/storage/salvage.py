"""Serving what can be served of a batch that has missing or damaged copies in it."""

import itertools
from collections.abc import Sequence

from nvstore.base.checksum import BLOCK_BYTES, CHECKSUM_BYTES, blocks_for
from nvstore.base.errors import CopyMissing, Corrupt
from nvstore.protocol.extents import RANGE, GetMany, Key, ManyBlocks
from nvstore_daemon.storage.store import Store

_Range = tuple[Key, int, int]


async def get_around_failures(store: Store, request: GetMany, rest: memoryview) -> ManyBlocks:
    """Copies move all the time, so the ranges between missing ones are still read together."""
    ranges = [(request.keys[key], at, size) for key, at, size in RANGE.iter_unpack(request.ranges)]
    runs = itertools.groupby(ranges, lambda one: one[0] in store.keys)
    waiting = [list(run) for _, run in runs][::-1]
    checksums, failed, done = [], list[int](), 0
    while waiting:
        run = waiting.pop()
        size_blocks = sum(blocks_for(offset % BLOCK_BYTES + length) for _, offset, length in run)
        into = rest[: size_blocks * BLOCK_BYTES]
        try:
            checksums.append(await _get(store, run, into))
        except (CopyMissing, Corrupt):
            if len(run) > 1 and any(key in store.keys for key, _, _ in run):
                waiting += ([one] for one in reversed(run))
                continue
            into[:] = bytes(len(into))  # The buffer still holds somebody else's blocks.
            checksums.append(bytes(size_blocks * CHECKSUM_BYTES))
            failed += range(done, done + len(run))
        rest, done = rest[len(into) :], done + len(run)
    return ManyBlocks(b"".join(checksums), tuple(failed))


async def _get(store: Store, run: Sequence[_Range], into: memoryview) -> bytes:
    numbers: dict[Key, int] = {}
    packed = b"".join(RANGE.pack(numbers.setdefault(key, len(numbers)), *at) for key, *at in run)
    return await store.get_many(list(numbers), packed, into)
