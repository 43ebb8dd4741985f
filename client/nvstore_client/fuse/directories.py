"""Open directories.

A listing gives the kernel the names and attributes too, and the kernel may keep the listing itself
of a directory that fits one page. It has one for all handles, so they must be of one version.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import trio

from nvstore.base.errors import Stale
from nvstore.fs.metadata import PAGE_ENTRIES
from nvstore.protocol.files import Attr, List
from nvstore_client.fuse import kernel
from nvstore_client.fuse.kernel import Opcode, RequestHeader
from nvstore_client.fuse.nodes import ROOT_NODE
from nvstore_client.fuse.offsets import DOTS, History, offset_of, ordinal_of
from nvstore_client.fuse.state import Mount


@dataclass(slots=True)
class _Kept:
    """The kernel's listing of a live directory."""

    opened: Attr
    handles: int = 0
    fresh_until: float = 0.0
    """Later, listing again renews the names in bulk, where the kernel would look up each."""


class Directories:
    def __init__(self, mount: Mount) -> None:
        self._mount = mount
        self._filesystem = mount.filesystem
        self._listings: dict[int, _Listing] = {}
        self._history = History()
        self._in_use: dict[int, _Kept] = {}
        self._idle: OrderedDict[int, _Kept] = OrderedDict()
        mount.channel.takers |= {
            Opcode.OPENDIR: self._open_at_once,
            Opcode.READDIRPLUS: self._read_at_once,
            Opcode.RELEASEDIR: self._release,
        }
        mount.channel.handlers |= {Opcode.OPENDIR: self._open, Opcode.READDIRPLUS: self._read}

    def _open_at_once(self, unique: int, body: memoryview) -> bool:
        node = self._mount.channel.caller().node
        if directory := self._filesystem.metadata.known_attr(self._mount.nodes.inode(node)):
            self._mount.channel.reply(unique, self._add(node, directory))
        return directory is not None

    async def _open(self, header: RequestHeader, body: bytes) -> bytes:
        inode = self._mount.nodes.inode(header.node)
        return self._add(header.node, await self._filesystem.metadata.attr(inode))

    def _add(self, node: int, directory: Attr) -> bytes:
        self._filesystem.lease.holds.add(directory)
        number, kept, flags = next(self._mount.numbers), None, kernel.OPEN_KEEP_CACHE
        if self._filesystem.frozen:
            flags |= kernel.OPEN_CACHE_DIR
        elif kept := self._share(node, directory):
            is_fresh = trio.current_time() < kept.fresh_until
            flags = kernel.OPEN_CACHE_DIR | (flags if is_fresh else 0)
        self._listings[number] = _Listing(self._mount, self._history, node, directory, kept)
        return kernel.OPEN_OUT.pack(number, flags)

    def _share(self, node: int, directory: Attr) -> _Kept | None:
        inode = directory.inode
        if (
            directory.size > PAGE_ENTRIES
            or directory.round
            or node != self._mount.nodes.node(inode)
        ):
            return None
        kept = self._in_use.get(inode) or self._idle.pop(inode, None)
        if kept is None or (kept.opened is not directory and kept.opened != directory):
            if kept and kept.handles:
                return None
            kept = _Kept(directory)
        kept.handles += 1
        self._in_use[inode] = kept
        if kept.handles == 1:
            self._mount.kept_pages.note_listing(inode, directory)
        return kept

    def _read_at_once(self, unique: int, body: memoryview) -> bool:
        number, offset, size_bytes = kernel.READ_IN.unpack_from(body)
        listing = self._listings[number]
        if (index := listing.seek_at_once(offset)) is not None:
            listing.reply(unique, offset, index, size_bytes)
        return index is not None

    async def _read(self, header: RequestHeader, body: bytes) -> None:
        number, offset, size_bytes = kernel.READ_IN.unpack_from(body)
        listing = self._listings[number]
        await listing.seek(offset)
        listing.reply(header.unique, offset, 0, size_bytes)

    def _release(self, unique: int, body: memoryview) -> bool:
        listing = self._listings.pop(kernel.READ_IN.unpack_from(body)[0])
        inode, now = listing.directory.inode, trio.current_time()
        self._filesystem.lease.holds.remove(inode)
        self._mount.channel.reply(unique, b"")
        if kept := listing.kept:
            kept.handles -= 1
            if not kept.handles:
                self._mount.kept_pages.note_listing(inode, None)
                self._idle[inode] = self._in_use.pop(inode)
        while self._idle and next(iter(self._idle.values())).fresh_until < now:
            self._idle.popitem(last=False)
        return True


