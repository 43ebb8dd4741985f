"""What the handlers of one mount share."""

import contextlib
import itertools
import os
from dataclasses import dataclass, field

import trio

from nvstore.base.errors import Unsupported
from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem
from nvstore_client.fuse.channel import Channel
from nvstore_client.fuse.library import pyfuse3
from nvstore_client.fuse.nodes import Nodes


@dataclass(slots=True)
class Mount:
    filesystem: FileSystem
    channel: Channel
    nodes: Nodes
    handles: dict[int, Handle] = field(default_factory=dict)
    numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))

    def register(self, handle: Handle) -> int:
        number = next(self.numbers)
        self.handles[number] = handle
        return number

    def handle(self, number: int) -> Handle:
        if handle := self.handles.get(number):
            return handle
        raise Unsupported("a control file does not support this")

    async def drop_pages(self, inode: int) -> None:
        """Make the kernel write back and forget a file's pages, mapped ones too.

        That sends requests to this mount, so it is done from another thread.
        """
        with contextlib.suppress(FileNotFoundError):
            await trio.to_thread.run_sync(pyfuse3.invalidate_inode, self.nodes.node(inode))

    def bypasses_page_cache(self, open_flags: int) -> bool:
        """Direct I/O is several times faster, keeps a write in one piece, and is never stale.

        Before Linux 6.6 it rules out shared mappings, so only handles that cannot map use it.
        """
        if self.filesystem.frozen:
            return False
        return self.channel.maps_direct_files or open_flags & os.O_ACCMODE == os.O_WRONLY
