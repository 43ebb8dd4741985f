"""Asking a lock's holder before saying that the lock is taken.

A lock that belongs to an open file (flock, or F_OFD_SETLK) ends with the file's last `close`. The
kernel tells the mount of that only after `close` has returned, so a program can close, tell
another node to go ahead, and have that node's request arrive here first:

    holder's mount              server                 another mount
    AwaitQuestion (parked) ───▶
                                ◀───────────────────── TestLock
    ◀────────────────── question
    hears its kernel out,
    unlocks what was closed ──▶
    AwaitQuestion (= answer) ─▶ ─────────────────────▶ free

A holder that stays silent keeps its locks. It delays others once, by two seconds at most.
"""

import math
from dataclasses import dataclass, field
from functools import partial

import trio

from nvstore.protocol.extents import LeaseId
from nvstore.protocol.locks import AwaitQuestion, Question, TestLock
from nvstore.rpc.server import Call
from nvstore_daemon.meta.clients import LiveClients
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import locks, once
from nvstore_daemon.meta.tenants import TenantTable

_PATIENCE_S = 2.0


@dataclass(slots=True)
class _Holder:
    """Questions are numbered by stamps, which keep rising when another server takes over."""

    asked: int = 0
    answered: int = 0
    silent_at: float = math.inf
    changed: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)


class LockQuestions:
    def __init__(self, clients: LiveClients, tenants: TenantTable, committer: Committer) -> None:
        self._clients = clients
        self._tenants = tenants
        self._committer = committer
        self._holders: dict[LeaseId, _Holder] = {}

    def forget(self, lease: LeaseId) -> None:
        if holder := self._holders.pop(lease, None):
            holder.answered = holder.asked
            holder.changed.unpark_all()

    async def await_question(self, call: Call, request: AwaitQuestion) -> Question:
        lease = self._clients.heard(call.origin.lease, call.peer).lease.id
        holder = self._holders.setdefault(lease, _Holder())
        holder.answered = max(holder.answered, request.answered)
        holder.silent_at = math.inf
        holder.changed.unpark_all()
        with trio.move_on_after(request.quiet_s):
            while holder.asked <= holder.answered:
                await holder.changed.park()
        return Question(holder.asked)

    async def ask_holders(self, call: Call, request: TestLock) -> None:
        """Return once the lock is free, or its blocker has been asked and still has its own."""
        self._clients.heard(call.origin.lease, call.peer)
        token = self._tenants.token(call.peer.token)
        find = partial(
            once.perform, operation=_blocker, request=request, origin=call.origin, token=token
        )
        asked: set[LeaseId] = set()
        give_up_at = trio.current_time() + _PATIENCE_S
        while found := await self._committer.read(find):
            lease, stamp = found
            if lease in asked or lease not in self._clients.by_lease:
                return
            asked.add(lease)
            holder = self._holders.setdefault(lease, _Holder())
            holder.asked = max(holder.asked, stamp)
            holder.silent_at = min(holder.silent_at, trio.current_time() + _PATIENCE_S)
            holder.changed.unpark_all()
            with trio.move_on_at(min(holder.silent_at, give_up_at)):
                while holder.answered < stamp:
                    await holder.changed.park()


def _blocker(tx: Transaction, request: TestLock) -> tuple[LeaseId, int] | None:
    held = locks.blocker(tx, request.inode, request.lock)
    return (held.lease, tx.stamp) if held else None
