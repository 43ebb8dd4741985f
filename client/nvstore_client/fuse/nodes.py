"""Inodes as the kernel sees them: their numbers and their attributes."""

import dataclasses
import stat

from nvstore.base.errors import NotPermitted
from nvstore.base.units import MIB
from nvstore.protocol.files import Attr
from nvstore_client.fuse import kernel
from nvstore_client.fuse.library import pyfuse3
from nvstore_client.fuse.moves import INODE_BITS, Moves

ROOT_NODE = 1
CONTROL_BIT = 1 << 62
"""Set in the node of a directory's control file."""

_INODE_MASK = (1 << INODE_BITS) - 1
_IO_BYTES = MIB
_DIRECTORY_BYTES = 4096
_FOREVER_S = 1 << 30
_NO_ENTRY = bytes(kernel.ENTRY_OUT.size + kernel.ATTR.size)


class Nodes:
    """A node is the volume's inode number, except that the mounted directory is node 1,
    and see `moves`.

    The kernel may cache a snapshot. It caches nothing of a live volume, because a recall would
    then have to wait for it.
    """

    def __init__(self, root: int, frozen: bool) -> None:
        self.moves = Moves()
        self._root = root
        self._life_s = _FOREVER_S if frozen else 0
        self.absent_out = kernel.ENTRY_OUT.pack(0, self._life_s, 0) + bytes(kernel.ATTR.size)

    def inode(self, node: int) -> int:
        if node & CONTROL_BIT:
            raise NotPermitted("a control file cannot be changed")
        return self._root if node == ROOT_NODE else node & _INODE_MASK

    def node(self, inode: int) -> int:
        return ROOT_NODE if inode == self._root else inode

    def control_attr(self, directory: Attr) -> Attr:
        """Whoever may read or write the directory may read or write its control file."""
        return dataclasses.replace(
            directory,
            inode=self.node(directory.inode) | CONTROL_BIT,
            mode=stat.S_IFREG | directory.mode & 0o666,
            links=1,
            size=0,
        )

    def entry(self, attr: Attr) -> pyfuse3.EntryAttributes:
        entry = pyfuse3.EntryAttributes()
        entry.st_ino = self.node(attr.inode)
        entry.entry_timeout = entry.attr_timeout = self._life_s
        entry.st_mode, entry.st_nlink, entry.st_rdev = attr.mode, attr.links, attr.rdev
        entry.st_uid, entry.st_gid = attr.uid, attr.gid
        entry.st_size, entry.st_blocks, entry.st_blksize = _size(attr), _sectors(attr), _IO_BYTES
        entry.st_atime_ns, entry.st_mtime_ns = attr.atime_ns, attr.mtime_ns
        entry.st_ctime_ns = attr.ctime_ns
        return entry

    def found(self, attr: Attr) -> pyfuse3.EntryAttributes:
        """The answer to a lookup. pyfuse3 takes the node from st_ino, which `stat` asks again."""
        entry = self.entry(attr)
        entry.st_ino = self._found_node(attr)
        return entry

    def absent(self) -> pyfuse3.EntryAttributes:
        """Node 0 says that a name does not exist, and for how long the kernel may believe it."""
        entry = pyfuse3.EntryAttributes()
        entry.st_ino, entry.entry_timeout = 0, self._life_s
        return entry

    def entry_out(self, attr: Attr) -> bytes:
        node = self._found_node(attr)
        return kernel.ENTRY_OUT.pack(node, self._life_s, self._life_s) + self._packed(attr)

    def attr_out(self, attr: Attr) -> bytes:
        return kernel.ATTR_OUT.pack(self._life_s) + self._packed(attr)

    def listed(self, name: bytes, attr: Attr, offset: int) -> bytes:
        """An entry of a listing. The kernel gets only the attributes that it may cache."""
        head = self.entry_out(attr) if self._life_s and name != b".." else _NO_ENTRY
        kind = stat.S_IFMT(attr.mode) >> 12
        dirent = kernel.DIRENT.pack(self.node(attr.inode), offset, len(name), kind)
        return head + dirent + name + bytes(-len(name) % 8)

    def _found_node(self, attr: Attr) -> int:
        if attr.is_directory and attr.inode != self._root:
            return self.moves.node_of(attr.inode, attr.parent)
        return self.node(attr.inode)

    def _packed(self, attr: Attr) -> bytes:
        return kernel.ATTR.pack(
            self.node(attr.inode),
            _size(attr),
            _sectors(attr),
            attr.atime_ns // 10**9,
            attr.mtime_ns // 10**9,
            attr.ctime_ns // 10**9,
            attr.atime_ns % 10**9,
            attr.mtime_ns % 10**9,
            attr.ctime_ns % 10**9,
            attr.mode,
            attr.links,
            attr.uid,
            attr.gid,
            attr.rdev,
            _IO_BYTES,
        )


def _size(attr: Attr) -> int:
    return _DIRECTORY_BYTES if attr.is_directory else attr.size


def _sectors(attr: Attr) -> int:
    return -(-attr.stored_bytes // 4096) * 8
