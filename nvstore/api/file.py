"""A file of a volume, as a binary file object."""

import contextlib
import errno
import io
import operator
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar

import trio

from nvstore.api import paths, portal, ranges
from nvstore.api.finalizers import finalizer
from nvstore.api.link import ClusterLink
from nvstore.api.memory import source_bytes, target_bytes
from nvstore.base.buffers import Bytes
from nvstore.base.errors import Error, InvalidArgument
from nvstore.base.units import KIB, MIB
from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol.files import Seek, SetAttr
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.slices import APPEND

T = TypeVar("T")

_DIRECT_READ_BYTES = 4 * MIB
_LINE_BYTES = 64 * KIB


async def write_borrowed(handle: Handle, offset: int, data: Bytes) -> None:
    """Write straight from memory that the caller may change as soon as this returns."""
    try:
        await handle.write(offset, data, lent=True)
        await handle.sync()
    except trio.Cancelled:
        await ranges.discard(handle)
        raise


class File(io.RawIOBase):
    """Reads and writes are never short, except at the end. `flush` and `close` make data durable.

    A large buffer is read into, or written from, directly. A write of under 4 MiB from anything
    but `bytes` is copied, so that the call can return before it is stored.
    """

    def __init__(
        self, link: ClusterLink, volume: str, handle: Handle, name: str, mode: str
    ) -> None:
        self._handle = handle
        self._begin(link, volume, name, mode)

    def _begin(self, link: ClusterLink, volume: str, name: str, mode: str) -> None:
        self.name = name
        self.mode = mode
        self._link = link
        self._volume = volume
        self._portal = portal.current()
        self._position = 0
        self._lock = threading.RLock()

    def readable(self) -> bool:
        return "r" in self.mode or "+" in self.mode

    def writable(self) -> bool:
        return self._handle.writable

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.seek(0, os.SEEK_CUR)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._locked():
            if whence in (os.SEEK_DATA, os.SEEK_HOLE):
                request = Seek(self._handle.file.inode, offset, whence == os.SEEK_HOLE)
                offset = self._run(lambda fs, _: fs.after_writes(request, request.inode)).offset
            elif whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
                raise InvalidArgument(f"{whence} is not a supported way to seek")
            if whence == os.SEEK_END or (whence == os.SEEK_CUR and self._position == APPEND):
                offset += self._size()
            elif whence == os.SEEK_CUR:
                offset += self._position
            if offset < 0:
                raise InvalidArgument("cannot seek to before the start of a file")
            self._position = offset
            return offset

    def read(self, size: int | None = -1) -> bytes:
        with self._locked():
            offset = self._start_reading()
            if size is None or not 0 <= size < _DIRECT_READ_BYTES:
                left = max(0, self._size() - offset)
                return _read_bytes(
                    self.readinto, left if size is None or size < 0 else min(size, left)
                )
            data = self._run(lambda _, handle: _read_copy(handle, offset, size))
            self._position += len(data)
            return data

    def readall(self) -> bytes:
        return self.read()

    def readline(self, size: int | None = -1) -> bytes:
        with self._locked():
            line, limit = bytearray(), size if size is not None and size >= 0 else 1 << 62
            while len(line) < limit and not line.endswith(b"\n"):
                chunk = self.read(min(limit - len(line), _LINE_BYTES if line else 512))
                if not chunk:
                    break
                kept = chunk[: chunk.find(b"\n") + 1 or None]
                self._position -= len(chunk) - len(kept)
                line += kept
            return bytes(line)

    def readinto(self, buffer: Any) -> int:
        with target_bytes(buffer) as into, self._locked():
            offset = self._start_reading()
            count = self._run(lambda _, handle: _read_into(handle, offset, into))
            self._position += count
            return count

    def write(self, buffer: Any) -> int:
        if type(buffer) is bytes:
            return self._write(buffer)
        with source_bytes(buffer) as data:
            return self._write(data.tobytes() if len(data) < EXTENT_BYTES else data)

    def write_unchanging(self, data: Bytes) -> int:
        """Write bytes that will never change again, with no copy and no wait, as `bytes` are."""
        return self._write(data, unchanging=True)

    def read_ranges(self, wanted: Iterable[tuple[int, Any]]) -> int:
        """Fill each (offset, buffer), several at once. Return the count, short at the end."""
        checked = [(_offset(offset), target_bytes(buffer)) for offset, buffer in wanted]
        with self._locked():
            self._require(self.readable(), "reading")
            return self._run(lambda _, handle: ranges.read(handle, checked))

    def lend_ranges(self, lent: Iterable[tuple[int, Any]]) -> None:
        """Begin to write each (offset, buffer). None may change until `flush` or `discard`."""
        checked = [(_offset(offset), source_bytes(buffer)) for offset, buffer in lent]
        with self._locked():
            self._require(self.writable(), "writing")
            self._handle.unfinished = True
            self._run(lambda _, handle: ranges.lend(handle, checked))

    def copy_ranges(self, source: Self, copies: Iterable[ranges.Copy]) -> None:
        """Share each (source offset, offset, length) of a file of this volume. No data moves."""
        if (source._link, source._volume) != (self._link, self._volume):
            raise Error("ranges can be copied only within one open volume", errno.EXDEV)
        listed = list(copies)
        with source._locked():
            origin = source._handle
        with self._locked():
            self._require(self.writable(), "writing")
            self._run(lambda filesystem, handle: ranges.share(filesystem, origin, handle, listed))

    def discard(self) -> None:
        """Close the file, and drop what is not yet stored."""
        with contextlib.suppress(Error):
            with self._locked():
                self._run(lambda _, handle: ranges.discard(handle))
            self.close()

    def stat(self) -> os.stat_result:
        with self._locked():
            return paths.stat_result(self._run(lambda fs, handle: fs.stat(handle.file.inode)))

    def truncate(self, size: int | None = None) -> int:
        with self._locked():
            self._require(self.writable(), "writing")
            request = SetAttr(self._handle.file.inode, size=self.tell() if size is None else size)
            self._run(lambda filesystem, _: filesystem.after_writes(request, request.inode))
            return request.size or 0

    def flush(self) -> None:
        if not self.writable() or not portal.is_current(self._portal):
            return
        if self._link.closed and not self._handle.file.writer.dirty:
            self._handle.check()  # Closing the cluster committed what was pending, or lost it.
        else:
            self._run(lambda _, handle: handle.sync())
        self._handle.unfinished = False

    def close(self) -> None:
        if self.closed:
            return
        try:
            super().close()
        finally:
            # As the process ends, its leases have been closed already, and all that they held.
            if portal.is_current(self._portal) and not (self._link.closed or sys.is_finalizing()):
                self._link.run(self._volume, paths.release, self._handle)

    @finalizer
    def __del__(self) -> None:
        # A finalizer can run on any thread, the trio thread too, so it must not wait.
        if not self.closed and portal.is_current(self._portal):
            self._link.start(self._volume, paths.release, self._handle)

    def _write(self, data: Bytes, unchanging: bool = False) -> int:
        write = Handle.write if unchanging or isinstance(data, bytes) else write_borrowed
        with self._locked():
            self._require(self.writable(), "writing")
            offset = APPEND if "a" in self.mode else self._position
            self._handle.unfinished = True
            self._run(lambda _, handle: write(handle, offset, data))
            self._position = APPEND if offset == APPEND else offset + len(data)
        return len(data)

    def _size(self) -> int:
        return self._run(lambda filesystem, handle: filesystem.stat(handle.file.inode)).size

    def _start_reading(self) -> int:
        self._require(self.readable(), "reading")
        return self.tell()

    def _require(self, allowed: bool, what: str) -> None:
        if not allowed:
            raise io.UnsupportedOperation(f"the file is not open for {what}")

    def _locked(self) -> threading.RLock:
        if self.closed:
            raise InvalidArgument("the file is closed")
        if not portal.is_current(self._portal):  # A forked child opens the file for itself.
            self._lock = threading.RLock()
            self._handle = self._link.run(self._volume, _reopen, self._handle)
            self._portal = portal.current()
        return self._lock

    def _run(self, function: Callable[[FileSystem, Handle], Awaitable[T]]) -> T:
        async def on_own_filesystem(filesystem: FileSystem) -> T:
            if filesystem.files.get(self._handle.file.inode) is not self._handle.file:
                raise Error("the file's volume was closed")
            return await function(filesystem, self._handle)

        return self._link.run(self._volume, on_own_filesystem)


def _offset(offset: int) -> int:
    if operator.index(offset) < 0:
        raise InvalidArgument("the offset cannot be negative")
    return operator.index(offset)


def _read_bytes(read_into: Callable[[memoryview], int], size: int) -> bytes:
    """Build `bytes` in place: BytesIO hands over its buffer without a copy."""
    stream = io.BytesIO(bytes(size))
    with stream.getbuffer() as view:
        count = read_into(view)
    return stream.getvalue()[:count]


async def _read_copy(handle: Handle, offset: int, size: int) -> bytes:
    return bytes(await handle.read(offset, size))


async def _read_into(handle: Handle, offset: int, into: memoryview) -> int:
    if len(into) >= _DIRECT_READ_BYTES:
        return await handle.read_into(offset, into)
    data = await handle.read(offset, len(into))
    into[: len(data)] = data
    return len(data)


async def _reopen(filesystem: FileSystem, inherited: Handle) -> Handle:
    return await filesystem.open(await filesystem.stat(inherited.file.inode), inherited.writable)
