"""Clients that wait for a lock, and the deadlocks among them."""

import errno
from collections import Counter
from dataclasses import dataclass, field

import trio

from nvstore.base.errors import Error
from nvstore.protocol.extents import LeaseId
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.locks import AwaitLock, Lock, LockMode
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.db.events import LocksReleased
from nvstore_daemon.meta.db.tokens import Token
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import locks, once

Owner = tuple[int, int]

_LONGEST_WAIT_S = 5.0
"""A waiter may go without a word, so each wait ends by itself and is asked again."""
_TURN_S = 0.05
"""Writers that want the same range are woken this far apart, as only one of them can have it."""


@dataclass(slots=True, eq=False)
class _Waiter:
    owner: Owner
    lock: Lock
    give_up_at: float
    blocker: Owner | None = None
    woken: bool = False
    sleep: trio.CancelScope = field(default_factory=trio.CancelScope)

    def wake(self, at: float) -> None:
        self.blocker, self.woken = None, True
        self.sleep.deadline = min(at, self.give_up_at)


class LockWaits:
    def __init__(self) -> None:
        self._by_inode: dict[LocksReleased, dict[_Waiter, None]] = {}
        """In order of arrival."""
        self._by_owner: dict[Owner, _Waiter] = {}

    def note(self, event: LocksReleased) -> None:
        now = trio.current_time()
        ahead: Counter[tuple[bool, int, int]] = Counter()
        for waiter in self._by_inode.get(event, ()):
            lock = waiter.lock
            wanted = (lock.flock, lock.first, lock.last)
            waiter.wake(now + _TURN_S * ahead[wanted])
            ahead[wanted] += lock.mode == LockMode.EXCLUSIVE

    def stop_waiting(self, lease: LeaseId, owner: int) -> None:
        """An owner that sets a lock is evidently not blocked any more."""
        if waiter := self._by_owner.get((lease, owner)):
            waiter.blocker = None

    async def wait(
        self,
        committer: Committer,
        volume: int,
        origin: RequestOrigin,
        request: AwaitLock,
        token: Token | None,
    ) -> None:
        """Waiting for an unlock withdraws the owner's earlier wait, and returns at once."""
        topic, owner = LocksReleased(volume, request.inode), (origin.lease, request.lock.owner)
        if request.lock.mode == LockMode.UNLOCKED:
            if earlier := self._by_owner.get(owner):
                earlier.wake(trio.current_time())
            return
        waiter = _Waiter(owner, request.lock, trio.current_time() + _LONGEST_WAIT_S)
        waiter.sleep.deadline = waiter.give_up_at
        self._by_inode.setdefault(topic, {})[waiter] = None
        self._by_owner[owner] = waiter
        try:
            held = await committer.read(
                lambda tx: once.perform(tx, _blocker, request, origin, token)
            )
            if held is None:
                return
            if not request.lock.flock and not waiter.woken:
                waiter.blocker = (held.lease, held.lock.owner)
                self._refuse_deadlock(waiter)
            with waiter.sleep:
                await trio.sleep_forever()
        finally:
            if self._by_owner.get(waiter.owner) is waiter:
                del self._by_owner[waiter.owner]
            del self._by_inode[topic][waiter]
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


def _blocker(tx: Transaction, request: AwaitLock) -> locks.HeldLock | None:
    return locks.blocker(tx, request.inode, request.lock)
