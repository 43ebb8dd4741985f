"""Lookups and attributes: the replies that the kernel may keep, and what it asks beside them.

Each is answered at once if the cache has the answer, and else in a task. They go past pyfuse3
because the time that a reply gives has to be worked out as it is sent.
"""

import contextlib
import errno

import trio

from nvstore.base.errors import Error, NameTooLong, NotFound, Stale
from nvstore.protocol.files import Attr
from nvstore.protocol.limits import CONTROL_NAME, MAX_NAME_BYTES, ROOT_INODE
from nvstore_client.fuse import acls, kernel, processes
from nvstore_client.fuse.kernel import Opcode, RequestHeader
from nvstore_client.fuse.nodes import CONTROL_BIT, ROOT_NODE
from nvstore_client.fuse.state import Mount

_DOTS = (b".", b"..")
_STAND_IN_S = 1.0
_FALLING_ASLEEP_S = 1.0


class Lookups:
    def __init__(self, mount: Mount) -> None:
        self._channel = mount.channel
        self._nodes = mount.nodes
        self._kernel_cache = mount.kernel_cache
        self._kept_pages = mount.kept_pages
        self._filesystem = mount.filesystem
        self._metadata = mount.filesystem.metadata
        self._retiring: set[int] = set()
        mount.channel.takers |= {
            Opcode.LOOKUP: self._lookup_at_once,
            Opcode.GETATTR: self._getattr_at_once,
            Opcode.GETXATTR: self._getxattr_at_once,
            Opcode.IOCTL: self._refuse_ioctl,
        }
        mount.channel.handlers |= {Opcode.LOOKUP: self._lookup, Opcode.GETATTR: self._getattr}

    def _lookup_at_once(self, unique: int, body: memoryview) -> bool:
        name, header = bytes(body[:-1]), self._channel.caller()
        if name == CONTROL_NAME or name in _DOTS or len(name) > MAX_NAME_BYTES:
            return False
        inode = self._metadata.known_child(self._nodes.inode(header.node), name)
        attr = self._metadata.cache.attr(inode) if inode else None
        if inode != 0 and (attr is None or self._filesystem.is_dirty(attr.inode)):
            return False
        if self._has_moved(header, name, attr):
            return False
        self._give_entry(header, name, attr)
        return True

    async def _lookup(self, header: RequestHeader, body: bytes) -> bytes | None:
        name = body[:-1]
        if name in _DOTS:
            return await self._find_handle(header.node, name)
        if name == CONTROL_NAME:
            return self._nodes.entry_out(await self._control_attr(header.node))
        if len(name) > MAX_NAME_BYTES:
            raise NameTooLong(f"a name is over {MAX_NAME_BYTES} bytes")
        try:
            attr = await self._metadata.lookup(self._nodes.inode(header.node), name)
        except Stale:
            attr = None
        attr = attr and await self._filesystem.with_own_writes(attr)
        if attr and self._has_moved(header, name, attr):
            await self._give_moved(header, name, attr)
        else:
            self._give_entry(header, name, attr)
        return None

    def _has_moved(self, header: RequestHeader, name: bytes, attr: Attr | None) -> bool:
        if attr and attr.is_directory:
            return not self._nodes.moves.is_in_place(attr.inode, header.node, name)
        self._nodes.moves.note_no_directory(header.node, name)
        return False

    async def _give_moved(self, header: RequestHeader, name: bytes, attr: Attr) -> None:
        with trio.move_on_after(_FALLING_ASLEEP_S):
            while (makes_a_name := processes.makes_a_name(header.pid)) is None:
                await trio.sleep(0.001)
        if not self._has_moved(header, name, attr):
            self._give_entry(header, name, attr)
            return
        if makes_a_name is not False:
            self._nodes.moves.note_last_try(header.pid)
        node = self._nodes.moves.node_of_moved(attr.inode, header.node, name, header.pid)
        self._channel.reply(header.unique, self._nodes.entry_out(attr, node=node))
        if node != attr.inode and attr.inode not in self._retiring:
            self._retiring.add(attr.inode)
            self._filesystem.nursery.start_soon(self._retire_stand_in, attr.inode)

    def _give_entry(self, header: RequestHeader, name: bytes, attr: Attr | None) -> None:
        nodes, cache, parent = self._nodes, self._kernel_cache, header.node

        def pack() -> bytes:
            life_ns = 0
            if cache.takes_names(parent):
                life_ns = cache.life_of_name_ns(
                    nodes.inode(parent), name, attr.inode if attr else 0
                )
            if attr is None:
                return nodes.absent_out(life_ns)
            return nodes.entry_out(attr, life_ns, cache.life_of_attr_ns(attr))

        cache.reply(header.unique, pack)

    async def _retire_stand_in(self, directory: int) -> None:
        await trio.sleep(_STAND_IN_S)
        self._retiring.remove(directory)
        if place := self._nodes.moves.retire_stand_in(directory):
            with contextlib.suppress(Error):
                await self._channel.drop_name(*place)

    async def _find_handle(self, node: int, name: bytes) -> bytes:
        """The kernel resolves a file handle that it does not know, or seeks a directory's way up.

        The handle may be from another mount, or made up. Inode numbers are never reused.
        """
        if node & CONTROL_BIT:
            return self._nodes.entry_out(await self._control_attr(node & ~CONTROL_BIT))
        attr = await self._filesystem.stat(self._nodes.inode(node))
        if not attr.links:
            raise Stale("the file has been removed")
        if name == b".":
            return self._nodes.entry_out(attr, node=node)
        if node != ROOT_NODE:
            if attr.parent == ROOT_INODE != self._nodes.inode(ROOT_NODE):
                raise Stale("the directory is outside the one that is mounted")
            attr = await self._metadata.attr(attr.parent)
        return self._nodes.entry_out(attr)

    def _getattr_at_once(self, unique: int, body: memoryview) -> bool:
        header = self._channel.caller()
        self._nodes.moves.note_use(header.node, header.pid)
        inode = self._nodes.inode(header.node)
        attr = self._metadata.known_attr(inode)
        if attr is None or self._filesystem.is_dirty(inode):
            return False
        if self._kernel_cache.has_doubtful_names(inode) or self._kept_pages.are_behind(attr):
            return False
        self._give_attr(header, attr)
        return True

    async def _getattr(self, header: RequestHeader, body: bytes) -> bytes | None:
        if header.node & CONTROL_BIT:
            return self._nodes.attr_out(await self._control_attr(header.node & ~CONTROL_BIT))
        inode = self._nodes.inode(header.node)
        try:
            attr = await self._filesystem.stat(inode)
        except Stale:
            if self._nodes.moves.is_directory(inode):  # Someone works in it.
                raise NotFound("the directory has been removed") from None
            raise
        await self._kernel_cache.check_names(inode)
        await self._kept_pages.catch_up(attr)
        self._give_attr(header, attr)
        return None

    def _give_attr(self, header: RequestHeader, attr: Attr) -> None:
        nodes = self._nodes
        if nodes.node(attr.inode) != header.node:
            self._channel.reply(header.unique, nodes.attr_out(attr))
            return
        self._kernel_cache.reply(
            header.unique, lambda: nodes.attr_out(attr, self._kernel_cache.life_of_attr_ns(attr))
        )

    def _getxattr_at_once(self, unique: int, body: memoryview) -> bool:
        """The kernel asks for ACLs and, before a write or for `ls -l`, for security labels."""
        request, inode = bytes(body), self._nodes.inode(self._channel.caller().node)
        if (attr := self._metadata.known_attr(inode)) is None:
            return False
        answer: bytes | int = errno.ENODATA
        if acls.is_asked_for(request):
            self._kernel_cache.note_acl(inode)
            answer = acls.answer(request, attr)
        elif attr.xattrs or not request.startswith(b"security.", kernel.GETXATTR_IN.size):
            return False
        if isinstance(answer, int):
            self._channel.reply(unique, b"", answer)
        else:
            self._channel.reply(unique, answer)
        return True

    def _refuse_ioctl(self, unique: int, body: memoryview) -> bool:
        """Python's `open` asks each file whether it is a terminal."""
        self._channel.reply(unique, b"", errno.ENOTTY)
        return True

    async def _control_attr(self, node: int) -> Attr:
        return self._nodes.control_attr(await self._metadata.attr(self._nodes.inode(node)))
