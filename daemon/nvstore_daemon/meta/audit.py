"""The log of what administrators change."""

import dataclasses
import logging
from typing import Any

from nvstore.base.errors import Error
from nvstore.base.text import printable
from nvstore.protocol.extents import LeaseId
from nvstore.protocol.operating import ScrubStep
from nvstore.protocol.request import Access, Effect, Request
from nvstore.protocol.tenants import TokenInfo
from nvstore.rpc.server import Call, Handler
from nvstore_daemon.meta.clients import LiveClients

log = logging.getLogger(__name__)


def is_logged(kind: type[Request[Any]]) -> bool:
    return kind.ACCESS is Access.ADMIN and kind.EFFECT is not Effect.NONE and kind is not ScrubStep


async def logged(clients: LiveClients, handler: Handler, call: Call, request: Any) -> object:
    """The line comes first, since the act goes on even if its caller goes."""
    who = call.peer.address
    if client := clients.by_lease.get(LeaseId(call.origin.lease)):
        who += f" (process {client.lease.pid} on {client.lease.host})"
    values = {field.name: getattr(request, field.name) for field in dataclasses.fields(request)}
    shown = (f"{k}={v!r:.200}" for k, v in values.items() if v is not None and "sealed" not in k)
    act = printable(f"{type(request).__name__}({', '.join(shown)}) by {who}")
    log.info("audit: %s", act)
    try:
        reply = await handler(call, request)
    except Error as error:
        log.info("audit: %s failed: %s", act, printable(str(error)))
        raise
    if isinstance(reply, TokenInfo):
        log.info("audit: %s made token %016x", act, reply.id)
    return reply
