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
    MAX_PUTS,
    RANGE,
    Blocks,
    Get,
    GetMany,
    Key,
    ManyBlocks,
    Put,
    PutMany,
)
from nvstore.protocol.read_queues import OpenReadQueue
from nvstore.protocol.request import Done, Request
from nvstore.protocol.upkeep import Check, ListBackupKeys, ListCopies, Rebuild, Recode, Repack
from nvstore.rpc.client import Channel, Endpoint
from nvstore.rpc.server import Call, Handler, Server
from nvstore_daemon.storage import _pieces, drives
from nvstore_daemon.storage.agent import Agent
from nvstore_daemon.storage.config import StorageConfig
from nvstore_daemon.storage.devices import LocalDevices, keep_sealed, open_devices
from nvstore_daemon.storage.disk import DirectDisk, RawDisk
from nvstore_daemon.storage.following import DriveFollower
from nvstore_daemon.storage.format.records import MAX_COPY_BLOCKS, MAX_TAG
from nvstore_daemon.storage.inspection import Inspector
from nvstore_daemon.storage.monitoring import Monitor
from nvstore_daemon.storage.read_queues import ServedReadQueues
from nvstore_daemon.storage.rebuilding import Rebuilder
from nvstore_daemon.storage.salvage import get_around_failures
from nvstore_daemon.storage.store import Store
from nvstore_daemon.storage.tenants import TenantAccess
from nvstore_daemon.storage.unlocking import Unlocker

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
    disks: Sequence[RawDisk],
    *,
    task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve `disks` in place of the configured devices. Report the bound address once serving."""
    devices = await open_devices(disks, endpoint.cluster.cluster_id, endpoint.system)
    devices.drives = {printable(path): drives.identify(path) for path in config.devices}
    listener = await endpoint.network.listen(config.listen)
    with contextlib.closing(listener), contextlib.ExitStack() as at_end:
        async with trio.open_nursery() as nursery:
            meta = Channel(endpoint, endpoint.cluster.meta, nursery)
            rebuilder, inspector = Rebuilder(endpoint, devices, meta, nursery), Inspector(devices)
            tenants = TenantAccess(endpoint)
            queues = ServedReadQueues(endpoint, devices, tenants, nursery)
            handlers: dict[type[Request[Any]], Handler] = {
                Put: partial(_put, devices, tenants),
                PutMany: partial(_put, devices, tenants),
                Get: partial(_in_turn, tenants, partial(_get, devices, tenants)),
                GetMany: partial(_in_turn, tenants, partial(_get_many, devices, tenants)),
                OpenReadQueue: queues.open,
                Rebuild: rebuilder.rebuild,
                Repack: rebuilder.repack,
                Recode: rebuilder.recode,
                Check: inspector.check,
                ListCopies: inspector.list_copies,
                ListBackupKeys: inspector.list_backup_keys,
                **Monitor(tenants).handlers(),
                **traffic.handlers(endpoint),
            }
            server = Server(endpoint, handlers, config.buffer_bytes, tenants.passes)
            nursery.start_soon(server.serve, listener)
            agent = Agent(config, endpoint, devices, tenants, meta, listener.address.port)
            nursery.start_soon(agent.run)

            def on_admit(store: Store) -> None:
                queues.lend_stores()
                nursery.start_soon(keep_sealed, store)

            devices.on_admit = on_admit
            for store in devices.stores.values():
                nursery.start_soon(keep_sealed, store)
            unlocker = Unlocker(endpoint, devices, meta)
            devices.on_encrypted = lambda drive: nursery.start_soon(unlocker.serve, drive)
            for drive in devices.encrypted.values():
                devices.on_encrypted(drive)
            if config.path:
                follower = DriveFollower(config, disks, devices, endpoint)
                at_end.callback(follower.close)
                nursery.start_soon(follower.run)
            log.info("node %s listens on %s", config.node, listener.address)
            task_status.started(listener.address)


async def _in_turn(tenants: TenantAccess, read: Handler, call: Call, request: object) -> object:
    slots = tenants.slots(call)
    try:
        slots.acquire_nowait()
    except trio.WouldBlock:
        await slots.acquire()
    try:
        return await read(call, request)
    finally:
        slots.release()


async def _put(
    devices: LocalDevices, tenants: TenantAccess, call: Call, request: Put | PutMany
) -> Done:
    puts = request.puts if isinstance(request, PutMany) else (request,)
    if len(puts) > MAX_PUTS or len({put.device for put in puts}) != 1:
        raise InvalidArgument(f"a request stores from 1 to {MAX_PUTS} copies, on one device")
    if len({put.key for put in puts}) < len(puts):
        raise InvalidArgument("a request names a key twice")
    arrivals, rest = [], call.payload
    for put in puts:
        size_bytes = len(put.checksums) // CHECKSUM_BYTES * BLOCK_BYTES
        data, rest = (rest, rest[:0]) if put is puts[-1] else (rest[:size_bytes], rest[size_bytes:])
        _check_put(put, data)
        tenants.check_put(call, put)
        arrivals.append((put, data))
    devices.client_requests += not puts[0].upkeep
    await devices.require(puts[0].device).put_many(arrivals)
    return Done()


def _check_put(request: Put, data: memoryview) -> None:
    size_blocks, excess_bytes = divmod(len(data), BLOCK_BYTES)
    if len(request.key) != KEY_BYTES or len(request.extent) != KEY_BYTES:
        raise InvalidArgument(f"a key and an extent id have {KEY_BYTES} bytes each")
    if not (0 <= request.shard <= MAX_TAG and 0 <= request.encoding <= MAX_TAG):
        raise InvalidArgument(f"a shard and an encoding are numbers from 0 to {MAX_TAG}")
    if excess_bytes or not size_blocks or len(request.checksums) != size_blocks * CHECKSUM_BYTES:
        raise InvalidArgument("a copy is one or more whole blocks, with a checksum for each")


async def _get(devices: LocalDevices, tenants: TenantAccess, call: Call, request: Get) -> Blocks:
    _check_keys([request.key])
    first_block, size_blocks = request.first_block, request.block_count
    if not 0 <= first_block < first_block + size_blocks <= MAX_COPY_BLOCKS:
        raise InvalidArgument(f"a read is one or more of a copy's {MAX_COPY_BLOCKS} blocks at most")
    devices.client_requests += not request.upkeep
    store = devices.require(request.device)
    ranges = RANGE.pack(0, first_block * BLOCK_BYTES, size_blocks * BLOCK_BYTES)
    tenants.check_reads(call, store, [request.key], [request.grant], ranges)
    buffer = await call.borrow(size_blocks * BLOCK_BYTES)
    call.reply_payload = [buffer]
    return Blocks(await store.get_many([request.key], ranges, buffer))


async def _get_many(
    devices: LocalDevices, tenants: TenantAccess, call: Call, request: GetMany
) -> ManyBlocks:
    keys, ranges = request.keys, request.ranges
    size_blocks = _pieces.count_blocks(ranges, len(keys))
    if not 0 < size_blocks <= MAX_COPY_BLOCKS or len(keys) > len(ranges) // RANGE.size:
        raise InvalidArgument(f"a batch reads from 1 to {MAX_COPY_BLOCKS} blocks of its keys")
    _check_keys(keys)
    store = devices.require(request.device)
    devices.client_requests += not request.upkeep
    tenants.check_reads(call, store, keys, request.grants, ranges)
    buffer = await call.borrow(size_blocks * BLOCK_BYTES)
    call.reply_payload = [buffer]
    with contextlib.suppress(CopyMissing, Corrupt):
        return ManyBlocks(await store.get_many(keys, ranges, buffer))
    return await get_around_failures(store, request, buffer)


def _check_keys(keys: Sequence[Key]) -> None:
    if set(map(len, keys)) != {KEY_BYTES}:
        raise InvalidArgument(f"a key has {KEY_BYTES} bytes")