class _Listing:
    """Holds the attributes of one page of names at a time."""

    def __init__(
        self, mount: Mount, history: History, node: int, directory: Attr, kept: _Kept | None
    ) -> None:
        self.directory = directory
        self.kept = kept
        self._node = node
        self._mount = mount
        self._history = history
        self._names: list[bytes] = []
        self._attrs: Sequence[Attr] = ()
        self._ordinals = range(0)
        self._more = False

    def seek_at_once(self, offset: int) -> int | None:
        """Return the index of the name after an offset, if that takes no request."""
        if not offset:
            return 0 if self._load_from_cache() else None
        if (index := self._index_after(offset)) is None:
            return None
        return None if index == len(self._names) and self._more else index

    async def seek(self, offset: int) -> None:
        """Fetch the names after an offset."""
        index, ordinal = self._index_after(offset), ordinal_of(offset)
        if offset <= DOTS:
            await self._fetch(b"", 0)
        elif not ordinal:
            self._names, self._ordinals, self._more = [], range(0), False
        elif index is not None:
            await self._fetch(self._names[index - 1], ordinal)
        else:
            name = self._history.find(self.directory.inode, offset)
            await self._fetch(name or await self._search(offset), ordinal)

    def reply(self, unique: int, offset: int, index: int, size_bytes: int) -> None:
        self._mount.kernel_cache.reply(unique, lambda: self._pack(offset, index, size_bytes))

    def _pack(self, offset: int, index: int, room_bytes: int) -> bytes:
        nodes, cache, here = self._mount.nodes, self._mount.kernel_cache, self.directory
        parts = [nodes.listed(b".", here, 1)] if offset < 1 else []
        if offset < DOTS:
            above = here if self._node == ROOT_NODE else replace(here, inode=here.parent)
            parts.append(nodes.listed(b"..", above, DOTS))
        room_bytes -= sum(map(len, parts))
        takes_names, known_attr = (
            cache.takes_names(self._node),
            self._mount.filesystem.metadata.cache.attr,
        )
        if self.kept and not offset:
            self._mount.kept_pages.note_listing(here.inode, here)
            unchanged = takes_names and self.kept.opened == here
            self.kept.fresh_until = cache.valid_until if unchanged else 0.0
        for at in range(index, len(self._names)):
            name, attr, name_ns, attr_ns = self._names[at], self._attrs[at], 0, 0
            room_bytes -= kernel.LISTED_BYTES + len(name) + -len(name) % 8
            if room_bytes < 0:
                break
            known = known_attr(attr.inode) if takes_names else None
            if known and (
                not known.is_directory or nodes.moves.is_in_place(known.inode, self._node, name)
            ):
                attr, attr_ns = known, cache.life_of_attr_ns(known)
                name_ns = attr_ns and cache.life_of_name_ns(here.inode, name, attr.inode)
            after = offset_of(self._ordinals[at], name)
            parts.append(nodes.listed(name, attr, after, name_ns, attr_ns))
        return b"".join(parts)

    def _load_from_cache(self) -> bool:
        metadata = self._mount.filesystem.metadata
        directory = metadata.known_attr(self.directory.inode)
        if (
            not directory
            or (found := metadata.cache.listing(directory.inode, PAGE_ENTRIES)) is None
        ):
            return False
        attrs = [attr for _, inode in found if (attr := metadata.cache.attr(inode))]
        if len(attrs) == len(found):
            self._load(0, directory, [name for name, _ in found], attrs, more=False)
        return len(attrs) == len(found)

    def _index_after(self, offset: int) -> int | None:
        if (
            self.kept
            and self._mount.filesystem.metadata.cache.attr(self.directory.inode) != self.directory
        ):
            return None  # The kernel could add these names to a newer listing.
        if offset <= DOTS:
            return 0 if offset and self._ordinals.start == 1 else None
        if (ordinal := ordinal_of(offset)) not in self._ordinals:
            return None
        index = ordinal - self._ordinals.start
        return index + 1 if offset_of(ordinal, self._names[index]) == offset else None

    async def _search(self, offset: int) -> bytes:
        """Return the nearest name that has an offset's checksum, or else that of its ordinal."""
        wanted, counted, nearest = ordinal_of(offset), b"", (math.inf, b"")
        await self._fetch(b"", 0)
        while self._names:
            for ordinal, name in zip(self._ordinals, self._names, strict=True):
                counted = name if ordinal <= wanted else counted
                if offset_of(wanted, name) == offset:
                    nearest = min(nearest, (abs(ordinal - wanted), name))
            if not self._more or self._ordinals[-1] >= wanted + nearest[0]:
                break
            await self._fetch(self._names[-1], self._ordinals[-1])
        return nearest[1] or counted

    async def _fetch(self, after: bytes, ordinal: int) -> None:
        request = List(self.directory.inode, after, PAGE_ENTRIES)
        try:
            page = await self._mount.filesystem.metadata.call(request)
        except Stale:
            self._load(ordinal, self.directory, [], (), more=False)
            return
        names = [entry.name for entry in page.entries]
        self._load(ordinal, page.attrs[0], names, page.attrs[1:], page.more)

    def _load(
        self, ordinal: int, directory: Attr, names: list[bytes], attrs: Sequence[Attr], more: bool
    ) -> None:
        """The names follow the one with that ordinal."""
        self.directory, self._names, self._attrs, self._more = directory, names, attrs, more
        self._ordinals = range(ordinal + 1, ordinal + 1 + len(names))
        self._history.add(directory.inode, self._ordinals, names)
