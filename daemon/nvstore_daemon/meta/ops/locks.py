"""Advisory locks. They belong to an owner within a lease, and end with the lease."""

import errno
from dataclasses import dataclass

from nvstore.base.errors import Error, InvalidArgument
from nvstore.protocol.extents import LeaseId
from nvstore.protocol.locks import END_OF_FILE, Conflict, Lock, LockMode, SetLock, TestLock
from nvstore_daemon.meta.db import locks
from nvstore_daemon.meta.db.events import LocksReleased
from nvstore_daemon.meta.db.transaction import Transaction

_MAX_RANGES = 16384
"""That one owner has locked in one file, since one call can unlock them all."""


@dataclass(frozen=True, slots=True)
class HeldLock:
    lease: LeaseId
    lock: Lock


def test_lock(tx: Transaction, request: TestLock | SetLock) -> Conflict:
    held = blocker(tx, request.inode, request.lock)
    return Conflict(held.lock if held else None)


def blocker(tx: Transaction, inode: int, wanted: Lock) -> HeldLock | None:
    if not 0 <= wanted.first <= wanted.last <= END_OF_FILE or wanted.mode not in list(LockMode):
        raise InvalidArgument("a lock has an invalid range or mode")
    if wanted.mode == LockMode.UNLOCKED:
        return None
    if (twin := _as_flock(wanted)) and (held := blocker(tx, inode, twin)):
        return held
    row = locks.first_conflict(tx.db, _owner(tx, inode, wanted), wanted)
    if row is None:
        return None
    lease, owner, mode, first, last, pid = row
    return HeldLock(
        lease, Lock(owner, wanted.flock, mode, first, last, pid * (lease == tx.lease.id))
    )


def set_lock(tx: Transaction, request: SetLock) -> Conflict:
    conflict, wanted = test_lock(tx, request), request.lock
    if conflict.lock is None:
        for lock in filter(None, (wanted, _as_flock(wanted))):
            _apply(tx, request.inode, lock)
    elif wanted.flock:  # As on Linux, converting gives up the old lock: two upgraders cannot jam.
        _apply(tx, request.inode, Lock(wanted.owner, True, LockMode.UNLOCKED))
    return conflict


def _as_flock(lock: Lock) -> Lock | None:
    """The flock that goes with a range. It ends once any part of the file is unlocked."""
    is_whole = (lock.first, lock.last) == (0, END_OF_FILE)
    if lock.maybe_flock and not lock.flock and (is_whole or lock.mode == LockMode.UNLOCKED):
        return Lock(lock.owner, True, lock.mode, pid=lock.pid)
    return None


def _apply(tx: Transaction, inode: int, wanted: Lock) -> None:
    """Give the owner this mode over the range, splitting and merging what it had."""
    owner = _owner(tx, inode, wanted)
    first, last = wanted.first, wanted.last
    reach = (first - 1, min(last + 1, END_OF_FILE))
    kept = []
    old = locks.touching(tx.db, owner, *reach)
    if old:
        locks.delete_touching(tx.db, owner, *reach)
    for old_first, old_last, mode, pid in old:
        if mode == wanted.mode:
            first, last = min(first, old_first), max(last, old_last)
            continue
        if old_first < wanted.first:
            kept.append((old_first, min(old_last, wanted.first - 1), mode, pid))
        if old_last > wanted.last:
            kept.append((max(old_first, wanted.last + 1), old_last, mode, pid))
    if wanted.mode != LockMode.UNLOCKED:
        kept.append((first, last, int(wanted.mode), wanted.pid))
    if len(kept) > len(old) and not wanted.flock:
        others = locks.count(tx.db, owner)
        if others + len(kept) > _MAX_RANGES:
            raise Error(f"an owner can lock at most {_MAX_RANGES} ranges of a file", errno.ENOLCK)
    locks.insert(tx.db, owner, kept)
    if old and wanted.mode != LockMode.EXCLUSIVE:
        tx.announce(LocksReleased(tx.lease.volume, inode))


def release_all(tx: Transaction, lease: LeaseId, limit: int = 2048) -> bool:
    """Release up to so many of the lease's locks. Return whether that was all."""
    rows = locks.keys_of(tx.db, lease, limit)
    locks.delete(tx.db, rows)
    for volume, inode in {row[:2] for row in rows}:
        tx.announce(LocksReleased(volume, inode))
    return len(rows) < limit


def _owner(tx: Transaction, inode: int, lock: Lock) -> locks.Owner:
    # Readers of a snapshot lock apart from the live volume, whose inodes have the same numbers.
    namespace = 2 * tx.lease.snapshot + lock.flock
    return tx.lease.volume, inode, namespace, tx.lease.id, lock.owner
