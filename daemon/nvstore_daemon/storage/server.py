"""The storage daemon: stores and reads copies on a node's devices."""

import contextlib
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import trio

from nvstore.base.address import Address
from nvstore.base.checksum import BLOCK_BYTES, CHECKSUM_BYTES
from nvstore.base.errors import CopyMissing, Corrupt, DeviceFailed, Error, InvalidArgument
from nvstore.base.text import printable
from nvstore.metrics import traffic
from nvstore.protocol.extents import (
    KEY_BYTES,
    BlockRange,
    Blocks,
    Get,
    GetMany,
    Key,
    ManyBlocks,
    Put,
)
from nvstore.protocol.request import Done, Request
from nvstore.protocol.upkeep import Check, ListCopies, Rebuild, Repack
from nvstore.rpc.client import Channel, Endpoint
from nvstore.rpc.server import Call, Handler, Server
from nvstore_daemon.storage import drives
from nvstore_daemon.storage.agent import Agent
from nvstore_daemon.storage.config import StorageConfig
from nvstore_daemon.storage.devices import Devices, keep_sealed, open_devices
from nvstore_daemon.storage.disk import DirectDisk, Disk
from nvstore_daemon.storage.format.records import MAX_COPY_BLOCKS, MAX_TAG
from nvstore_daemon.storage.inspection import Inspector
from nvstore_daemon.storage.rebuilding import Rebuilder
from nvstore_daemon.storage.store import Store
from nvstore_daemon.storage.tenants import Tenants

log = logging.getLogger(__name__)


async def serve(
    config: StorageConfig,
    endpoint: Endpoint,
    *,
    task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve the configured devices until cancelled. One that cannot be opened is left out."""
    with contextlib.ExitStack() as opened:
        disks, problems = [], []
        for path in config.devices:
            try:
                disks.append(opened.enter_context(contextlib.closing(DirectDisk(path))))
            except Error as error:
                problems.append(str(error))
        if not disks:
            raise DeviceFailed("; ".join(problems))
        for problem in problems:
            log.error("%s", problem)
        await serve_disks(config, endpoint, disks, task_status=task_status)


async def serve_disks(
    config: StorageConfig,
    endpoint: Endpoint,
    disks: Sequence[Disk],
    *,
    task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve `disks` in place of the configured devices. Report the bound address once serving."""
    devices = await open_devices(disks, endpoint.cluster.cluster_id, endpoint.system)
    devices.drives = {printable(path): drives.identify(path) for path in config.devices}
    listener = await endpoint.network.listen(config.listen)
    with contextlib.closing(listener):
        async with trio.open_nursery() as nursery:
            meta = Channel(endpoint, endpoint.cluster.meta, nursery)
            rebuilder, inspector = Rebuilder(endpoint, devices, meta, nursery), Inspector(devices)
            tenants = Tenants(endpoint)
            handlers: dict[type[Request[Any]], Handler] = {
                Put: partial(_put, devices, tenants),
                Get: partial(_in_turn, tenants, partial(_get, devices, tenants)),
                GetMany: partial(_in_turn, tenants, partial(_get_many, devices, tenants)),
                Rebuild: rebuilder.rebuild,
                Repack: rebuilder.repack,
                Check: inspector.check,
                ListCopies: inspector.list_copies,
                **traffic.handlers(endpoint),
            }
            server = Server(endpoint, handlers, config.buffer_bytes, tenants.passes)
            nursery.start_soon(server.serve, listener)
            agent = Agent(config, endpoint, devices, tenants, meta, listener.address.port)
            nursery.start_soon(agent.run)
            for store in devices.stores.values():
                nursery.start_soon(keep_sealed, store)
            log.info("node %s listens on %s", config.node, listener.address)
            task_status.started(listener.address)


async def _in_turn(tenants: Tenants, read: Handler, call: Call, request: object) -> object:
    slots = tenants.slots(call)
    try:
        slots.acquire_nowait()
    except trio.WouldBlock:
        await slots.acquire()
    try:
        return await read(call, request)
    finally:
        slots.release()


async def _put(devices: Devices, tenants: Tenants, call: Call, request: Put) -> Done:
    size_blocks, excess_bytes = divmod(len(call.payload), BLOCK_BYTES)
    if len(request.key) != KEY_BYTES or len(request.extent) != KEY_BYTES:
        raise InvalidArgument(f"a key and an extent id have {KEY_BYTES} bytes each")
    if not (0 <= request.shard <= MAX_TAG and 0 <= request.encoding <= MAX_TAG):
        raise InvalidArgument(f"a shard and an encoding are numbers from 0 to {MAX_TAG}")
    if excess_bytes or not size_blocks or len(request.checksums) != size_blocks * CHECKSUM_BYTES:
        raise InvalidArgument("a copy is one or more whole blocks, with a checksum for each")
    devices.client_requests += not request.upkeep
    tenants.check_put(call, request)
    await devices.require(request.device).put(request, call.payload)
    return Done()


async def _get(devices: Devices, tenants: Tenants, call: Call, request: Get) -> Blocks:
    _check_range(request)
    devices.client_requests += not request.upkeep
    store = devices.require(request.device)
    tenants.check_reads(call, store, [request])
    buffer = await call.borrow(request.block_count * BLOCK_BYTES)
    checksums = await store.get(request.key, request.first_block, buffer)
    call.reply_payload = [buffer]
    return Blocks(checksums)


async def _get_many(devices: Devices, tenants: Tenants, call: Call, request: GetMany) -> ManyBlocks:
    for asked in request.ranges:
        _check_range(asked)
    total_blocks = sum(asked.block_count for asked in request.ranges)
    if not 0 < total_blocks <= MAX_COPY_BLOCKS:
        raise InvalidArgument(f"a batch reads from 1 to {MAX_COPY_BLOCKS} blocks")
    store = devices.require(request.device)
    devices.client_requests += not request.upkeep
    tenants.check_reads(call, store, request.ranges)
    rest = await call.borrow(total_blocks * BLOCK_BYTES)
    call.reply_payload, wanted = [rest], []
    for asked in request.ranges:
        size_bytes = asked.block_count * BLOCK_BYTES
        wanted.append((asked.key, asked.first_block, rest[:size_bytes]))
        rest = rest[size_bytes:]
    with contextlib.suppress(CopyMissing, Corrupt):
        return ManyBlocks(tuple(await store.get_many(wanted)))
    return ManyBlocks(tuple([await _get_or_blank(store, *one) for one in wanted]))


async def _get_or_blank(store: Store, key: Key, first_block: int, into: memoryview) -> bytes:
    try:
        return await store.get(key, first_block, into)
    except (CopyMissing, Corrupt):
        into[:] = bytes(len(into))  # The buffer still holds somebody else's blocks.
        return b""


def _check_range(asked: Get | BlockRange) -> None:
    if len(asked.key) != KEY_BYTES:
        raise InvalidArgument(f"a key has {KEY_BYTES} bytes")
    if not 0 <= asked.first_block < asked.first_block + asked.block_count <= MAX_COPY_BLOCKS:
        raise InvalidArgument(f"a read is one or more of a copy's {MAX_COPY_BLOCKS} blocks at most")
