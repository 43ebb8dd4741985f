"""Cached names, attributes and small files' maps, ordered by the server's stamps.

Replies and recalls can be acted on in any order. A fact is kept only if it is newer than all
that is known of its inode, recalls included. The caller checks its right to cache.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from nvstore.protocol.files import Attr, Entry, Facts, FileMap
from nvstore.protocol.leases import Renewed
from nvstore.protocol.limits import STAGING_PREFIX, WINDOW_BYTES

DEFAULT_CAPACITY = 1 << 17
"""Inodes and names together."""


@dataclass(slots=True)
class _Names:
    inodes: dict[bytes, int] = field(default_factory=dict)
    present: int = 0
    stamp: int = 0


@dataclass(slots=True)
class _Node:
    recalled: int
    stamp: int = 0
    asked_at: float = 0.0
    attr: Attr | None = None
    map: FileMap | None = None
    names: _Names | None = None


class Cache:
    def __init__(self, capacity: int = DEFAULT_CAPACITY) -> None:
        self.capacity = capacity
        self._nodes: OrderedDict[int, _Node] = OrderedDict()
        self._name_count = 0
        self._floor = 0
        """Of an inode that has no node, anything up to this stamp may have been recalled."""
        self._newest = 0

    def attr(self, inode: int, asked_since: float = float("-inf")) -> Attr | None:
        node = self._nodes.get(inode)
        if node is None or node.asked_at < asked_since:
            return None
        self._nodes.move_to_end(inode)
        return node.attr

    def child(self, parent: int, name: bytes) -> int | None:
        """Return the inode, 0 if the name is known to be missing, or None if it is not known."""
        node = self._nodes.get(parent)
        if node is None or name.startswith(STAGING_PREFIX):
            return None
        names = node.names
        if names is not None and (inode := names.inodes.get(name)) is not None:
            return inode
        all_known = node.attr and node.attr.size == (names.present if names else 0)
        return 0 if all_known else None

    def small_map(self, attr: Attr) -> FileMap | None:
        node = self._nodes.get(attr.inode)
        found = node.map if node else None
        return found if found and found.data_version == attr.data_version else None

    def learn(self, facts: Facts, asked_at: float) -> None:
        stamp = facts.stamp
        self._newest = max(self._newest, stamp)
        for attr in facts.attrs:
            node = self._node(attr.inode)
            if stamp > node.recalled and stamp >= node.stamp:
                node.attr, node.stamp, node.asked_at = attr, stamp, asked_at
        for entry in facts.entries:
            self._learn_name(entry, stamp)
        for found in facts.maps:
            if (found.start, found.end) == (0, WINDOW_BYTES) and len(found.slices) <= 8:
                self._node(found.inode).map = found
        self._trim()

    def recall(self, renewed: Renewed) -> None:
        self._newest = max(self._newest, renewed.stamp)
        if renewed.everything:
            self.clear()
        for inode in renewed.recalled:
            self._forget(inode, renewed.stamp)
        self._trim()

    def doubt(self, inode: int) -> None:
        """Forget an inode and its names, though no recall has said to."""
        self._forget(inode, self._newest)

    def clear(self) -> None:
        self._nodes.clear()
        self._name_count, self._floor = 0, self._newest

    def _node(self, inode: int) -> _Node:
        node = self._nodes.get(inode)
        if node is None:
            node = self._nodes[inode] = _Node(self._floor)
        else:
            self._nodes.move_to_end(inode)
        return node

    def _learn_name(self, entry: Entry, stamp: int) -> None:
        node = self._node(entry.parent)
        if stamp <= node.recalled or entry.name.startswith(STAGING_PREFIX):
            return
        names = node.names = node.names or _Names()
        if len(names.inodes) >= self.capacity // 2:
            self._name_count -= len(names.inodes)
            names = node.names = _Names(stamp=names.stamp)
        if (old := names.inodes.pop(entry.name, None)) is not None:
            names.present -= bool(old)
            self._name_count -= 1
        if stamp >= names.stamp:  # Else a newer fact may have been about this very name.
            names.inodes[entry.name], names.stamp = entry.inode, stamp
            names.present += bool(entry.inode)
            self._name_count += 1

    def _forget(self, inode: int, stamp: int) -> None:
        node = self._node(inode)
        self._name_count -= len(node.names.inodes) if node.names else 0
        self._nodes[inode] = _Node(max(stamp, _latest(node)))

    def _trim(self) -> None:
        while len(self._nodes) + self._name_count > self.capacity:
            _, node = self._nodes.popitem(last=False)
            self._name_count -= len(node.names.inodes) if node.names else 0
            self._floor = max(self._floor, _latest(node))


def _latest(node: _Node) -> int:
    return max(node.recalled, node.stamp, node.names.stamp if node.names else 0)
