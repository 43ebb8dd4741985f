"""Making new copies from those on other daemons: for repair, moves, compaction and layouts."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import trio

from nvstore.base.buffers import BufferPool, Bytes
from nvstore.base.checksum import block_checksums
from nvstore.base.errors import Corrupt, InvalidArgument, Unavailable
from nvstore.base.tasks import for_each
from nvstore.extents import put
from nvstore.extents.devices import Devices as AllDevices
from nvstore.extents.get import fetch_shard
from nvstore.extents.scattered import Range, fetch_all
from nvstore.protocol.extents import (
    KEY_BYTES,
    DeviceId,
    Extent,
    Key,
    Put,
    PutMany,
    digest_of,
    make_key,
    split_key,
)
from nvstore.protocol.layout import MAX_DATA_SHARDS, MAX_PARITY_SHARDS
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.request import Done, Request
from nvstore.protocol.upkeep import REPACK_KEYS, Rebuild, Recode, Repack, Repacked
from nvstore.rpc.client import Channel, Endpoint
from nvstore.rpc.server import Call
from nvstore_daemon.storage.devices import LocalDevices

R = TypeVar("R")

_BUFFER_BYTES = 4 * EXTENT_BYTES
"""Apart from the server's buffers, or two daemons that read from each other could deadlock."""


class _MetaServer:
    io_timeout_s = 5.0
    """Upkeep comes back to what failed, so it does not sit through outages."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def call(self, request: Request[R]) -> R:
        return await self._channel.call(request)


class _Peers(AllDevices):
    """Orders run side by side, and each has its own grant to store."""

    def __init__(self, endpoint: Endpoint, meta: Channel, nursery: trio.Nursery) -> None:
        super().__init__(endpoint, _MetaServer(meta), nursery, for_upkeep=True)
        self._orders: list[Repack | Recode] = []

    @contextlib.contextmanager
    def storing_for(self, order: Repack | Recode) -> Iterator["_Keys"]:
        self._orders.append(order)
        try:
            yield _Keys(order)
        finally:
            self._orders.remove(order)

    async def call(
        self,
        device_id: DeviceId,
        request: Request[R],
        payload: Sequence[Bytes] = (),
        into: Sequence[memoryview] = (),
    ) -> R:
        sent: Request[Any] = request
        if isinstance(request, Put):
            sent = self._granted(request)
        elif isinstance(request, PutMany):
            sent = PutMany(tuple(map(self._granted, request.puts)))
        reply: R = await super().call(device_id, sent, payload, into)
        return reply

    def _granted(self, put: Put) -> Put:
        lease, serial = split_key(put.key)
        for order in self._orders:
            if order.lease == lease and 0 <= serial - order.first_serial < REPACK_KEYS:
                return replace(put, grant=order.grant)
        return put


class _Keys:
    def __init__(self, request: Repack | Recode) -> None:
        self._lease = request.lease
        self._serials = iter(range(request.first_serial, request.first_serial + REPACK_KEYS))

    def new_key(self) -> Key:
        if (serial := next(self._serials, None)) is None:
            raise Unavailable("too many devices refused the new extent")
        return make_key(self._lease, serial)


class Rebuilder:
    def __init__(
        self, endpoint: Endpoint, devices: LocalDevices, meta: Channel, nursery: trio.Nursery
    ) -> None:
        self._devices = devices
        self._peers = _Peers(endpoint, meta, nursery)
        self._buffers = BufferPool(_BUFFER_BYTES)

    async def rebuild(self, call: Call, request: Rebuild) -> Done:
        extent, shard = request.extent, request.shard
        _check(extent)
        if (
            len(request.key) != KEY_BYTES
            or not 0 <= shard < extent.data_shards + extent.parity_shards
        ):
            raise InvalidArgument("the key or the shard to rebuild is not valid")
        store = self._devices.require(request.device)
        await self._peers.refresh()
        async with self._buffers.borrowed(extent.shard_bytes) as data:
            await fetch_shard(self._peers, extent, shard, 0, data)
            checksums = block_checksums([data], extent.id, shard)
            if digest_of(checksums) != extent.shard_digest(shard):
                raise Corrupt(f"the rebuilt shard {shard} is not what was first written")
            await store.put(Put(store.id, request.key, extent.id, shard, checksums), data)
            # A good copy is about to be deleted for this one. A drive that repair has emptied
            # because it cannot read is just where rebalancing would send data next.
            stored = await store.get(request.key, 0, data, cached=False)
            if stored != checksums or block_checksums([data], extent.id, shard) != checksums:
                raise Corrupt(f"{store.name} does not read back what was written to it")
        return Done()

    async def repack(self, call: Call, request: Repack) -> Repacked:
        sources = {extent.id: _check(extent) for extent in request.sources}
        size_bytes = sum(piece.length for piece in request.pieces)
        if not 0 < size_bytes <= EXTENT_BYTES or not all(
            piece.extent in sources
            and 0 <= piece.offset < piece.offset + piece.length <= sources[piece.extent].size_bytes
            for piece in request.pieces
        ):
            raise InvalidArgument("the pieces to repack are empty, too many or out of range")
        await self._peers.refresh()
        async with self._buffers.borrowed(size_bytes) as data:
            ranges, rest = [], data
            for piece in request.pieces:
                ranges.append(Range(sources[piece.extent], piece.offset, rest[: piece.length]))
                rest = rest[piece.length :]
            if failures := await fetch_all(self._peers, ranges):
                return Repacked(None, tuple(failures))
            with self._peers.storing_for(request) as keys:
                return Repacked(await put.store(self._peers, keys, [data], request.layout))

    async def recode(self, call: Call, request: Recode) -> Extent:
        extent, layout = _check(request.extent), request.layout
        step, shards = extent.shard_bytes, range(extent.data_shards)
        await self._peers.refresh()
        async with self._buffers.borrowed(step * len(shards)) as data:

            async def read(shard: int) -> None:
                part = data[shard * step : (shard + 1) * step]
                await fetch_shard(self._peers, extent, shard, 0, part)
                # Else bytes that were decoded wrongly would get fresh checksums.
                if digest_of(block_checksums([part], extent.id, shard)) != extent.shard_digest(
                    shard
                ):
                    raise Corrupt(f"shard {shard} is not what was first written")

            await for_each(read, shards, len(shards))
            whole = data[: extent.size_bytes]
            with self._peers.storing_for(request) as keys:
                return await put.store_as(self._peers, keys, extent.id, whole, layout)


def _check(extent: Extent) -> Extent:
    if not (
        0 < extent.size_bytes <= EXTENT_BYTES
        and 0 < extent.data_shards <= MAX_DATA_SHARDS
        and 0 <= extent.parity_shards <= MAX_PARITY_SHARDS
    ):
        raise InvalidArgument("an extent has a size or layout that this daemon does not accept")
    return extent
