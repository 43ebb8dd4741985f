"""One client's requests. Many are in flight, and each is answered as soon as it is done."""

import logging
from collections.abc import Awaitable, Callable

import trio

from nvstore.base.buffers import Budget, Bytes
from nvstore.base.errors import (
    Error,
    InvalidArgument,
    NoSpace,
    ProtocolError,
    ReadOnly,
    Unsupported,
)
from nvstore.base.units import KIB, MIB, format_size
from nvstore.fs.batch import GATHER_BYTES
from nvstore.fs.disk import AttachedDisk
from nvstore.protocol.read_queues import MAX_READ_BYTES
from nvstore_client.nbd import wire
from nvstore_client.nbd.outbox import Outbox
from nvstore_client.nbd.polled import PolledNbdRequests
from nvstore_client.nbd.streams import NbdStream, PlainStream, fill
from nvstore_client.nbd.wire import BLOCK_STATUS, FLUSH, FUA, READ, TRIM, WRITE, WRITE_ZEROES

log = logging.getLogger(__name__)

_STAGING_BYTES = 256 * KIB
_LEAST_COST_BYTES = 32 * KIB
"""What a request counts for at least, which bounds how many are in flight."""
_MOST_SPANS = 2048
_ZEROS = memoryview(bytes(MIB))
_HEADER_BYTES = wire.REQUEST.size


