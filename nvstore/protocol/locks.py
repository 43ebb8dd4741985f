"""Advisory locks: `flock` and `fcntl` ranges, which do not see each other."""

import enum

from nvstore.protocol.codec import record
from nvstore.protocol.request import Access, Done, Effect, Request, request

END_OF_FILE = (1 << 63) - 1


class LockMode(enum.IntEnum):
    UNLOCKED = 0
    SHARED = 1
    EXCLUSIVE = 2


@record
class Lock:
    """Covers bytes `first` to `last`, both included."""

    owner: int
    flock: bool
    mode: int
    first: int = 0
    last: int = END_OF_FILE
    pid: int = 0


@record
class Conflict:
    lock: Lock | None
    """What stands in the way, if anything. The pid is 0 unless the same lease holds it."""


@request(70, Access.READ, Effect.ONCE)
class SetLock(Request[Conflict]):
    inode: int
    lock: Lock


@request(71, Access.READ)
class TestLock(Request[Conflict]):
    inode: int
    lock: Lock


@request(72, Access.READ)
class AwaitLock(Request[Done]):
    """Return when the lock is worth trying again. Fails with EDEADLK if it never will be."""

    inode: int
    lock: Lock
