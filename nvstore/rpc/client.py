"""The calling side: many requests in flight on a connection that is made when needed."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import trio

from nvstore.base.address import Address
from nvstore.base.buffers import Bytes
from nvstore.base.errors import Error, InvalidArgument, ProtocolError, Unreachable, rebuild
from nvstore.base.node_keys import GUEST
from nvstore.protocol import codec
from nvstore.protocol.frames import NO_ORIGIN, FrameKind, Header, RequestOrigin, pack_frame
from nvstore.protocol.request import Failure, Request
from nvstore.rpc.crowding import Crowded
from nvstore.rpc.dialing import Endpoint as Endpoint
from nvstore.rpc.dialing import dial_any
from nvstore.rpc.framing import FramedStream
from nvstore.rpc.transport import Stream

R = TypeVar("R")

SILENCE_S = 5
"""A server that owes a reply speaks every second, so this much silence means it is gone."""

_ALIVE_S = 15.0
"""A crowded server may have no room in its queue for the next few attempts to connect."""
_SECRETS_IDLE_S = 10.0
_REPLIES = (FrameKind.REPLY, FrameKind.LENT_REPLY)


@dataclass(slots=True)
class _Call:
    reply_type: type
    into: Sequence[memoryview]
    answered: trio.Event = field(default_factory=trio.Event)
    reply: Any = None
    error: Error | None = None


class _Connection:
    def __init__(self, stream: Stream, idle_s: float) -> None:
        self.frames = FramedStream(stream)
        self.failure: Error | None = None
        self.working_at = -math.inf
        self._calls: dict[int, _Call] = {}
        self._numbers = itertools.count(1)
        self._filling: _Call | None = None
        self._scope = trio.CancelScope()
        self._idle_s = idle_s
        self._quiet_calls = 0
        self._resting = trio.CancelScope()

    async def run(self) -> None:
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._watch)
                    try:
                        while True:
                            await self._receive_reply(header := await self.frames.receive_header())
                            if header.kind == FrameKind.LENT_REPLY:
                                nursery.start_soon(self._send_receipt, header.call)
                    except Error as error:
                        self.fail(str(error))
        finally:
            self.fail(f"the connection to {self.frames.stream.peer} was closed")

    def fail(self, cause: str) -> None:
        if self.failure is None:
            self.failure = Unreachable(cause)
            self._scope.cancel()
            self.frames.stream.close()
            for call in self._calls.values():
                call.error = self.failure
                call.answered.set()

    async def call(
        self,
        request: Request[Any],
        origin: RequestOrigin,
        payload: Sequence[Bytes],
        into: Sequence[memoryview],
    ) -> Any:
        try:
            body = codec.encode(request)
        except (OverflowError, TypeError, UnicodeError) as error:
            raise InvalidArgument(f"a value cannot be sent: {error}") from None
        number = next(self._numbers)
        frame = pack_frame(
            FrameKind.REQUEST, number, body, sum(map(len, payload)), request.CODE, origin
        )
        call = self._calls[number] = _Call(request.REPLY, into)
        try:
            if not request.quiet_s:
                self._resting.cancel()
            await self.frames.send(
                frame, payload, bool(payload) and self.frames.gains_by_lending(payload)
            )
            if request.quiet_s:
                await self._wait_quietly(call, request.quiet_s)
            await call.answered.wait()
        finally:
            self._calls.pop(number, None)
            if self._filling is call:  # The caller takes its buffers back now.
                self.fail("a reply was abandoned while it arrived")
        if call.error is not None:
            raise call.error.again()
        return call.reply

    async def _receive_reply(self, header: Header) -> None:
        body = await self.frames.receive_body(header)
        call = self._calls.get(header.call)
        if header.kind == FrameKind.WORKING:
            self.working_at = self.frames.received_at
        if header.kind == FrameKind.WORKING or call is None:
            await self.frames.discard(header.payload_bytes)
            return
        if header.kind == FrameKind.FAILURE and not header.payload_bytes:
            failure = codec.decode(Failure, body)
            call.error = rebuild(failure.name, failure.errno, failure.message)
        elif header.kind in _REPLIES and header.payload_bytes == sum(map(len, call.into)):
            call.reply = codec.decode(call.reply_type, body)
            self._filling = call
            for buffer in call.into:
                await self.frames.receive_into(buffer)
            self._filling = None
        else:
            raise ProtocolError(f"{self.frames.stream.peer} sent a reply of the wrong shape")
        self._calls.pop(header.call, None)
        call.answered.set()

    async def _send_receipt(self, number: int) -> None:
        with contextlib.suppress(Unreachable):
            await self.frames.send(pack_frame(FrameKind.RECEIPT, number))

    async def _wait_quietly(self, call: _Call, quiet_s: float) -> None:
        self._quiet_calls += 1
        try:
            with trio.move_on_after(quiet_s):
                await call.answered.wait()
        finally:
            self._quiet_calls -= 1
        if not call.answered.is_set():
            self._resting.cancel()

    async def _watch(self) -> None:
        """End the connection if the server falls silent, or nobody needs it. Tick only in use."""
        while await self._server_answers():
            with trio.CancelScope() as self._resting:
                await trio.sleep(self._idle_s)
            if not self._resting.cancel_called and not self._calls:
                self.fail("the connection was idle")
                return
        self.fail(f"{self.frames.stream.peer} has not answered for {SILENCE_S} s")

    async def _server_answers(self) -> bool:
        """Return True after a second with nothing owed or heard, or False on too long a silence."""
        # Counts checks, not seconds, so that a pause of this process is not blamed on the peer.
        silent_checks = 0
        while silent_checks < SILENCE_S:
            heard_at = self.frames.received_at
            await trio.sleep(1)
            if self.frames.received_at != heard_at:
                silent_checks = 0
            elif len(self._calls) > self._quiet_calls:
                silent_checks += 1
            else:
                return True
        return False


class Channel:
    """Requests to one server, which may have several addresses. It never retries a request."""

    def __init__(
        self,
        endpoint: Endpoint,
        addresses: Sequence[Address],
        nursery: trio.Nursery,
        idle_s: float = math.inf,
        tls: bool = False,
        credential: int = 0,
    ) -> None:
        """It hangs up after `idle_s` without a call. With `tls`, it encrypts on any cluster.

        To a storage daemon, give the `credential` that the device map has for it.
        """
        self._credential = credential
        self._endpoint = endpoint
        self._addresses = list(addresses)
        self._nursery = nursery
        self._idle_s = idle_s
        self._tls = tls or endpoint.cluster.token == GUEST
        self._connection: _Connection | None = None
        self._connecting = trio.Lock()
        self._refusal: Error | None = None
        self._for_secrets: Channel | None = None
        self._expected_at = -math.inf

    @property
    def heard_at(self) -> float:
        """When the server last showed life."""
        return self._connection.frames.received_at if self._connection else -math.inf

    @property
    def is_kept_waiting(self) -> bool:
        """The server is alive, so what has not been answered is only waiting its turn."""
        now, connection = trio.current_time(), self._connection
        if connection and not connection.failure:
            return now - connection.working_at < SILENCE_S
        return now - self._expected_at < _ALIVE_S

    async def call(
        self,
        request: Request[R],
        origin: RequestOrigin = NO_ORIGIN,
        payload: Sequence[Bytes] = (),
        into: Sequence[memoryview] = (),
    ) -> R:
        """Send `payload` after the request, and fill `into` with the reply's payload.

        Raises the server's error, or Unreachable. `into` is not touched after it returns.
        The kernel may still send the payload of a call that was abandoned, as its memory is by
        then, and the server finds that it fails its checksums.
        """
        if request.SECRET and not self._tls:
            self._for_secrets = self._for_secrets or Channel(
                self._endpoint,
                self._addresses,
                self._nursery,
                _SECRETS_IDLE_S,
                True,
                self._credential,
            )
            return await self._for_secrets.call(request, origin, payload, into)
        connection = self._connection
        if connection is None or connection.failure is not None:
            connection = await self._connect()
        reply: R
        if (meter := self._endpoint.meter) is None:
            reply = await connection.call(request, origin, payload, into)
            return reply
        name, started, sent_bytes = (
            type(request).__name__,
            trio.current_time(),
            sum(map(len, payload)),
        )
        try:
            reply = await connection.call(request, origin, payload, into)
        except Error as error:
            meter.called(name, trio.current_time() - started, sent_bytes, 0, type(error).__name__)
            raise
        meter.called(name, trio.current_time() - started, sent_bytes, sum(map(len, into)), "")
        return reply

    async def connect(self) -> None:
        """Return once a server of this cluster has accepted the key."""
        await self._connect()

    async def local_host(self) -> str:
        """Return this host's address on the route to the server."""
        return (await self._connect()).frames.stream.local_host

    def disconnect(self) -> None:
        """Fail the calls in flight. A later call connects again."""
        if self._connection is not None:
            self._connection.fail("the connection was closed")
        if self._for_secrets is not None:
            self._for_secrets.disconnect()

    async def _connect(self) -> _Connection:
        earlier_refusal = self._refusal
        async with self._connecting:
            if self._connection is not None and self._connection.failure is None:
                return self._connection
            if self._refusal is earlier_refusal:  # Else an attempt failed while this one queued.
                try:
                    stream = await self._dial()
                except Error as error:
                    self._refusal = error.again()
                else:
                    self._connection = _Connection(stream, self._idle_s)
                    self._nursery.start_soon(self._connection.run)
                    return self._connection
            raise (self._refusal or Unreachable("the server has no address")).again()

    async def _dial(self) -> Stream:
        while True:
            try:
                return await dial_any(self._endpoint, self._addresses, self._tls, self._credential)
            except Crowded as notice:
                self._expected_at = trio.current_time() + notice.return_in_s
            await trio.sleep_until(self._expected_at)
