"""Taking and dropping locks. The server decides; this remembers who may hold one."""

import errno

import trio

from nvstore.base.errors import Error, TryAgain
from nvstore.fs.file import OpenFile
from nvstore.fs.lease import Lease
from nvstore.protocol.locks import END_OF_FILE, AwaitLock, Lock, LockMode, SetLock, TestLock

_RELEASE_LAG_S = 0.05
"""A kernel drops a flock only after `close` has returned, so a taken one gets this long to go."""


class Locks:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._owners: set[tuple[int, int, bool]] = set()

    def may_hold(self, inode: int, owner: int, flock: bool) -> bool:
        return (inode, owner, flock) in self._owners

    async def test(self, inode: int, lock: Lock) -> Lock | None:
        return (await self._lease.call(TestLock(inode, lock))).lock

    async def set(self, file: OpenFile, lock: Lock, interrupted: trio.Event | None = None) -> None:
        """With `interrupted`, wait for the lock until that is set. Else fail if it is taken.

        Pending writes are committed first, so that the next holder sees them.
        """
        key = (file.inode, lock.owner, lock.flock)
        if lock.mode == LockMode.UNLOCKED and key not in self._owners:
            return
        await file.settle()
        patient_until = trio.current_time() + _RELEASE_LAG_S
        while True:
            if lock.mode != LockMode.UNLOCKED:
                self._owners.add(key)
            elif (lock.first, lock.last) == (0, END_OF_FILE):
                self._owners.discard(key)
            if (await self._lease.call(SetLock(file.inode, lock))).lock is None:
                if lock.mode != LockMode.UNLOCKED:
                    self._owners.add(key)  # A close by another thread may have dropped it.
                return
            if interrupted is not None:
                await self._wait(AwaitLock(file.inode, lock), interrupted)
                continue
            with trio.move_on_at(patient_until) as waiting:
                if lock.flock:
                    await self._lease.wait(AwaitLock(file.inode, lock))
            if not lock.flock or waiting.cancelled_caught:
                raise TryAgain("the lock is taken")

    def forget_all(self) -> frozenset[int]:
        """Return the inodes whose locks went with the lease."""
        inodes = frozenset(inode for inode, _, _ in self._owners)
        self._owners.clear()
        return inodes

    async def _wait(self, request: AwaitLock, interrupted: trio.Event) -> None:
        failure: Error | None = Error("the wait for a lock was interrupted", errno.EINTR)
        async with trio.open_nursery() as nursery:

            async def cancel_on_interrupt() -> None:
                await interrupted.wait()
                nursery.cancel_scope.cancel()

            nursery.start_soon(cancel_on_interrupt)
            try:
                await self._lease.wait(request)
                failure = None
            except Error as error:
                failure = error
            nursery.cancel_scope.cancel()
        if failure is not None:
            raise failure
