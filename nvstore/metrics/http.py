"""Just enough HTTP to answer a scrape, within bounds that no peer can raise."""

import contextlib
import logging
from collections.abc import Awaitable, Callable

import trio

from nvstore.base.errors import Unreachable
from nvstore.base.units import KIB
from nvstore.rpc.transport import Listener, Stream

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64

_MAX_HEAD_BYTES = 8 * KIB
_EXCHANGE_S = 10
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"

Render = Callable[[], Awaitable[bytes]]


async def serve(listener: Listener, render: Render) -> None:
    """Run until cancelled. The oldest connection gives way, so idle ones keep no scrape out."""
    exchanges: dict[trio.CancelScope, None] = {}

    async def exchange(stream: Stream, scope: trio.CancelScope) -> None:
        try:
            with scope, contextlib.closing(stream), contextlib.suppress(Unreachable):
                await stream.send([await _answer(await _receive_head(stream), render)])
        except Exception:  # The storage service must not go with it.
            log.exception("a scrape failed")
        finally:
            exchanges.pop(scope, None)

    async with trio.open_nursery() as nursery:
        while True:
            stream = await listener.accept()
            if len(exchanges) >= MAX_CONNECTIONS:
                oldest = next(iter(exchanges))
                del exchanges[oldest]
                oldest.cancel()
            scope = trio.move_on_after(_EXCHANGE_S)
            exchanges[scope] = None
            nursery.start_soon(exchange, stream, scope)


async def _receive_head(stream: Stream) -> bytes:
    """Return the request's first line, or nothing if its head is too long."""
    head, size_bytes = bytearray(_MAX_HEAD_BYTES), 0
    while b"\n\r\n" not in head and b"\n\n" not in head:
        if size_bytes == _MAX_HEAD_BYTES:
            return b""
        size_bytes += await stream.receive_into(memoryview(head)[size_bytes:])
    return bytes(head.partition(b"\n")[0])


async def _answer(line: bytes, render: Render) -> bytes:
    match line.split():
        case [b"GET" | b"HEAD" as method, target, _] if target.partition(b"?")[0] == b"/metrics":
            return _response("200 OK", await render(), with_body=method == b"GET")
        case [b"GET", _, _]:
            return _response("404 Not Found", b"Metrics are at /metrics.\n")
    return _response("400 Bad Request", b"Ask for GET /metrics.\n")


def _response(status: str, body: bytes, with_body: bool = True) -> bytes:
    fields = f"Content-Type: {_TEXT_FORMAT}\r\nContent-Length: {len(body)}\r\nConnection: close"
    return f"HTTP/1.1 {status}\r\n{fields}\r\n\r\n".encode() + body * with_body
