"""A checkpoint's new file that is written from start to end, and may yet prove small.

It is held in memory until it grows, is used in any other way, or is wanted by another rank. It then
becomes an ordinary open file, and its program sees no difference.
"""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Awaitable, Callable

from nvstore.api import paths, portal
from nvstore.api.file import File
from nvstore.api.finalizers import finalizer
from nvstore.api.held import HeldFile, HeldFiles
from nvstore.api.link import ClusterLink
from nvstore.base.buffers import Bytes
from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem


class FileInMemory(File):
    def __init__(
        self, link: ClusterLink, volume: str, held: HeldFiles, file: HeldFile, mode: str
    ) -> None:
        self._begin(link, volume, os.fsdecode(file.where.path), mode)
        self._held = held
        self._file = file
        self._in_memory = True
        self._closing = False

    def writable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self._in_memory and not self.closed and (offset, whence) == (0, os.SEEK_CUR):
            return self._position
        return super().seek(offset, whence)

    def flush(self) -> None:
        if self._closing or self._is_orphaned():
            return
        with self._lock if self._in_memory else contextlib.nullcontext():
            if not self._stays_held(self._held.flush):
                super().flush()

    def close(self) -> None:
        with self._lock if portal.is_current(self._portal) else contextlib.nullcontext():
            try:
                if not self._is_orphaned():
                    self._stays_held(self._held.close)
            finally:
                if self._in_memory:
                    self._closing = True
                    io.RawIOBase.close(self)
                else:
                    super().close()

    @finalizer
    def __del__(self) -> None:
        if not self._in_memory:
            super().__del__()
        elif not self.closed and portal.is_current(self._portal):
            self._link.start(self._volume, _close, self._held, self._file)

    def _write(self, data: Bytes, unchanging: bool = False) -> int:
        with self._own_lock():
            if not self._stays_held(lambda file: self._held.append(file, data)):
                return super()._write(data, unchanging)
            self._position += len(data)
            return len(data)

    def _stays_held(self, act: Callable[[HeldFile], Awaitable[bool]]) -> bool:
        """Do it in memory, or else make this an ordinary file."""
        if self._in_memory and not self.closed:
            if self._link.run(self._volume, lambda _: act(self._file)):
                return True
            self._locked()
        return False

    def _is_orphaned(self) -> bool:
        """Its rank cannot vote from here: the client has been closed, or this is a forked child."""
        ended = self._link.closed or sys.is_finalizing()
        return self._in_memory and (ended or not portal.is_current(self._portal))

    def _own_lock(self) -> threading.RLock:
        return self._lock if portal.is_current(self._portal) else self._locked()

    def _locked(self) -> threading.RLock:
        if self._in_memory and not self.closed:
            if portal.is_current(self._portal):
                with self._lock:
                    handle_for = self._held.handle_for
                    self._handle = self._link.run(self._volume, lambda _: handle_for(self._file))
            else:
                self._handle = self._link.run(self._volume, _open_in_child, self._file)
                self._lock, self._portal = threading.RLock(), portal.current()
            self._in_memory = False
        return super()._locked()


async def _close(filesystem: FileSystem, held: HeldFiles, file: HeldFile) -> None:
    if not await held.close(file):
        await paths.release(filesystem, await held.handle_for(file))


async def _open_in_child(filesystem: FileSystem, file: HeldFile) -> Handle:
    await filesystem.rounds.gather(file.rank.round.id)
    return await paths.open_existing(filesystem, file.where, writable=True)