class Transmission:
    def __init__(
        self, stream: NbdStream, disk: AttachedDisk, structured: bool, maps_allocation: bool
    ) -> None:
        self._stream = stream
        self._disk = disk
        self._structured = structured
        self._flags = {
            READ: FUA | (wire.DONT_FRAGMENT if structured else 0),
            WRITE: FUA,
            FLUSH: FUA,
            TRIM: FUA,
            WRITE_ZEROES: FUA | wire.NO_HOLE | wire.FAST_ZERO,
        } | ({BLOCK_STATUS: FUA | wire.ONLY_ONE} if maps_allocation else {})
        """The commands that this client may send, and the flags that each may have."""
        self._budget = Budget(wire.MAX_PAYLOAD_BYTES)
        self._outbox = Outbox(stream, self._budget)
        self._polled: PolledNbdRequests | None = None
        if isinstance(stream, PlainStream):
            self._polled = PolledNbdRequests.of(
                stream, disk, structured, self._outbox, self._failure
            )
        self._staging = (
            self._polled.inbox if self._polled else memoryview(bytearray(_STAGING_BYTES))
        )
        self._start = self._end = 0

    async def run(self) -> None:
        """Return when the client asks to disconnect. Raise if the connection ends otherwise."""
        failures: list[Error] = []

        async def until_it_ends(work: Callable[[], Awaitable[None]]) -> None:
            try:
                await work()
            except Error as error:
                failures.append(error)
            self._nursery.cancel_scope.cancel()

        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(until_it_ends, self._outbox.run)
                await until_it_ends(self._receive_requests)
        finally:
            self._outbox.close()
            if self._polled:
                self._polled.close()
        if failures:
            raise failures[0]

    async def _receive_requests(self) -> None:
        disk, budget, outbox = self._disk, self._budget, self._outbox
        polled, was_small = self._polled, False
        while True:
            if polled and was_small:
                outbox.send_some()
                if polled.sends:
                    self._start, self._end = await polled.take(self._start, self._end)
            if self._end - self._start < _HEADER_BYTES:
                outbox.send_some()
                await self._stream.wait_readable()
                await self._stage(_HEADER_BYTES)
            request = wire.REQUEST.unpack_from(self._staging, self._start)
            magic, flags, command, cookie, offset, length = request
            self._start += _HEADER_BYTES
            if magic != wire.REQUEST_MAGIC:
                raise ProtocolError("the client sent something other than a request")
            if command == wire.DISCONNECT:
                await self._finish_replies()
                return
            refusal = self._refusal(flags, command, offset, length)
            if command in (READ, WRITE):
                was_small = length <= MAX_READ_BYTES and not (refusal or flags & FUA)
            cost = _LEAST_COST_BYTES
            if command == READ and not refusal and length > cost:
                cost = length
            if not budget.try_take(cost):
                await budget.take(cost)
            if refusal:
                await self._skip(length if command == WRITE else 0)
                outbox.add(cost, wire.failure(cookie, refusal, self._structured))
            elif command == READ:
                disk.start_read(offset, length, self._deliver, (cookie, offset, cost))
            elif command == WRITE:
                await self._write(flags, cookie, offset, await self._payload(length))
            else:
                self._nursery.start_soon(self._answer, flags, command, cookie, offset, length)

    async def _finish_replies(self) -> None:
        if self._polled:
            await self._polled.finish_reads()
        await self._budget.take(_LEAST_COST_BYTES)
        self._outbox.add(_LEAST_COST_BYTES, b"")  # Behind those from C, which cost nothing.
        await self._budget.take(self._budget.total_bytes)  # Every reply has then been sent.

    def _refusal(self, flags: int, command: int, offset: int, length: int) -> Error | None:
        allowed_flags = self._flags.get(command)
        if allowed_flags is None:
            return InvalidArgument(f"command {command} is unknown, or was not negotiated")
        if flags & ~allowed_flags:
            return InvalidArgument(f"command {command} does not take the flags {flags:#x}")
        if command == FLUSH:
            return InvalidArgument("a flush takes no range") if offset or length else None
        if not self._disk.writable and command in (WRITE, TRIM, WRITE_ZEROES):
            return ReadOnly("the export is read-only")
        if offset + length > self._disk.size_bytes:
            kind = NoSpace if command in (WRITE, WRITE_ZEROES) else InvalidArgument
            return kind("the range goes past the end of the export")
        if not length:
            return InvalidArgument("the range is empty")
        if length > wire.MAX_PAYLOAD_BYTES and command in (READ, WRITE):
            return InvalidArgument(f"a request moves {format_size(wire.MAX_PAYLOAD_BYTES)} at most")
        return None

    def _deliver(self, asked: tuple[int, int, int], data: Bytes | Error) -> None:
        cookie, offset, cost = asked
        if isinstance(data, Error):
            self._outbox.add(cost, self._failure(cookie, data))
        elif self._structured:
            self._outbox.add(cost, wire.data_header(cookie, offset, len(data)), data)
        else:
            self._outbox.add(cost, wire.success(cookie), data)

    async def _write(self, flags: int, cookie: int, offset: int, data: Bytes) -> None:
        """While the buffer is full this waits, and later requests stay with the client."""
        try:
            if not self._disk.try_write(offset, data):
                await self._disk.write(offset, data)
        except Error as error:
            self._outbox.add(_LEAST_COST_BYTES, self._failure(cookie, error))
            return
        if flags & FUA:
            self._nursery.start_soon(self._answer, 0, FLUSH, cookie, 0, 0)
        else:
            self._outbox.add(_LEAST_COST_BYTES, wire.success(cookie))

    async def _answer(
        self, flags: int, command: int, cookie: int, offset: int, length: int
    ) -> None:
        reply = wire.success(cookie)
        try:
            if command == FLUSH:
                await self._disk.flush()
            elif command == BLOCK_STATUS:
                limit = 1 if flags & wire.ONLY_ONE else _MOST_SPANS
                reply = wire.status(cookie, await self._disk.allocation(offset, length, limit))
            elif flags & wire.NO_HOLE:
                await self._store_zeros(flags, offset, offset + length)
            else:
                await self._disk.discard(offset, length)
        except Error as error:
            reply = self._failure(cookie, error)
        self._outbox.add(_LEAST_COST_BYTES, reply)

    async def _store_zeros(self, flags: int, start: int, end: int) -> None:
        if flags & wire.FAST_ZERO:
            raise Unsupported("zeros that may not be a hole are as slow as any write")
        for offset in range(start, end, len(_ZEROS)):
            await self._disk.write(offset, _ZEROS[: end - offset])
        if flags & FUA:
            await self._disk.flush()

    def _failure(self, cookie: int, error: Error) -> bytes:
        if not self._disk.loss and not isinstance(error, Unsupported):  # A loss is logged once.
            log.warning("a request failed: %s", error)
        return wire.failure(cookie, error, self._structured)

    async def _payload(self, length: int) -> Bytes:
        """A small one is valid until the next is staged, which is enough: the writer copies it."""
        if length < GATHER_BYTES:
            if self._end - self._start < length:
                await self._stage(length)
            self._start += length
            return self._staging[self._start - length : self._start]
        data, staged = memoryview(bytearray(length)), min(length, self._end - self._start)
        data[:staged] = self._staging[self._start : self._start + staged]
        self._start += staged
        self._outbox.send_some()
        await fill(self._stream, data[staged:])
        return data

    async def _skip(self, length: int) -> None:
        while length:
            await trio.lowlevel.checkpoint()
            await self._stage(1)
            skipped = min(length, self._end - self._start)
            self._start, length = self._start + skipped, length - skipped

    async def _stage(self, size_bytes: int) -> None:
        staged = self._end - self._start
        self._staging[:staged] = self._staging[self._start : self._end]
        self._start, self._end = 0, staged
        while self._end < size_bytes:
            self._end += await self._stream.receive_into(self._staging[self._end :])
