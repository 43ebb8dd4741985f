"""Clients that wait for a lock, and the deadlocks among them."""

import errno
from dataclasses import dataclass, field

import trio

from nvstore.base.errors import Error
from nvstore.protocol.extents import LeaseId
from nvstore.protocol.frames import Origin
from nvstore.protocol.locks import AwaitLock
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.db.events import LocksReleased
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import locks, once

Owner = tuple[int, int]

_LONGEST_WAIT_S = 5.0
"""A waiter may go without a word, so each wait ends by itself and is asked again."""


@dataclass(slots=True, eq=False)
class _Waiter:
    owner: Owner
    blocker: Owner | None = None
    woken: trio.Event = field(default_factory=trio.Event)


class LockWaits:
    def __init__(self) -> None:
        self._by_inode: dict[LocksReleased, set[_Waiter]] = {}
        self._by_owner: dict[Owner, _Waiter] = {}

    def note(self, event: LocksReleased) -> None:
        for waiter in self._by_inode.get(event, ()):
            waiter.blocker = None
            waiter.woken.set()

    def stop_waiting(self, lease: LeaseId, owner: int) -> None:
        """An owner that sets a lock is evidently not blocked any more."""
        if waiter := self._by_owner.get((lease, owner)):
            waiter.blocker = None

    async def wait(
        self, committer: Committer, volume: int, origin: Origin, request: AwaitLock
    ) -> None:
        """Waiting for an unlock returns at once, and withdraws the owner's earlier wait."""
        topic = LocksReleased(volume, request.inode)
        waiter = _Waiter((origin.lease, request.lock.owner))
        self._by_inode.setdefault(topic, set()).add(waiter)
        self._by_owner[waiter.owner] = waiter
        try:
            held = await committer.read(lambda tx: once.perform(tx, _blocker, request, origin))
            if held is None or waiter.woken.is_set():
                return
            if not request.lock.flock:
                waiter.blocker = (held.lease, held.lock.owner)
                self._refuse_deadlock(waiter)
            with trio.move_on_after(_LONGEST_WAIT_S):
                await waiter.woken.wait()
        finally:
            if self._by_owner.get(waiter.owner) is waiter:
                del self._by_owner[waiter.owner]
            self._by_inode[topic].remove(waiter)
            if not self._by_inode[topic]:
                del self._by_inode[topic]

    def _refuse_deadlock(self, waiter: _Waiter) -> None:
        step: _Waiter | None = waiter
        for _ in self._by_owner:
            if step is None or step.blocker is None:
                return
            if step.blocker == waiter.owner:
                raise Error("waiting for this lock would deadlock", errno.EDEADLK)
            step = self._by_owner.get(step.blocker)


def _blocker(tx: Transaction, request: AwaitLock) -> locks.Held | None:
    return locks.blocker(tx, request.inode, request.lock)
