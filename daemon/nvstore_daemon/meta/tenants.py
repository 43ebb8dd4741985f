"""The tokens and the volumes' limits and layouts, which so many ask for that they are in memory."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace

import trio

from nvstore.base import sealing
from nvstore.base.errors import AccessDenied, InvalidArgument
from nvstore.protocol import grants
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import HEARTBEAT_INTERVAL_S
from nvstore.protocol.nodes import DeviceMap, Orders, SealedPass
from nvstore.protocol.tenants import Credit, Draw
from nvstore.rpc.client import Endpoint
from nvstore.rpc.gate import Pass
from nvstore_daemon.meta.db import tokens, volumes
from nvstore_daemon.meta.db.events import LayoutChanged, LimitsChanged, TokenChanged, Written
from nvstore_daemon.meta.db.leases import LeaseRow
from nvstore_daemon.meta.db.tokens import Token
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VOLUMES
from nvstore_daemon.meta.passes import PassBook

_BURST_S = 0.1
_UNREPORTED_S = 2 * HEARTBEAT_INTERVAL_S
_MOST_DEBT_S = 2.0
"""Drawn ahead of time. Metadata requests wait behind it, and must not time out."""

Change = TokenChanged | LimitsChanged | LayoutChanged | Written


@dataclass(slots=True)
class _Rate:
    per_s: int
    paid_until: float = float("-inf")

    def cut(self, amount: int) -> int:
        if not self.per_s:
            return amount
        return (
            0 if self.paid_until - trio.current_time() > _MOST_DEBT_S else min(amount, self.per_s)
        )

    def take(self, amount: int) -> float:
        """Return how long to wait before using it."""
        if not self.per_s or not amount:
            return 0.0
        now = trio.current_time()
        self.paid_until = max(self.paid_until, now - _BURST_S) + amount / self.per_s
        return max(0.0, self.paid_until - now)


def load(tx: Transaction) -> list[Change]:
    """It has every layout, since a restore from a backup may have taken a change back."""
    limited = volumes.limited(tx.db)
    return [
        *(TokenChanged(token.id, token) for token in tokens.oldest_first(tx.db)),
        *(LimitsChanged(one.id, one.bytes_per_s, one.operations_per_s) for one in limited),
        *(LayoutChanged(one.id, one.layout) for one in VOLUMES.all(tx.db)),
    ]


class TenantTable:
    def __init__(self, endpoint: Endpoint) -> None:
        self.book = PassBook(endpoint.system)
        self.passes = self.book.passes
        self.unreported_bytes = 0
        self._endpoint = endpoint
        self._tokens: dict[int, Token] = {}
        self._sealed: tuple[object, tuple[SealedPass, ...]] = (None, ())
        self._limits: dict[int, tuple[_Rate, _Rate]] = {}
        self._layouts: dict[int, Layout] = {}
        self._written: deque[tuple[float, int]] = deque()

    def note(self, change: Change) -> None:
        match change:
            case TokenChanged(id, token):
                if token is None:
                    del self._tokens[id]
                    self.book.put(id, None)
                else:
                    self._tokens[id] = token
                    self.book.put(id, Pass(token.secret, token.signer, bool(token.read_only)))
            case LimitsChanged(volume, 0, 0):
                self._limits.pop(volume, None)
            case LimitsChanged(volume, bytes_per_s, operations_per_s):
                self._limits[volume] = (_Rate(bytes_per_s), _Rate(operations_per_s))
            case LayoutChanged(volume, layout):
                self._layouts[volume] = layout
            case Written(device_bytes):
                self._written.append((trio.current_time(), device_bytes))
                self.unreported_bytes += device_bytes

    def token(self, id: int) -> Token | None:
        if id and id not in self._tokens:
            raise AccessDenied("the token has expired or been revoked; ask for a new one")
        return self._tokens.get(id)

    def draw(self, volume: int, request: Draw) -> Credit:
        if request.size_bytes < 0 or request.operations < 0:
            raise InvalidArgument("a draw on a volume's limits cannot be negative")
        data, operations = self._limits.get(volume) or (_Rate(0), _Rate(0))
        size_bytes, count = data.cut(request.size_bytes), operations.cut(request.operations)
        wait_s = max(data.take(size_bytes), operations.take(count))
        return Credit(wait_s if size_bytes or count else _MOST_DEBT_S / 2, size_bytes, count)

    def count_operation(self, volume: int) -> float:
        """Return how long it has to wait."""
        limits = self._limits.get(volume)
        return limits[1].take(1) if limits else 0.0

    def with_rights(
        self, lease: LeaseRow, found: DeviceMap, credentials: Mapping[DeviceId, int] = {}
    ) -> DeviceMap:
        """Add what this client may do on the devices."""
        token = self.token(lease.token)
        if token and lease.volume and not token.read_only:
            issuer = grants.Issuer(token.signer, self._endpoint.system.now_ns(), credentials)
            found = replace(found, grant=issuer.for_lease(lease.id))
        if layout := self._layouts.get(lease.volume):
            found = replace(found, layout=layout)
        if (limits := self._limits.get(lease.volume)) is None:
            return found
        return replace(found, bytes_per_s=limits[0].per_s, operations_per_s=limits[1].per_s)

    def forget_reported(self) -> None:
        while self._written and self._written[0][0] < trio.current_time() - _UNREPORTED_S:
            self.unreported_bytes -= self._written.popleft()[1]

    def with_passes(self, orders: Orders, known_version: int) -> Orders:
        """For a daemon that takes no `PassUpdate`, and so has the cluster key."""
        if known_version == (version := self.book.version):
            return orders
        keys, system = self._endpoint.credentials.current().keys, self._endpoint.system
        if self._sealed[0] != (version, keys):
            sealed = (
                SealedPass(id, one.read_only, sealing.seal(keys, one.secret + one.signer, system))
                for id, one in self.passes.items()
            )
            self._sealed = ((version, keys), tuple(sealed))
        return replace(orders, passes=self._sealed[1], passes_version=version)
