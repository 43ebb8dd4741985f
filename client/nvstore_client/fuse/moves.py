"""Directories that another node has moved to another parent.

The kernel keeps one place for each directory node. Finding it elsewhere, it needs the lock on
renames to correct that, and fails with ESTALE if it cannot have it, as inside `rename` itself.
So a directory that has moved becomes a new node to the kernel, with the same inode number.
"""

import itertools
from collections import OrderedDict

INODE_BITS = 48

_SERIALS = (1 << 14) - 1
_REMEMBERED = 1 << 16


class Moves:
    def __init__(self) -> None:
        self._parents: OrderedDict[int, int] = OrderedDict()
        """The node under which the kernel has each directory."""
        self._nodes: OrderedDict[int, int] = OrderedDict()
        self._serials = itertools.count()

    def node_of(self, directory: int, parent: int) -> int:
        known_parent = self._parents.get(directory)
        if known_parent != self._nodes.get(parent, parent):
            self.note_place(directory, parent)
            if known_parent is not None:
                serial = next(self._serials) % _SERIALS + 1
                _remember(self._nodes, directory, directory | serial << INODE_BITS)
        return self._nodes.get(directory, directory)

    def is_directory(self, inode: int) -> bool:
        return inode in self._parents

    def note_place(self, directory: int, parent: int) -> None:
        """The kernel knows that the directory is there, having moved it itself."""
        _remember(self._parents, directory, self._nodes.get(parent, parent))


def _remember(table: OrderedDict[int, int], key: int, value: int) -> None:
    table[key] = value
    if len(table) > _REMEMBERED:
        table.popitem(last=False)
