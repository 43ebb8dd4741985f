"""Which opens of a live file use the kernel's pages, and may keep those that it has.

Only a direct read comes whole from one version, but the kernel drops a file's pages whenever a
direct handle maps it. So pages are for programs and libraries that have been mapped, when they are
opened again for reading and have not changed since. One that has been seen to change stays direct
from then on. Before Linux 6.6 all reads use pages, so any unchanged file may keep them.

Invariant: the kernel has no valid attributes of a file whose readers could find outdated pages. It
checks the attributes before each read, and the mount drops the pages before it answers.

A drop makes the kernel ignore the answer that follows it, so that read would end at the old size.
An answer with a new size therefore comes with no drop and no time. The kernel drops the pages
itself as it takes that size, and asks again before the next read.
"""

import os
import stat
from collections import OrderedDict
from dataclasses import dataclass, field

from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol.files import Attr
from nvstore_client.fuse.channel import KernelChannel
from nvstore_client.fuse.mappings import Mappings
from nvstore_client.fuse.nodes import KernelNodes

_REMEMBERED = 1 << 16
_CHANGES = 0


@dataclass(slots=True)
class _Readers:
    version: int
    """No page is older."""
    size: int
    """As the kernel was last told."""
    handles: set[Handle] = field(default_factory=set)


class KeptPages:
    def __init__(
        self, filesystem: FileSystem, channel: KernelChannel, nodes: KernelNodes, mappings: Mappings
    ) -> None:
        self._filesystem = filesystem
        self._channel = channel
        self._nodes = nodes
        self._mappings = mappings
        self._opened_at: dict[Handle, Attr] = {}
        self._versions: OrderedDict[int, int] = OrderedDict()
        """Of files worth keeping: a version that no page is older than. It is noted at a release,
        since the kernel drops the pages only some time after the reply to an open."""
        self._readers: dict[int, _Readers] = {}
        self._listed: dict[int, Attr] = {}

    def open(self, handle: Handle, attr: Attr, flags: int, direct: bool) -> tuple[bool, bool]:
        """Return whether the handle is direct after all, and whether the kernel keeps its pages."""
        filesystem, inode = self._filesystem, attr.inode
        if filesystem.frozen or filesystem.lease.granted.block or handle.writable:
            return direct, filesystem.frozen
        self._opened_at[handle] = attr
        unchanged = self._versions.get(inode) == attr.data_version > 0
        if not unchanged and inode in self._versions:
            self._versions[inode] = _CHANGES
        keeps = unchanged and not (filesystem.is_dirty(inode) or flags & os.O_DIRECT)
        if keeps:
            self._mappings.note_caching(inode)
        if keeps or not direct:
            readers = self._readers.setdefault(inode, _Readers(attr.data_version, attr.size))
            readers.handles.add(handle)
        return direct and not keeps, keeps

    def release(self, handle: Handle) -> None:
        if (attr := self._opened_at.pop(handle, None)) is None:
            return
        inode = attr.inode
        if readers := self._readers.get(inode):
            readers.handles.discard(handle)
            if not readers.handles:
                del self._readers[inode]
        has_pages = self._mappings.has_pages(inode)
        is_program = has_pages and (attr.mode & stat.S_IXUSR or not self._channel.maps_direct_files)
        if is_program and attr.data_version > 0:
            self._versions.setdefault(inode, attr.data_version)
            self._versions.move_to_end(inode)
            if len(self._versions) > _REMEMBERED:
                self._versions.popitem(last=False)

    def note_listing(self, directory: int, listed: Attr | None) -> None:
        """The kernel keeps a listing of the directory as it was then, for handles that are open."""
        if listed is None:
            self._listed.pop(directory, None)
        else:
            self._listed[directory] = listed

    def are_behind(self, attr: Attr) -> bool:
        if listed := self._listed.get(attr.inode):
            # The kernel drops a listing if the mtime differs, but programs can set that back.
            return listed.mtime_ns == attr.mtime_ns and listed.ctime_ns != attr.ctime_ns
        readers = self._readers.get(attr.inode)
        return readers is not None and readers.version != attr.data_version

    async def catch_up(self, attr: Attr) -> None:
        if self.are_behind(attr):
            readers, listed = self._readers.get(attr.inode), self._listed.get(attr.inode)
            if readers and readers.size != attr.size:
                readers.size = attr.size
                return
            await self._channel.drop_pages(self._nodes.node(attr.inode))
            if readers:
                readers.version = attr.data_version
            elif self._listed.get(attr.inode) is listed:
                self.note_listing(attr.inode, None)
