"""Inodes and names as this mount's unsent changes have left them.

They lie over the cache, where nothing evicts them. Each counts the drafts and batches that have
touched it. Once the last of those is committed, it is what the server has, and joins the cache.
"""

from collections.abc import Iterable
from dataclasses import replace

import trio

from nvstore.fs.cache import Cache
from nvstore.protocol.changes import DelegatedTree
from nvstore.protocol.delegation import BLOCK_BITS
from nvstore.protocol.files import Attr, Entry, Facts

Key = int | tuple[int, bytes]
"""An inode, or a name in a directory."""


class NotHeld(Exception):
    def __init__(self, inode: int) -> None:
        self.inode = inode


class NotKnown(Exception):
    def __init__(self, key: Key) -> None:
        self.key = key


class Pending(DelegatedTree):
    def __init__(self, cache: Cache) -> None:
        self.granted: set[int] = set()
        self.blocks: set[int] = set()
        self.attrs, self.names = cache.pending_attrs, cache.pending_names
        self.unborn = cache.unborn
        self._cache = cache
        self._uses: dict[Key, int] = {}
        self._touched: list[Key] = []

    def holds(self, inode: int) -> bool:
        return inode >> BLOCK_BITS in self.blocks or inode in self.granted

    def held(self, inode: int) -> Attr:
        if not self.holds(inode):
            raise NotHeld(inode)
        return self.attr(inode)

    def attr(self, inode: int) -> Attr:
        if (attr := self._cache.attr(inode)) is None:
            raise NotKnown(inode)
        return attr

    def child(self, parent: int, name: bytes) -> int:
        if (inode := self._cache.child(parent, name)) is None:
            raise NotKnown((parent, name))
        return inode

    def put(self, attr: Attr) -> None:
        self._touch(attr.inode)
        self.revise(attr)

    def revise(self, attr: Attr) -> None:
        """Change one that is pending already."""
        self.attrs[attr.inode] = attr

    def put_name(self, parent: int, name: bytes, inode: int) -> None:
        self._touch((parent, name))
        self.names[parent, name] = inode

    def take_touched(self) -> list[Key]:
        """The caller passes these to `settle` or `drop` in the end."""
        touched, self._touched = self._touched, []
        return touched

    def settle(
        self, touched: list[Key], made: list[int], versions: dict[int, int], stamp: int
    ) -> None:
        """`versions` are those that the files had here, after the batch's changes to them."""
        cache, attrs, entries = self._cache, [], []
        for inode, version in versions.items():
            if (attr := self.attrs[inode]).data_version == version:
                self.attrs[inode] = replace(attr, data_version=stamp)
        for inode in made:
            self.unborn.remove(inode)
            if (attr := self.attrs[inode]).is_directory:
                cache.note_empty(attr, stamp)
        for key in self._let_go(touched):
            if isinstance(key, tuple):
                entries.append(Entry(*key, self.names.pop(key)))
            elif key not in cache.recalled_while_pending:
                attrs.append(self.attrs.pop(key))
            else:  # Another holder has unlinked it, or it was not held.
                del self.attrs[key]
                cache.recalled_while_pending.discard(key)
                cache.forget(key, stamp)
        staging = tuple(attr.inode for attr in attrs if attr.round and attr.is_directory)
        facts = Facts(stamp, tuple(attrs), tuple(entries), staging=staging)
        cache.learn(facts, trio.current_time())

    def drop(self, touched: list[Key], made: Iterable[int]) -> None:
        """The caller clears the cache, which lacks what earlier batches did to these."""
        self.unborn.difference_update(made)
        for key in self._let_go(touched):
            if isinstance(key, tuple):
                del self.names[key]
            else:
                del self.attrs[key]
                self._cache.recalled_while_pending.discard(key)

    def _touch(self, key: Key) -> None:
        self._uses[key] = self._uses.get(key, 0) + 1
        self._touched.append(key)

    def _let_go(self, touched: list[Key]) -> list[Key]:
        uses, unused = self._uses, []
        for key in touched:
            if left := uses.pop(key) - 1:
                uses[key] = left
            else:
                unused.append(key)
        return unused
