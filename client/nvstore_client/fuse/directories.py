"""Open directories.

The server is asked by name, so no name is skipped or repeated when others change. An offset
stands for the name that it follows. Offsets are kept for the latest names only: an older one is
found by counting from the start, which is exact unless the directory has changed.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nvstore.base.errors import Stale
from nvstore.base.units import MIB
from nvstore.fs.metadata import PAGE_ENTRIES
from nvstore.protocol.files import Attr, List
from nvstore_client.fuse.nodes import ROOT_NODE
from nvstore_client.fuse.state import Mount

_DOTS = 2
_HISTORY_BYTES = 2 * MIB
_PAGE_OVERHEAD_BYTES = 512


@dataclass(frozen=True, slots=True)
class _Page:
    after: bytes
    joined_names: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.joined_names) + _PAGE_OVERHEAD_BYTES


class _Offsets:
    """Numbers the names of each page. A page that is fetched again unchanged keeps its numbers."""

    def __init__(self) -> None:
        self._ranges: dict[_Page, range] = {}
        self._next = _DOTS + 1
        self._size_bytes = 0

    def number(self, after: bytes, names: list[bytes]) -> range:
        page = _Page(after, b"/".join(names))
        if page not in self._ranges:
            while self._size_bytes > _HISTORY_BYTES:
                oldest = next(iter(self._ranges))
                del self._ranges[oldest]
                self._size_bytes -= oldest.size_bytes
            self._ranges[page] = range(self._next, self._next + len(names))
            self._next += len(names)
            self._size_bytes += page.size_bytes
        return self._ranges[page]

    def find(self, offset: int) -> tuple[bytes, bytes] | None:
        """Return the name that an offset's page comes after, and the offset's own name."""
        for page, offsets in self._ranges.items():
            if offset in offsets:
                return page.after, page.joined_names.split(b"/")[offset - offsets.start]
        return None


class Listing:
    """Holds the attributes of one page of names at a time."""

    def __init__(self, mount: Mount, directory: Attr) -> None:
        self.directory = directory
        self._mount = mount
        self._history = _Offsets()
        self._names: list[bytes] = []
        self._attrs: tuple[Attr, ...] = ()
        self._offsets = range(0)
        self._after: bytes | None = None
        self._more = False

    async def read(self, offset: int, size_bytes: int) -> bytes:
        index = await self._seek(offset)
        if index == len(self._names) and self._more:
            await self._fetch(self._names[-1])
            index = 0
        answer = bytearray()
        for entry in self._entries(offset, index):
            if len(answer) + len(entry) > size_bytes:
                break
            answer += entry
        return bytes(answer)

    def _entries(self, offset: int, index: int) -> Iterator[bytes]:
        nodes, here = self._mount.nodes, self.directory
        if offset < 1:
            yield nodes.listed(b".", here, 1)
        if offset < _DOTS:
            above = (
                here if nodes.node(here.inode) == ROOT_NODE else replace(here, inode=here.parent)
            )
            yield nodes.listed(b"..", above, _DOTS)
        for at in range(index, len(self._names)):
            yield nodes.listed(self._names[at], self._attrs[at], self._offsets[at])

    async def _seek(self, offset: int) -> int:
        """Make current the page that an offset is in, and return the index of the next name."""
        if offset <= _DOTS:
            if not offset or self._after != b"":
                await self._fetch(b"")
            return 0
        if offset not in self._offsets:
            if known := self._history.find(offset):
                return await self._seek_past(*known)
            self._history = _Offsets()
            await self._fetch(b"")
            while offset not in self._offsets and self._more:
                await self._fetch(self._names[-1])
        return self._offsets.index(offset) + 1 if offset in self._offsets else len(self._names)

    async def _seek_past(self, page_after: bytes, name: bytes) -> int:
        await self._fetch(page_after)
        if self._more and self._names[-1] < name:
            await self._fetch(name)
        return bisect.bisect_right(self._names, name)

    async def _fetch(self, after: bytes) -> None:
        if not after and self._mount.filesystem.frozen:
            self._history = _Offsets()  # The kernel keeps one listing, so all handles count alike.
        request = List(self.directory.inode, after, PAGE_ENTRIES)
        try:
            page = await self._mount.filesystem.metadata.call(request)
        except Stale:
            self._names, self._offsets, self._more = [], range(0), False
            return
        self.directory, self._attrs = page.attrs[0], page.attrs[1:]
        self._names, self._more = [entry.name for entry in page.entries], page.more
        self._after, self._offsets = after, self._history.number(after, self._names)
