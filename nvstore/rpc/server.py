"""The answering side. A bad frame or a stalled peer ends that connection alone.

A server may have tens of thousands of connections, nearly all idle, so none has a timer. One
sweeper looks each second at those with work under way, and at each distinct key that is in use.
"""

import contextlib
import logging
import mmap
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import trio

from nvstore.base.buffers import Budget, BufferPool, Bytes
from nvstore.base.errors import AccessDenied, Error, ProtocolError, Unreachable, Unsupported
from nvstore.base.node_keys import GUEST, credential_in
from nvstore.base.units import KIB, MIB
from nvstore.protocol import codec
from nvstore.protocol.frames import FrameKind, Header, RequestOrigin, pack_frame
from nvstore.protocol.limits import EXTENT_BYTES, MAX_BODY_BYTES
from nvstore.protocol.read_queues import OpenReadQueue
from nvstore.protocol.request import Failure, Request
from nvstore.rpc import handshake
from nvstore.rpc.client import Endpoint
from nvstore.rpc.framing import FramedStream
from nvstore.rpc.gate import Gate, Membership, Pass
from nvstore.rpc.loans import Loans
from nvstore.rpc.transport import Listener, Stream

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 1024
"""With more, the oldest is dropped, so that silent peers cannot keep others out."""
MAX_CONNECTIONS_PER_TOKEN = 32768
MAX_GUESTS = 256
"""Anybody can be one, so they get little: with more, the oldest is dropped."""
GUEST_S = 60
GUEST_BODY_BYTES = 64 * KIB
_GUEST_CALLS = 4
MAX_CALLS_PER_CONNECTION = 4096
FREE_CALLS = 16
"""A connection with more unanswered, or with a large request, waits while there is no `room`."""
STALL_S = 10
"""A peer that stops in mid-frame, sending or receiving, holds buffers for no longer."""

_CALLS_PER_TURN = 64
_MANY_WAITING = 1024
"""With more, each is shown life half as often, or that alone could fill the server."""
_BODY_BUDGET_BYTES = 32 * MIB
_UNCOUNTED_BODY_BYTES = 16 * KIB
_NO_PAYLOAD = memoryview(b"")


@dataclass(slots=True, eq=False)
class Peer:
    address: str
    token: int = 0
    """The id of the key that it proved, 0 for the cluster's."""
    closed_at: float | None = None
    credential: int = 0
    """Of the joined node that it is."""

    @property
    def connected(self) -> bool:
        return self.closed_at is None


@dataclass(eq=False)
class Tenant:
    """All connections of one token, or one connection that proved the cluster key."""

    bodies: Budget | None = None
    payloads: Budget | None = None
    """A token's shares of the server's memory, so that stalling holds up nobody else."""
    connections: int = 0
    turn: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)
    """Gives it one place in the queue for buffers, however many calls it has."""


@dataclass(slots=True)
class Call:
    """One request being answered. Its buffers return to the pool once the reply is sent."""

    peer: Peer
    origin: RequestOrigin
    pool: BufferPool
    tenant: Tenant
    payload: memoryview = _NO_PAYLOAD
    reply_payload: Sequence[Bytes] = ()
    borrowed: list[memoryview] = field(default_factory=list)
    counted_bytes: int = 0
    successor: Callable[[Stream], Awaitable[None]] | None = None
    """Of an `OpenReadQueue`: it gets the stream after the reply, until either ends."""

    async def borrow(self, size_bytes: int) -> memoryview:
        """Wait for an aligned buffer. Borrow at most once a call, or the pool can deadlock."""
        if self.tenant.payloads:
            counted_bytes = max(size_bytes, mmap.PAGESIZE)  # The pool lends no less.
            await self.tenant.payloads.take(counted_bytes)
            self.counted_bytes = counted_bytes
        if (buffer := self.pool.try_take(size_bytes)) is None:
            async with self.tenant.turn:
                buffer = await self.pool.take(size_bytes)
        self.borrowed.append(buffer)
        return buffer

    def release(self) -> None:
        while self.borrowed:
            self.pool.give(self.borrowed.pop())
        if self.tenant.payloads:
            self.tenant.payloads.give(self.counted_bytes)
            self.counted_bytes = 0


