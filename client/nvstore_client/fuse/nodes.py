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
_NO_ENTRY = bytes(kernel.ENTRY_OUT.size + kernel.ATTR.size)
_NO_ATTR = bytes(kernel.ATTR.size)
_SECOND_NS = 10**9


class KernelNodes:
    """A node is the volume's inode number, so that file handles hold on every mount of it. The
    mounted directory is node 1, though, and see `moves`.

    A reply gives the kernel no time to keep it, unless `KernelCache` has granted that.
    """

    def __init__(self, root: int, generation: int) -> None:
        """The generation keeps the handles of one volume from meaning something in another."""
        self.moves = Moves()
        self._root = root
        self._generation = generation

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
        entry.st_ino, entry.generation = self.node(attr.inode), self._generation
        entry.entry_timeout = entry.attr_timeout = 0
        entry.st_mode, entry.st_nlink, entry.st_rdev = attr.mode, attr.links, attr.rdev
        entry.st_uid, entry.st_gid = attr.uid, attr.gid
        entry.st_size, entry.st_blocks, entry.st_blksize = _size(attr), _sectors(attr), _IO_BYTES
        entry.st_atime_ns, entry.st_mtime_ns = attr.atime_ns, attr.mtime_ns
        entry.st_ctime_ns = attr.ctime_ns
        return entry

    def entry_out(self, attr: Attr, name_ns: int = 0, attr_ns: int = 0, node: int = 0) -> bytes:
        node = node or self.node(attr.inode)
        return kernel.ENTRY_OUT.pack(
            node,
            0 if node == ROOT_NODE else self._generation,
            name_ns // _SECOND_NS,
            attr_ns // _SECOND_NS,
            name_ns % _SECOND_NS,
            attr_ns % _SECOND_NS,
        ) + self._packed(attr)

    def absent_out(self, life_ns: int) -> bytes:
        seconds, rest_ns = divmod(life_ns, _SECOND_NS)
        return kernel.ENTRY_OUT.pack(0, 0, seconds, 0, rest_ns, 0) + _NO_ATTR

    def attr_out(self, attr: Attr, life_ns: int = 0) -> bytes:
        return kernel.ATTR_OUT.pack(*divmod(life_ns, _SECOND_NS)) + self._packed(attr)

    def listed(
        self, name: bytes, attr: Attr, offset: int, name_ns: int = 0, attr_ns: int = 0
    ) -> bytes:
        """An entry of a listing. The kernel gets only the attributes that it may keep."""
        head = self.entry_out(attr, name_ns, attr_ns) if name_ns else _NO_ENTRY
        dirent = kernel.DIRENT.pack(self.node(attr.inode), offset, len(name), attr.mode >> 12)
        return head + dirent + name + bytes(-len(name) % 8)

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
