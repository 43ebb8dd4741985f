"""Answers from the cache, given without starting a task.

The kernel asks for every name and attribute of every path each time, so these are most requests.
"""

import errno

from nvstore.protocol.files import Attr
from nvstore_client.fuse.kernel import Opcode
from nvstore_client.fuse.nodes import CONTROL_BIT
from nvstore_client.fuse.state import Mount


class Shortcuts:
    def __init__(self, mount: Mount) -> None:
        self._nodes = mount.nodes
        self._filesystem = mount.filesystem
        self._metadata = mount.filesystem.metadata
        mount.channel.shortcuts |= {
            Opcode.LOOKUP: self._lookup,
            Opcode.GETATTR: self._getattr,
            Opcode.IOCTL: self._ioctl,
        }

    def _ioctl(self, node: int, body: memoryview) -> int | None:
        """Python asks every file that it opens whether it is a terminal."""
        return None if node & CONTROL_BIT else errno.ENOTTY

    def _lookup(self, node: int, body: memoryview) -> bytes | None:
        inode = self._metadata.known_child(self._nodes.inode(node), bytes(body[:-1]))
        attr = self._settled(inode) if inode else None
        return self._nodes.entry_out(attr) if attr else None

    def _getattr(self, node: int, body: memoryview) -> bytes | None:
        attr = None if node & CONTROL_BIT else self._settled(self._nodes.inode(node))
        return self._nodes.attr_out(attr) if attr else None

    def _settled(self, inode: int) -> Attr | None:
        return None if self._filesystem.is_dirty(inode) else self._metadata.known_attr(inode)
