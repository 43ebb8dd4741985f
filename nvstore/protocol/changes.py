"""What a delegation's changes do to inodes and names.

The mount runs this when a program makes the change, and the server when the batch arrives. With one
definition the two agree to the nanosecond, so the server need not send the results back, and `git`
or `tar` never sees a time move. The server believes nothing: every rule is checked here.

A new file joins its batch when it is closed, and so after changes that were made later. A directory
therefore keeps the latest of its times, in whatever order they come.
"""

import abc
import stat
from dataclasses import replace

from nvstore.base.errors import AlreadyExists, InvalidArgument, NotEmpty, NotFound
from nvstore.base.text import quoted
from nvstore.protocol import acls
from nvstore.protocol.delegation import Change, ChangeKind
from nvstore.protocol.files import Attr
from nvstore.protocol.limits import (
    CONTROL_NAME,
    MAX_FILE_BYTES,
    MAX_LINKS,
    MAX_NAME_BYTES,
    MAX_PATH_BYTES,
    STAGING_PREFIX,
)

TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
"""Of what can be made."""

_RESERVED = (b"", b".", b"..", CONTROL_NAME)


def is_plain_name(name: bytes) -> bool:
    odd = name in _RESERVED or name.startswith(STAGING_PREFIX) or b"/" in name or b"\0" in name
    return not odd and len(name) <= MAX_NAME_BYTES


class DelegatedTree(abc.ABC):
    """A change that is refused has changed nothing."""

    @abc.abstractmethod
    def held(self, inode: int) -> Attr:
        """Raise unless it is delegated to the maker of the changes."""

    @abc.abstractmethod
    def attr(self, inode: int) -> Attr: ...

    @abc.abstractmethod
    def child(self, parent: int, name: bytes) -> int:
        """Return 0 if the name is free."""

    @abc.abstractmethod
    def put(self, attr: Attr) -> None: ...

    @abc.abstractmethod
    def put_name(self, parent: int, name: bytes, inode: int) -> None: ...

    def perform(self, change: Change, data_version: int) -> Attr:
        """Return the change's inode as it leaves it."""
        match change.kind:
            case ChangeKind.MAKE:
                attr = self._make(change, data_version)
            case ChangeKind.APPEND:
                attr = self._append(change, data_version)
            case ChangeKind.SET:
                attr = self._set(change)
            case ChangeKind.LINK:
                attr = self._link(change)
            case ChangeKind.UNLINK:
                attr = self._unlink(change)
            case _:
                raise InvalidArgument("a change is of an unknown kind")
        self.put(attr)
        return attr

    def _make(self, change: Change, data_version: int) -> Attr:
        directory = self._directory_with_room(change)
        mode, target, size = change.mode, change.target, change.size_bytes
        kind = _check_rights(change)
        if kind not in TYPES or size < 0 or (size and kind != stat.S_IFREG):
            raise InvalidArgument("a change makes neither a file, a directory nor a symbolic link")
        if (kind == stat.S_IFLNK) != (0 < len(target) <= MAX_PATH_BYTES) or b"\0" in target:
            raise InvalidArgument("a symbolic link, and nothing else, needs a valid target")
        if target and kind != stat.S_IFLNK:
            raise InvalidArgument("only a symbolic link has a target")
        is_directory = kind == stat.S_IFDIR
        inherited = b"" if target else directory.default_acl
        self._count(directory, change, change.inode, is_directory)
        return Attr(
            change.inode,
            mode,
            change.uid,
            change.gid,
            1 + is_directory,
            size or len(target),
            size,
            0,
            change.atime_ns,
            change.mtime_ns,
            change.ctime_ns,
            data_version,
            directory.round,
            directory.inode if is_directory else 0,
            target,
            0,
            inherited and acls.split(inherited)[1],
            inherited if is_directory else b"",
        )

    def _append(self, change: Change, data_version: int) -> Attr:
        attr, count = self.held(change.inode), change.size_bytes
        # With attributes it may have capabilities, which a write takes away.
        if not attr.is_file or attr.xattrs or not 0 < count <= MAX_FILE_BYTES - attr.size:
            raise InvalidArgument("a change appends to what cannot take it")
        return replace(
            attr,
            size=attr.size + count,
            stored_bytes=attr.stored_bytes + count,
            mtime_ns=change.at_ns,
            ctime_ns=change.at_ns,
            data_version=data_version,
        )

    def _set(self, change: Change) -> Attr:
        attr = self.held(change.inode)
        if _check_rights(change) != stat.S_IFMT(attr.mode):
            raise InvalidArgument("a file's type cannot change")
        return replace(
            attr,
            mode=change.mode,
            uid=change.uid,
            gid=change.gid,
            atime_ns=change.atime_ns,
            mtime_ns=change.mtime_ns,
            ctime_ns=change.at_ns,
        )

    def _link(self, change: Change) -> Attr:
        directory, attr = self._directory_with_room(change), self.held(change.inode)
        if attr.is_directory or attr.links >= MAX_LINKS or attr.round != directory.round:
            raise InvalidArgument("a change links what cannot have that name")
        self._count(directory, change, attr.inode, 0)
        return replace(attr, links=attr.links + 1, parent=0, ctime_ns=change.at_ns)

    def _unlink(self, change: Change) -> Attr:
        directory = self.held(change.parent)
        if not change.inode or self.child(change.parent, change.name) != change.inode:
            raise NotFound(f"{quoted(change.name)} does not exist")
        attr = self.attr(change.inode)
        if attr.is_directory and self.held(attr.inode).size:
            raise NotEmpty(f"{quoted(change.name)} is not empty")
        self._count(directory, change, 0, -attr.is_directory)
        links = 0 if attr.is_directory else attr.links - 1
        parent = attr.parent if links else directory.inode
        return replace(attr, links=links, parent=parent, ctime_ns=change.at_ns)

    def _directory_with_room(self, change: Change) -> Attr:
        directory = self.held(change.parent)
        if not (directory.is_directory and directory.links and is_plain_name(change.name)):
            raise InvalidArgument(f"{quoted(change.name)} cannot be made there")
        if self.child(change.parent, change.name):
            raise AlreadyExists(f"{quoted(change.name)} already exists")
        return directory

    def _count(self, directory: Attr, change: Change, inode: int, directories: int) -> None:
        self.put_name(change.parent, change.name, inode)
        later = change.at_ns > directory.ctime_ns
        self.put(
            replace(
                directory,
                size=directory.size + (1 if inode else -1),
                links=directory.links + directories,
                mtime_ns=change.at_ns if later else directory.mtime_ns,
                ctime_ns=change.at_ns if later else directory.ctime_ns,
            )
        )


def _check_rights(change: Change) -> int:
    """Return the type in its mode."""
    if change.mode >> 16 or change.uid >> 32 or change.gid >> 32:
        raise InvalidArgument("a change has an invalid mode or owner")
    return stat.S_IFMT(change.mode)
