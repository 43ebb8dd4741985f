"""flock and fcntl locks, which pyfuse3 does not forward."""

import contextlib
import fcntl
import functools

import trio

from nvstore.base.errors import Error
from nvstore.fs.file import Handle
from nvstore.protocol.locks import END_OF_FILE, Lock, LockMode
from nvstore_client.fuse import kernel
from nvstore_client.fuse.kernel import Opcode, RequestHeader
from nvstore_client.fuse.state import Mount

_MODES = {
    fcntl.F_RDLCK: LockMode.SHARED,
    fcntl.F_WRLCK: LockMode.EXCLUSIVE,
    fcntl.F_UNLCK: LockMode.UNLOCKED,
}
_TYPES = {int(mode): lock_type for lock_type, mode in _MODES.items()}
_OWNER_MASK = (1 << 63) - 1


class LockRequests:
    def __init__(self, mount: Mount, for_nfs: bool) -> None:
        self._lock = functools.partial(Lock, maybe_flock=for_nfs)
        self._mount = mount
        self._locks = mount.filesystem.locks
        self._taken_through: dict[Handle, set[tuple[int, bool]]] = {}
        self._releases: set[trio.Event] = set()
        self._locks.catch_up = self._catch_up
        mount.channel.handlers |= {
            Opcode.GETLK: self._test,
            Opcode.SETLK: self._set,
            Opcode.SETLKW: self._set,
        }

    async def on_close(self, handle: Handle, owner: int) -> None:
        """Closing any descriptor of a file drops the process's fcntl locks on it."""
        owner &= _OWNER_MASK
        # Else a late release of this handle would drop what the process has locked since.
        self._taken_through.get(handle, set()).discard((owner, False))
        unlock = self._lock(owner, False, LockMode.UNLOCKED)
        try:
            await self._locks.set(handle.file, unlock)
        except trio.Cancelled:  # The process was killed in an outage.
            self._mount.filesystem.nursery.start_soon(self._unlock_later, handle, unlock)
            raise

    async def on_release(self, handle: Handle) -> None:
        """What is left belongs to the open file itself: flock and F_OFD_SETLK locks."""
        if not (owners := self._taken_through.pop(handle, None)):
            return
        self._releases.add(done := trio.Event())
        try:
            # fcntl locks go first, ahead of any request from the next file that gets their owner.
            for owner, flock in sorted(owners, key=lambda one: one[1]):
                await self._locks.set(handle.file, self._lock(owner, flock, LockMode.UNLOCKED))
        finally:
            self._releases.remove(done)
            done.set()

    async def _unlock_later(self, handle: Handle, unlock: Lock) -> None:
        with contextlib.suppress(Error):
            await self._locks.set(handle.file, unlock)

    async def _catch_up(self) -> None:
        """The kernel queues a file's release before `close` returns, but does not wait for it."""
        await self._mount.channel.catch_up()
        for done in list(self._releases):
            await done.wait()

    async def _test(self, header: RequestHeader, body: bytes) -> bytes:
        handle, lock = self._parse(body)
        found = await self._locks.test(handle.file.inode, lock)
        if found is None:
            return kernel.LOCK_OUT.pack(0, 0, fcntl.F_UNLCK, 0)
        return kernel.LOCK_OUT.pack(found.first, found.last, _TYPES[found.mode], found.pid)

    async def _set(self, header: RequestHeader, body: bytes) -> bytes:
        handle, lock = self._parse(body)
        waits = header.opcode == Opcode.SETLKW
        interrupted = self._mount.channel.interrupts.on_signal(header.unique) if waits else None
        if self._locks.may_hold(handle.file, lock):  # Any change may let the next holder in.
            await self._mount.drop_pages(handle.file.inode)
        if lock.mode == LockMode.UNLOCKED:
            await self._locks.set(handle.file, lock)
            return b""
        self._taken_through.setdefault(handle, set()).add((lock.owner, lock.flock))
        await self._locks.set(handle.file, lock, interrupted)
        await self._mount.mappings.refresh()
        return b""

    def _parse(self, body: bytes) -> tuple[Handle, Lock]:
        number, owner, first, last, lock_type, pid, flags = kernel.LOCK_IN.unpack_from(body)
        flock, mode = bool(flags & kernel.LOCK_IS_FLOCK), _MODES[lock_type]
        # The kernel's name for an open file is given to another before its release arrives.
        owner = number if flock else owner & _OWNER_MASK
        lock = self._lock(owner, flock, mode, first, min(last, END_OF_FILE), pid)
        return self._mount.handle(number), lock
