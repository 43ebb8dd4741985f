"""What the handlers of one mount share."""

import contextlib
import itertools
import os
import stat
from dataclasses import dataclass, field

from nvstore.base.errors import Unsupported
from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol.files import SetAttr
from nvstore_client.fuse.channel import KernelChannel
from nvstore_client.fuse.kept_pages import KeptPages
from nvstore_client.fuse.kernel_cache import KernelCache
from nvstore_client.fuse.mappings import Mappings
from nvstore_client.fuse.nodes import KernelNodes


@dataclass(slots=True)
class Mount:
    filesystem: FileSystem
    channel: KernelChannel
    nodes: KernelNodes
    handles: dict[int, Handle] = field(default_factory=dict)
    numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))
    mappings: Mappings = field(init=False)
    kept_pages: KeptPages = field(init=False)
    kernel_cache: KernelCache = field(init=False)

    def __post_init__(self) -> None:
        parts = (self.filesystem, self.channel, self.nodes)
        self.mappings = Mappings(*parts)
        self.kept_pages = KeptPages(*parts, self.mappings)
        self.kernel_cache = KernelCache(*parts, self.kept_pages)

    def register(self, handle: Handle, open_flags: int) -> int:
        self.mappings.note_open(handle, open_flags)
        number = next(self.numbers)
        self.handles[number] = handle
        return number

    def release(self, handle: Handle) -> None:
        """For one that has left `handles`, and has no locks."""
        handle.unfinished = False
        self.kept_pages.release(handle)
        self.mappings.note_release(handle)
        self.filesystem.release(handle)

    def handle(self, number: int) -> Handle:
        if handle := self.handles.get(number):
            return handle
        raise Unsupported("a control file does not support this")

    async def drop_pages(self, inode: int) -> None:
        """If a mapping may have changed a file, make the kernel write back and forget its pages."""
        if self.filesystem.lease.granted.block or self.mappings.may_be_dirty(inode):
            await self.channel.drop_pages(self.nodes.node(inode))

    async def write_back(self) -> None:
        """Commit all that programs have written, through mappings too."""
        for inode in {handle.file.inode for handle in self.handles.values() if handle.writable}:
            with contextlib.suppress(OSError):
                await self.drop_pages(inode)
        await self.filesystem.settle_all()

    async def drop_set_id_bits(self, inode: int) -> None:
        """The kernel does this too, but not for direct writes, and by the mode it last saw."""
        mode = (await self.filesystem.metadata.attr(inode)).mode
        dropped = mode & (stat.S_ISUID | (stat.S_ISGID if mode & stat.S_IXGRP else 0))
        if dropped:
            await self.filesystem.metadata.call(SetAttr(inode, mode=mode & ~dropped))
            self.kernel_cache.expire(inode)

    def bypasses_page_cache(self, open_flags: int) -> bool:
        """Direct I/O is several times faster, keeps a write in one piece, and is never stale.

        Before Linux 6.6 it rules out shared mappings, so only handles that cannot map use it,
        and those that append: the page cache would cut their writes at the edges of pages.
        """
        if self.filesystem.frozen and not self.filesystem.lease.granted.block:
            return False
        access = open_flags & os.O_ACCMODE
        appends = access == os.O_RDWR and bool(open_flags & os.O_APPEND)
        return self.channel.maps_direct_files or access == os.O_WRONLY or appends