Handler = Callable[[Call, Any], Awaitable[object]]
"""Returns the reply or raises an Error. It is cancelled if its connection ends."""


class Server:
    def __init__(
        self,
        endpoint: Endpoint,
        handlers: Mapping[type[Request[Any]], Handler],
        payload_budget_bytes: int = 0,
        passes: Mapping[int, Pass] | None = None,
        standby: bool = False,
        room: Callable[[], Awaitable[None]] | None = None,
        members: Membership | None = None,
    ) -> None:
        """`room` returns when the work that handlers have queued is little enough to add to."""
        self.endpoint = endpoint
        self.room = room
        self.routes = {kind.CODE: (kind, handler) for kind, handler in handlers.items()}
        self.pool = BufferPool(payload_budget_bytes)
        self.lendable = Budget(payload_budget_bytes // 2)
        """Not all of the pool, since a receipt can be behind a payload that waits for a buffer."""
        self.bodies = Budget(_BODY_BUDGET_BYTES)
        self.gate = Gate(endpoint.credentials, {} if passes is None else passes, members)
        self._standby = standby
        self._handshakes: dict[trio.CancelScope, None] = {}
        self._guests: dict[trio.CancelScope, None] = {}
        self._tenants: dict[int, Tenant] = {}
        self._admitted: dict[handshake.Proved, dict[_Connection, None]] = {}
        self.watched: dict[_Connection, None] = {}
        """Those that may owe a reply, or be in the middle of a frame."""

    async def serve(self, listener: Listener) -> None:
        """Run until cancelled, then close the listener and every connection."""
        with contextlib.closing(listener):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._sweep)
                while True:
                    stream = await listener.accept()
                    if len(self._handshakes) >= MAX_HANDSHAKES:
                        del self._handshakes[oldest := next(iter(self._handshakes))]
                        oldest.cancel()
                    scope = trio.CancelScope(deadline=trio.current_time() + handshake.TIMEOUT_S)
                    self._handshakes[scope] = None
                    nursery.start_soon(self._serve_stream, stream, scope)

    async def _sweep(self) -> None:
        while True:
            await trio.sleep(1)
            self.gate.reload()
            for proved, connections in self._admitted.items():
                if not self.gate.still_admits(proved):
                    for connection in connections:
                        connection.end(logging.INFO, "its key is no longer valid")
            shown_by = trio.current_time() - (0.5 if len(self.watched) < _MANY_WAITING else 1.5)
            self.watched = {one: None for one in self.watched if one.check(shown_by)}

    async def _serve_stream(self, stream: Stream, scope: trio.CancelScope) -> None:
        with contextlib.closing(stream):
            try:
                with scope:
                    self.gate.reload()
                    stream, proved = await handshake.admit(
                        stream,
                        self.gate.cluster,
                        self.endpoint.system,
                        self.gate.keys_of,
                        self._standby,
                    )
            except Unreachable:
                return
            except Error as error:
                log.warning("refused a connection: %s", error)
                return
            finally:
                self._handshakes.pop(scope, None)
            if not scope.cancelled_caught:
                serve = self._serve_guest if proved.token == GUEST else self._serve_proved
                await serve(stream, proved)

    async def _serve_guest(self, stream: Stream, proved: handshake.Proved) -> None:
        if len(self._guests) >= MAX_GUESTS:
            del self._guests[oldest := next(iter(self._guests))]
            oldest.cancel()
        with trio.move_on_after(GUEST_S) as scope:
            self._guests[scope] = None
            try:
                await self._serve_proved(stream, proved)
            finally:
                self._guests.pop(scope, None)

    async def _serve_proved(self, stream: Stream, proved: handshake.Proved) -> None:
        tenant = Tenant()
        if proved.token:
            payloads = Budget(max(EXTENT_BYTES, self.pool.budget.total_bytes // 3))
            tenant = self._tenants.setdefault(
                proved.token, Tenant(Budget(MAX_BODY_BYTES), payloads)
            )
        if tenant.connections >= MAX_CONNECTIONS_PER_TOKEN:
            return
        tenant.connections += 1
        connection = _Connection(self, stream, proved, tenant)
        self._admitted.setdefault(proved, {})[connection] = None
        try:
            await connection.run()
        finally:
            del self._admitted[proved][connection]
            if not self._admitted[proved]:
                del self._admitted[proved]
            tenant.connections -= 1
            if not tenant.connections:
                self._tenants.pop(proved.token, None)


class _Connection:
    def __init__(
        self, server: Server, stream: Stream, proved: handshake.Proved, tenant: Tenant
    ) -> None:
        self._server = server
        self._frames = FramedStream(stream)
        self._proved = proved
        self._tenant = tenant
        self._peer = Peer(stream.peer, proved.token, credential=credential_in(proved.token))
        self._is_guest = proved.token == GUEST
        self._calls = 0
        self._call_ended: trio.Event | None = None
        self._in_frame = False
        self._loans = Loans(self._frames, server.pool, server.lendable)
        self._owed_replies = 0
        """Not counting calls that may wait quietly."""
        self._owing_since = 0.0
        self._stalled_checks = (0, 0)
        self._progress = (0.0, 0.0)
        self._nursery: trio.Nursery

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                while True:
                    await self._receive_call(await self._frames.receive_header())
            except Unreachable:
                pass
            except ProtocolError as error:
                self.end(logging.WARNING, str(error))
            finally:
                self._peer.closed_at = trio.current_time()
                self._frames.stream.close()
                self._nursery.cancel_scope.cancel()

    def end(self, level: int, cause: str) -> None:
        log.log(level, "ended the connection from %s: %s", self._peer.address, cause)
        self._frames.stream.close()
        self._nursery.cancel_scope.cancel()

    def check(self, shown_by: float) -> bool:
        """Show life if silent since then, or end a stall. Return whether to check again."""
        frames, (stalled_in, stalled_out) = self._frames, self._stalled_checks
        if not self._peer.connected:
            return False
        self._stalled_checks = (
            stalled_in + 1 if self._in_frame and frames.received_at == self._progress[0] else 0,
            stalled_out + 1 if frames.is_sending and frames.sent_at == self._progress[1] else 0,
        )
        self._progress = (frames.received_at, frames.sent_at)
        if max(self._stalled_checks) >= STALL_S:
            self.end(logging.WARNING, "it stalled in mid-frame")
            return False
        if frames.is_sending:
            return True
        if self._owed_replies and max(frames.sent_at, self._owing_since) < shown_by:
            self._nursery.start_soon(self._show_life)
        return bool(self._owed_replies)

    def _owe_reply(self) -> None:
        if not self._owed_replies:
            self._owing_since = self._frames.received_at
        self._owed_replies += 1
        self._server.watched[self] = None

    async def _receive_call(self, header: Header) -> None:
        if header.kind == FrameKind.RECEIPT and not (header.body_bytes or header.payload_bytes):
            self._loans.note_receipt(header.call)
            return
        kind, handler = self._server.routes.get(header.code, (None, _refuse_unknown))
        if header.kind != FrameKind.REQUEST or (kind and header.payload_bytes > kind.PAYLOAD_BYTES):
            raise ProtocolError("a frame is not a request, or has too much payload")
        if self._is_guest and header.body_bytes > GUEST_BODY_BYTES:
            raise ProtocolError("a guest's request is too large")
        self._owe_reply()
        if self._owed_replies > FREE_CALLS or header.body_bytes > _UNCOUNTED_BODY_BYTES:
            await self._await_room()
        if self._calls >= (_GUEST_CALLS if self._is_guest else MAX_CALLS_PER_CONNECTION):
            self._call_ended = trio.Event()
            await self._call_ended.wait()
        self._calls += 1
        call = Call(self._peer, header.origin, self._server.pool, self._tenant)
        if kind is None:
            await self._in_time(self._frames.discard(header.body_bytes + header.payload_bytes))
            request: object = header.code
        else:
            request = await self._receive_request(header, kind)
            if header.payload_bytes:
                try:
                    call.payload = await call.borrow(header.payload_bytes)
                    await self._in_time(self._frames.receive_into(call.payload))
                except BaseException:
                    call.release()
                    raise
        if kind is not OpenReadQueue:
            self._nursery.start_soon(self._answer, header.call, handler, call, request)
            return
        if self._calls > 1:
            raise ProtocolError("a read queue needs a connection of its own")
        await self._answer(header.call, handler, call, request)
        if call.successor:
            await call.successor(self._frames.stream)
            raise Unreachable("the read queue has ended")

    async def _await_room(self) -> None:
        """What is not read stays in the socket, and then with its sender."""
        if room := self._server.room:
            if not self._owed_replies % _CALLS_PER_TURN:  # Work counts once its handler has run.
                await trio.lowlevel.checkpoint()
            await room()

    async def _receive_request(self, header: Header, kind: type[Request[Any]]) -> Request[Any]:
        held: list[Budget] = []
        try:
            if header.body_bytes > _UNCOUNTED_BODY_BYTES:
                for budget in filter(None, (self._tenant.bodies, self._server.bodies)):
                    await budget.take(header.body_bytes)
                    held.append(budget)
            return codec.decode(kind, await self._in_time(self._frames.receive_body(header)))
        finally:
            for budget in held:
                budget.give(header.body_bytes)

    async def _in_time(self, receiving: Awaitable[Any]) -> Any:
        self._in_frame = True
        try:
            return await receiving
        finally:
            self._in_frame = False

    async def _answer(self, number: int, handler: Handler, call: Call, request: object) -> None:
        meter, failure = self._server.endpoint.meter, ""
        started = trio.current_time() if meter else 0.0
        try:
            try:
                body = codec.encode(await self._handle(handler, call, request))
                payload = call.reply_payload
                # With an early receipt, a token's holder could read what the buffer holds next.
                lent = not self._peer.token and self._loans.allow(payload, call.borrowed)
                kind = FrameKind.LENT_REPLY if lent else FrameKind.REPLY
                frame = pack_frame(kind, number, body, sum(map(len, payload)))
            except Exception as error:
                frame, payload = (
                    pack_frame(FrameKind.FAILURE, number, _describe(error, request)),
                    (),
                )
                lent = False
                failure = type(error).__name__ if isinstance(error, Error) else "Error"
            if meter:
                seconds, sizes = (
                    trio.current_time() - started,
                    (len(call.payload), sum(map(len, payload))),
                )
                meter.served(type(request).__name__, seconds, *sizes, failure)
            if lent:
                await self._loans.send(number, frame, payload, call.borrowed)
            else:
                await self._frames.send(frame, payload)
        except Unreachable:
            pass  # The receiving task finds the stream closed, and ends the connection.
        finally:
            call.release()
            self._calls -= 1
            if self._call_ended is not None:
                self._call_ended.set()
            self._owed_replies -= 1

    async def _handle(self, handler: Handler, call: Call, request: object) -> object:
        if not isinstance(request, Request):
            return await handler(call, request)
        if self._peer.token:
            self._server.gate.require_access(self._peer.token, type(request))
        if request.SECRET and not self._proved.encrypted:
            raise AccessDenied("this would send secrets without TLS; upgrade nvstore on this host")
        if not request.quiet_s:
            return await handler(call, request)
        self._owed_replies -= 1
        try:
            return await handler(call, request)
        finally:
            self._owe_reply()

    async def _show_life(self) -> None:
        with contextlib.suppress(Unreachable):
            await self._frames.send(pack_frame(FrameKind.WORKING, 0))


async def _refuse_unknown(call: Call, code: int) -> object:
    raise Unsupported(f"this server does not answer request {code}; check its address and version")


def _describe(error: Exception, request: object) -> bytes:
    if not isinstance(error, Error):
        log.error("%s failed", type(request).__name__, exc_info=error)
        error = Error(f"internal error in the server: {error!r:.200}")
    return codec.encode(Failure(type(error).__name__, error.errno or 0, str(error)))
