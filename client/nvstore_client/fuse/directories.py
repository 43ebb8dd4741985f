"""Open directories. A listing holds one page of names at a time."""

from collections import deque

from nvstore.base.errors import Stale
from nvstore.fs.metadata import PAGE_ENTRIES
from nvstore.protocol.files import Attr, List
from nvstore_client.fuse.library import pyfuse3
from nvstore_client.fuse.state import Mount

_DOTS = 2


class Listing:
    """Offsets count the names returned. The server is asked by name, so none is skipped or
    repeated when others change."""

    def __init__(self, mount: Mount, directory: Attr) -> None:
        self.directory = directory
        self._mount = mount
        self._rewind()

    async def fill(self, offset: int, token: pyfuse3.ReaddirToken) -> None:
        mount = self._mount
        if offset < max(self._offset, 1):
            self._rewind()
        for position in range(offset, _DOTS):
            dot = mount.nodes.entry(self.directory)
            if position and dot.st_ino != 1:
                dot.st_ino = mount.nodes.node(self.directory.parent)
            if not pyfuse3.readdir_reply(token, b".."[: position + 1], dot, position + 1):
                return
        offset = max(offset, _DOTS)
        # The kernel may have used only a part of the last answer: it says how much by `offset`.
        while self._offset < offset and (self._page or await self._fetch()):
            self._page.popleft()
            self._offset += 1
        if not self._page:
            await self._fetch()
        for index in range(len(self._page)):
            name, attr = self._page[index]
            if attr.inode in mount.filesystem.files:  # An old size would cut the kernel's pages.
                attr = await mount.filesystem.stat(attr.inode)
            if not pyfuse3.readdir_reply(token, name, mount.nodes.entry(attr), offset + index + 1):
                return

    def _rewind(self) -> None:
        self._page: deque[tuple[bytes, Attr]] = deque()
        self._offset, self._after, self._more = _DOTS, b"", True

    async def _fetch(self) -> bool:
        if self._more:
            request = List(self.directory.inode, self._after, PAGE_ENTRIES)
            try:
                page = await self._mount.filesystem.metadata.call(request)
            except Stale:
                return False
            names = [entry.name for entry in page.entries]
            self._page.extend(zip(names, page.attrs[1:], strict=True))
            self._after, self._more = names[-1] if names else self._after, page.more
        return bool(self._page)
