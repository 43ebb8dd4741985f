"""The storage daemon: answers Put and Get for a node's devices."""

import contextlib
import logging
from collections.abc import Sequence
from functools import partial

import trio

from nvstore.base.address import Address
from nvstore.base.checksum import BLOCK_BYTES, CHECKSUM_BYTES
from nvstore.base.errors import DeviceFailed, Error, InvalidArgument
from nvstore.protocol.extents import KEY_BYTES, Blocks, Get, Put
from nvstore.protocol.request import Done
from nvstore.rpc.client import Endpoint
from nvstore.rpc.server import Call, Server
from nvstore_daemon.storage.agent import Agent
from nvstore_daemon.storage.config import StorageConfig
from nvstore_daemon.storage.devices import Devices, keep_sealed, open_devices
from nvstore_daemon.storage.disk import DirectDisk, Disk
from nvstore_daemon.storage.format.records import MAX_COPY_BLOCKS, MAX_TAG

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
    server = Server(
        endpoint, {Put: partial(_put, devices), Get: partial(_get, devices)}, config.buffer_bytes
    )
    listener = await endpoint.network.listen(config.listen)
    with contextlib.closing(listener):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.serve, listener)
            nursery.start_soon(Agent(config, endpoint, devices, listener.address.port).run)
            for store in devices.stores.values():
                nursery.start_soon(keep_sealed, store)
            log.info("node %s listens on %s", config.node, listener.address)
            task_status.started(listener.address)


async def _put(devices: Devices, call: Call, request: Put) -> Done:
    size_blocks, excess_bytes = divmod(len(call.payload), BLOCK_BYTES)
    if len(request.key) != KEY_BYTES or len(request.extent) != KEY_BYTES:
        raise InvalidArgument(f"a key and an extent id have {KEY_BYTES} bytes each")
    if not (0 <= request.shard <= MAX_TAG and 0 <= request.encoding <= MAX_TAG):
        raise InvalidArgument(f"a shard and an encoding are numbers from 0 to {MAX_TAG}")
    if excess_bytes or not size_blocks or len(request.checksums) != size_blocks * CHECKSUM_BYTES:
        raise InvalidArgument("a copy is one or more whole blocks, with a checksum for each")
    await devices.require(request.device).put(request, call.payload)
    return Done()


async def _get(devices: Devices, call: Call, request: Get) -> Blocks:
    if len(request.key) != KEY_BYTES:
        raise InvalidArgument(f"a key has {KEY_BYTES} bytes")
    if not 0 <= request.first_block < request.first_block + request.block_count <= MAX_COPY_BLOCKS:
        raise InvalidArgument(f"a read is one or more of a copy's {MAX_COPY_BLOCKS} blocks at most")
    store = devices.require(request.device)
    buffer = await call.borrow(request.block_count * BLOCK_BYTES)
    checksums = await store.get(request.key, request.first_block, buffer)
    call.reply_payload = [buffer]
    return Blocks(checksums)
