"""The pages that the kernel holds of live files: mappings and, before Linux 6.6, plain reads.

The kernel does not say when a file is mapped, nor when a page is changed. The mount sees only
that a page is read into the cache, and later that it is written back, whole. Were it committed
whole, it would undo what other nodes wrote to its other bytes in between.

Invariant: while a file is open for reading and writing, which a shared mapping needs in order to
change it, `Originals` has each of its cached pages as it was before the mapping's changes. Pages
from before that do not count, since the kernel drops a file's pages when it is opened so.
"""

import contextlib
import logging
import os
from dataclasses import dataclass, field

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.errors import AccessDenied, Error, Stale
from nvstore.base.tasks import for_each
from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem
from nvstore.fs.merging import Patch
from nvstore.fs.reader import Reader
from nvstore.protocol.files import Attr
from nvstore_client.fuse.channel import KernelChannel
from nvstore_client.fuse.nodes import KernelNodes
from nvstore_client.fuse.originals import CHUNK_BYTES, PAGE_BYTES, Originals

log = logging.getLogger(__name__)

_REFRESHED_AT_ONCE = 16
_ROOM_WAIT_S = 0.25
"""No longer, since making room may itself wait for the very page that is being read."""


@dataclass(slots=True)
class _Cached:
    reader: Reader
    version: int
    """The pages have all that other nodes wrote up to this version of the file."""
    refreshing: trio.Lock = field(default_factory=trio.Lock)

    def may_be_behind(self, attr: Attr) -> bool:
        return self.reader.others_may_have_written(self.version, attr)


class Mappings:
    def __init__(self, filesystem: FileSystem, channel: KernelChannel, nodes: KernelNodes) -> None:
        self._filesystem = filesystem
        self._channel = channel
        self._nodes = nodes
        self._originals = Originals()
        self._cached: dict[int, _Cached] = {}
        """The open files of which the kernel may have pages."""
        self._mappable: dict[int, set[Handle]] = {}
        self._room: trio.Event | None = None
        """While room is being made for more originals."""

    def note_open(self, handle: Handle, flags: int) -> None:
        shared = not self._filesystem.lease.granted.block  # A block volume has one writer.
        if shared and flags & os.O_ACCMODE == os.O_RDWR:
            self._mappable.setdefault(handle.file.inode, set()).add(handle)

    def note_release(self, handle: Handle) -> None:
        """The kernel releases a file only once it is unmapped and written back."""
        inode = handle.file.inode
        if handles := self._mappable.get(inode):
            handles.discard(handle)
            if not handles:
                del self._mappable[inode]
                self._originals.forget(inode)
        if handle.file.handles <= {handle}:
            self._cached.pop(inode, None)

    def note_caching(self, inode: int) -> bool:
        """The kernel is filling pages. Return whether their bytes have to be noted too."""
        if inode not in self._cached and not self._filesystem.frozen:
            attr = self._filesystem.metadata.cache.attr(inode)
            reader = self._filesystem.files[inode].reader
            self._cached[inode] = _Cached(reader, attr.data_version if attr else -1)
        return inode in self._mappable

    def has_pages(self, inode: int) -> bool:
        return inode in self._cached

    def note_read(self, inode: int, offset: int, size: int, data: Bytes) -> None:
        """The kernel fills up a short read with zeros."""
        if len(data) < size:
            data = bytes(data) + bytes(size - len(data))
        self._keep(inode, offset, data, served=True)

    def note_write(self, inode: int, offset: int, data: bytes) -> None:
        """Before Linux 6.6 a `write` changes the cached pages too, or makes them."""
        if self.note_caching(inode):
            self._keep(inode, offset, data, served=True)

    def note_hole(self, inode: int, start: int, end: int) -> None:
        """The kernel drops the pages within a hole, and zeroes its part of those at the edges."""
        if inode in self._originals:
            head_end = min(end, start + -start % PAGE_BYTES)
            tail = max(head_end, end - end % PAGE_BYTES)
            self._keep(inode, start, bytes(head_end - start), served=False)
            self._keep(inode, tail, bytes(end - tail), served=False)

    @property
    def has_room(self) -> bool:
        return self._room is None

    async def wait_for_room(self) -> None:
        with trio.move_on_after(_ROOM_WAIT_S):
            if self._room is not None:
                await self._room.wait()

    async def write_back(self, handle: Handle, offset: int, data: bytes) -> None:
        """Write what has changed in these pages."""
        handle.check()
        file, view = handle.file, memoryview(data)
        runs: list[tuple[int, list[bytes]]] = []
        unknown: list[int] = []
        for at in range(0, len(data), PAGE_BYTES):
            page = data[at : at + PAGE_BYTES]
            if (before := self._originals.get(file.inode, offset + at)) is None:
                unknown.append(at)  # Of a block volume, whose pages are not kept.
            elif not before.startswith(page):
                follows = runs and runs[-1][0] + len(runs[-1][1]) * PAGE_BYTES == at
                if not (follows and at % CHUNK_BYTES):
                    runs.append((at, []))
                runs[-1][1].append(before[: len(page)])
        self._keep(file.inode, offset, data, served=False)
        for at in unknown:
            await file.writer.write(offset + at, data[at : at + PAGE_BYTES])
        for at, pages in runs:
            before = b"".join(pages)
            after = bytes(view[at : at + len(before)]) if len(before) < len(data) else data
            await file.writer.patch(file.reader, Patch(offset + at, before, after))
        if handle.on_write is not None:
            handle.on_write(len(data))

    def may_be_dirty(self, inode: int) -> bool:
        return inode in self._originals

    async def refresh(self) -> None:
        """Have all mappings show what other nodes have written. A lock may guard any file."""
        metadata = self._filesystem.metadata
        doubtful = [
            (inode, cached)
            for inode, cached in self._cached.items()
            if not (attr := metadata.known_attr(inode)) or cached.may_be_behind(attr)
        ]
        await for_each(self._refresh, doubtful, min(len(doubtful), _REFRESHED_AT_ONCE))

    async def _refresh(self, which: tuple[int, _Cached]) -> None:
        inode, cached = which
        async with cached.refreshing:
            with contextlib.suppress(Stale, AccessDenied):  # It is gone, or out of reach.
                attr = await self._filesystem.metadata.attr(inode)
                if cached.may_be_behind(attr):
                    await self._channel.drop_pages(self._nodes.node(inode))
                    cached.version = attr.data_version

    def _keep(self, inode: int, offset: int, data: Bytes, served: bool) -> None:
        if inode in self._mappable:
            self._originals.put(inode, offset, data, served)
            if self._room is None and self._originals.is_full:
                self._room = trio.Event()
                self._filesystem.nursery.start_soon(self._make_room, self._room)

    async def _make_room(self, made: trio.Event) -> None:
        try:
            while self._originals.is_full:
                with self._originals.overflow() as chunks:
                    for chunk in chunks:
                        node = self._nodes.node(chunk.inode)
                        await self._channel.drop_pages(node, chunk.offset, CHUNK_BYTES)
                    # Older kernels drop a page without waiting for its write-back to arrive.
                    await self._channel.catch_up()
        except Error as error:
            log.warning("mappings take more memory than they should: %s", error)
        finally:
            self._room = None
            made.set()
