"""The process that serves one export, to any number of connections."""

import contextlib
import logging
import os
import signal
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, replace

import trio

from nvstore.base import service
from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Error, ProtocolError, Unreachable
from nvstore.fs.disk import AttachedDisk, attach
from nvstore.fs.filesystem import open_filesystem
from nvstore.fs.settings import Settings
from nvstore.protocol.leases import EndDeadMount
from nvstore_client import monitoring, process
from nvstore_client.nbd import wire
from nvstore_client.nbd.listening import NbdListener, check_peer
from nvstore_client.nbd.negotiation import MAX_OPTION_BYTES, Negotiation, Next, Offer
from nvstore_client.nbd.streams import NbdStream, PlainStream, TlsStream, fill
from nvstore_client.nbd.transmission import Transmission

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
_MAX_NEGOTIATIONS = 256
_NEGOTIATION_S = 30
_REFRESH_S = 1.0
_WATCH_S = 0.5


@dataclass(frozen=True, slots=True)
class NbdExport:
    volume: str
    listener: NbdListener
    tls: ssl.SSLContext | None
    read_only: bool
    force: bool
    settings: Settings
    metrics: Address | None = None


def run(cluster: ClusterFile, export: NbdExport, on_ready: Callable[[AttachedDisk], None]) -> None:
    """Serve until signalled, then commit what was written, or raise why that cannot be done."""
    process.tune_memory(export.settings.buffer_bytes)
    process.become_io_flusher()
    trio.run(_serve, cluster, export, on_ready)


async def _serve(
    cluster: ClusterFile, export: NbdExport, on_ready: Callable[[AttachedDisk], None]
) -> None:
    place = f"NBD at {export.listener}"
    address = export.listener.address
    if isinstance(address, Address):
        identity = process.identity("net", place)
    else:
        identity = process.file_identity(address)
    settings = replace(export.settings, mount=identity)
    async with (
        monitoring.watched(cluster, export.metrics, "export", export.volume) as endpoint,
        open_filesystem(endpoint, export.volume, settings) as filesystem,
    ):
        if not filesystem.frozen:  # Two cannot listen in one place, so the earlier one is dead.
            await filesystem.lease.call(EndDeadMount())
        writable = not (export.read_only or filesystem.frozen)
        disk = await attach(filesystem, writable, export.force, place)
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            on_ready(disk)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_Server(export, disk).accept, nursery)
                nursery.start_soon(_report_loss, disk)
                nursery.start_soon(service.report_running, f"serving {place}")
                await anext(signals)
                nursery.cancel_scope.cancel()
        await disk.flush()


async def _report_loss(disk: AttachedDisk) -> None:
    """The process stays: a client that reconnected to a new one would miss writes unawares."""
    while not disk.loss:
        await trio.sleep(_WATCH_S)
    log.error("every request fails until the export is started again: %s", disk.loss)


class _Server:
    def __init__(self, export: NbdExport, disk: AttachedDisk) -> None:
        self._export = export
        self._disk = disk
        self._negotiating: dict[trio.CancelScope, None] = {}
        self._transmitting = 0

    async def accept(self, nursery: trio.Nursery) -> None:
        listening = self._export.listener.socket
        while True:
            await trio.lowlevel.wait_readable(listening)
            try:
                connected, address = listening.accept()
            except OSError:  # The client has gone already, or descriptors have run out.
                await trio.sleep(0.05)
                continue
            peer = str(Address(*address[:2])) if isinstance(address, tuple) else "a local client"
            nursery.start_soon(self._serve_client, connected, peer)

    async def _serve_client(self, connected: socket.socket, peer: str) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(connected)
            try:
                check_peer(self._export.listener, connected)
                if agreed := await self._negotiate_in_time(connected, stack):
                    await self._transmit(*agreed)
            except Unreachable:
                pass
            except OSError as error:
                log.warning("ended the connection of %s: %s", peer, error)
            except Exception:  # The other clients' disks must not go with it.
                log.exception("the connection of %s failed", peer)

    async def _negotiate_in_time(
        self, connected: socket.socket, stack: contextlib.ExitStack
    ) -> tuple[NbdStream, Negotiation] | None:
        """The oldest gives way, so that idle connections cannot keep a client out."""
        if len(self._negotiating) >= _MAX_NEGOTIATIONS:
            oldest = next(iter(self._negotiating))
            del self._negotiating[oldest]
            oldest.cancel()
        with trio.move_on_after(_NEGOTIATION_S) as scope:
            self._negotiating[scope] = None
            try:
                return await self._negotiate(connected, stack)
            finally:
                self._negotiating.pop(scope, None)
        return None

    async def _negotiate(
        self, connected: socket.socket, stack: contextlib.ExitStack
    ) -> tuple[NbdStream, Negotiation] | None:
        # Nothing is read ahead, so bytes sent in the clear cannot pass for ones sent under TLS.
        stream: NbdStream = PlainStream(connected)
        export, disk = self._export, self._disk
        await stream.send([wire.GREETING])
        flags = int.from_bytes(await _receive(stream, 4))
        if flags & ~(wire.FIXED_NEWSTYLE | wire.NO_ZEROES):
            raise ProtocolError("it does not speak newstyle NBD")
        with trio.move_on_after(_REFRESH_S), contextlib.suppress(Error):
            await disk.refresh()
        offer = Offer(export.volume.encode(), disk.size_bytes, disk.writable, bool(export.tls))
        negotiation = Negotiation(offer, flags)
        while True:
            answer, following = negotiation.answer(*await _receive_option(stream))
            if following is Next.TRANSMISSION and self._transmitting >= MAX_CONNECTIONS:
                raise Error(f"the export has {MAX_CONNECTIONS} connections already")
            await stream.send([answer])
            if following is Next.TLS:
                assert export.tls is not None
                duplicate = trio.socket.socket(fileno=os.dup(connected.fileno()))
                stream = tls = TlsStream(stack.enter_context(duplicate), export.tls)
                await tls.shake_hands()
            elif following is not Next.OPTION:
                return (stream, negotiation) if following is Next.TRANSMISSION else None

    async def _transmit(self, stream: NbdStream, agreed: Negotiation) -> None:
        self._transmitting += 1
        try:
            await Transmission(stream, self._disk, agreed.structured, agreed.maps_allocation).run()
        finally:
            self._transmitting -= 1
        with contextlib.suppress(Error):  # Many clients leave without a flush.
            await self._disk.flush()
        await stream.finish()


async def _receive_option(stream: NbdStream) -> tuple[int, bytes | None]:
    magic, option, length = wire.OPTION.unpack(await _receive(stream, wire.OPTION.size))
    if magic != wire.OPTION_MAGIC:
        raise ProtocolError("it sent something other than an option")
    if length <= MAX_OPTION_BYTES:
        return option, await _receive(stream, length)
    while length:
        length -= len(await _receive(stream, min(length, MAX_OPTION_BYTES)))
    return option, None


async def _receive(stream: NbdStream, size_bytes: int) -> bytes:
    await trio.lowlevel.checkpoint()
    data = bytearray(size_bytes)
    await fill(stream, memoryview(data))
    return bytes(data)
