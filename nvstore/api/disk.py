"""A block volume, attached to this process."""

import contextlib
import operator
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self, TypeVar

from nvstore.api import portal
from nvstore.api.file import File
from nvstore.api.link import ClusterLink
from nvstore.api.memory import source_bytes, target_bytes
from nvstore.base.errors import Error, InvalidArgument
from nvstore.fs import disk
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol.limits import EXTENT_BYTES

T = TypeVar("T")


class Disk:
    """Thread-safe. `flush` and `close` make writes durable. A forked child cannot use it."""

    def __init__(self, link: ClusterLink, volume: str, writable: bool, force: bool) -> None:
        async def attach(filesystem: FileSystem) -> tuple[FileSystem, disk.AttachedDisk]:
            return filesystem, await disk.attach(filesystem, writable, force, "the library")

        self.closed = False
        self._link = link
        self._volume = volume
        self._portal = portal.current()
        self._filesystem, self._disk = link.run(volume, attach)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def size_bytes(self) -> int:
        self._run(self._disk.refresh)
        return self._disk.size_bytes

    def read(self, offset: int, length: int) -> bytes:
        self._check_range(offset, length)
        data = bytearray(length)
        self.read_into(offset, data)
        return bytes(data)

    def read_into(self, offset: int, buffer: Any) -> None:
        with target_bytes(buffer) as into:
            self._check_range(offset, len(into))
            self._run(lambda: self._disk.read_into(offset, into))

    def write(self, offset: int, buffer: Any) -> None:
        """The buffer is copied, so the call can return before it is stored."""
        with source_bytes(buffer) as data:
            self._check_range(offset, len(data))
            self._run(lambda: self._write(offset, data))

    def discard(self, offset: int, length: int) -> None:
        """Free a range, which then reads as zeros."""
        self._check_range(offset, length)
        self._run(lambda: self._disk.discard(offset, length))

    @contextlib.contextmanager
    def replacing(self) -> Iterator[File]:
        """Write an image, which replaces all that the disk holds if the block ends without error.

        The disk then has zeros wherever the image was not written. Until then both take space.
        """
        handle = self._run(self._disk.begin_image)
        image = File(self._link, self._volume, handle, "image", "w+b")
        try:
            yield image
            if image.closed:
                raise InvalidArgument("the image was closed before the end of its block")
            self._run(lambda: self._disk.replace_with(handle))
        finally:
            image.discard()

    def flush(self) -> None:
        self._run(self._disk.flush)

    def close(self) -> None:
        if self.closed or not portal.is_current(self._portal):
            return
        try:
            if not self._link.closed:
                self._run(self._disk.detach)
            elif self._disk.loss:  # Closing the cluster committed what was pending, or lost it.
                raise self._disk.loss.again()
        finally:
            self.closed = True

    async def _write(self, offset: int, data: memoryview) -> None:
        for start in range(0, len(data), EXTENT_BYTES):
            await self._disk.write(offset + start, data[start : start + EXTENT_BYTES].tobytes())

    def _check_range(self, offset: int, length: int) -> None:
        end = operator.index(offset) + operator.index(length)
        if not 0 <= offset <= end or (end > self._disk.size_bytes and end > self.size_bytes):
            raise InvalidArgument("the range is outside the block volume")

    def _run(self, function: Callable[[], Awaitable[T]]) -> T:
        async def on_own_filesystem(filesystem: FileSystem) -> T:
            if filesystem is not self._filesystem:
                raise Error("the disk's volume was closed")
            return await function()

        if self.closed or not portal.is_current(self._portal):
            raise InvalidArgument("the disk is closed, or was attached by the parent process")
        return self._link.run(self._volume, on_own_filesystem)
