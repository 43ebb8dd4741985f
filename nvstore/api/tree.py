"""The files below one directory of a volume: the top, or a checkpoint's staging directory."""

import contextlib
import errno
import os
import stat
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, TypeVarTuple, overload

from nvstore.api import paths, removal, writing
from nvstore.api.file import File, write_borrowed
from nvstore.api.link import ClusterLink
from nvstore.api.memory import source_bytes, target_bytes
from nvstore.api.paths import AnyPath, Where, encode_all
from nvstore.api.reading import Errors, Reading
from nvstore.base.errors import Error, InvalidArgument, NotADirectory, NotFound, Stale
from nvstore.base.text import quoted
from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem
from nvstore.fs.metadata import PAGE_ENTRIES
from nvstore.protocol import acls, files
from nvstore.protocol.files import Facts, List, Remove, Rename, SetAttr
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.removal import RemoveTree
from nvstore.protocol.request import Request

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_MODES = {"rb", "wb", "ab", "xb", "r+b", "w+b", "a+b", "x+b"}
_XATTR_SPACES = ("user.", "trusted.", "security.")


@dataclass(frozen=True, slots=True)
class DirEntry:
    name: str
    stat: os.stat_result
    target: str
    """Of a symbolic link."""
    has_xattrs: bool = False


class Tree:
    """File modes and ACLs are recorded, and enforced only under a token that has a user."""

    def __init__(self, link: ClusterLink, volume: str, umask: int) -> None:
        self._link = link
        self._volume = volume
        self._top = ROOT_INODE
        self._umask = umask

    def write(self, path: AnyPath, buffer: Any) -> None:
        """Replace a file with the bytes of a buffer or tensor, whole or not at all, durably."""
        with source_bytes(buffer) as data:
            self._add(self._write, self._where(path), data)

    def read(self, path: AnyPath) -> bytes:
        with contextlib.suppress(Stale), self._open(path, "rb", held=False) as file:
            return file.read()
        with self._open(path, "rb", held=True) as file:
            return file.read()

    def read_into(self, path: AnyPath, buffer: Any, offset: int = 0) -> int:
        """Fill a buffer or tensor from `offset` on. Return the count, short at the end."""
        if offset < 0:
            raise InvalidArgument("the offset cannot be negative")
        with target_bytes(buffer) as into:
            with contextlib.suppress(Stale):
                return self._run(_read_into, self._where(path), offset, into, False)
            return self._run(_read_into, self._where(path), offset, into, True)

    @overload
    def read_many(
        self, paths: Iterable[AnyPath], *, errors: Literal["raise"] = ...
    ) -> list[bytearray]: ...
    @overload
    def read_many(self, paths: Iterable[AnyPath], *, errors: Errors) -> list[bytearray | Error]: ...
    def read_many(self, paths: Iterable[AnyPath], *, errors: Errors = "raise") -> list[Any]:
        """Read whole files in batches, and return them in order.

        With `errors="return"`, a file that cannot be read has its error in its place.
        """
        if isinstance(paths, str | bytes):
            raise InvalidArgument("read_many takes a list of paths; use read for one")
        return self._read_many(self._checked(encode_all(paths)), errors)

    def write_many(self, files: Mapping[Any, Any] | Iterable[writing.Item]) -> None:
        """Like `write` for each path and buffer in turn, with small files packed together.

        After an error, the files before its `path` are written.
        """
        for chunk in writing.chunks(files.items() if isinstance(files, Mapping) else files):
            self._checked([file[0] for file in chunk])
            self._add(self._write_chunk, chunk)

    def open(self, path: AnyPath, mode: str = "rb") -> File:
        """Open a binary file. A mode that creates it also creates missing parent directories."""
        return self._open(path, mode, held=True)

    @contextlib.contextmanager
    def replacing(self, path: AnyPath, *, mode: int | None = None) -> Iterator[File]:
        """Write a file that takes the name only if the block ends without an error.

        Its permissions are exactly `mode`, else those of the file it replaces, else a new file's.
        """
        handle, link = self._run(paths.begin_replacement, self._where(path), mode)
        file = File(self._link, self._volume, self._adopt(handle), os.fsdecode(path), "w+b")
        keeper = self._run(_duplicate, handle)
        try:
            with file:
                yield file
            self._call(link)
        finally:
            self._link.start(self._volume, paths.release, keeper)

    def stat(self, path: AnyPath) -> os.stat_result:
        return paths.stat_result(self._run(paths.resolve, self._where(path)))

    def lstat(self, path: AnyPath) -> os.stat_result:
        return paths.stat_result(self._run(paths.resolve, self._where(path), False))

    def exists(self, path: AnyPath) -> bool:
        try:
            self.stat(path)
        except (NotFound, NotADirectory):
            return False
        return True

    def listdir(self, path: AnyPath = ".") -> list[str]:
        return [os.fsdecode(entry.name) for page in self._pages(path) for entry in page.entries]

    def scandir(self, path: AnyPath = ".") -> Iterator[DirEntry]:
        """Stream a directory in byte order, with the attributes of each entry."""
        for page in self._pages(path):
            for entry, attr in zip(page.entries, page.attrs[1:], strict=True):
                target, has_xattrs = os.fsdecode(attr.target), bool(attr.xattrs or acls.names(attr))
                yield DirEntry(os.fsdecode(entry.name), paths.stat_result(attr), target, has_xattrs)

    def makedirs(self, path: AnyPath) -> None:
        """Create a directory and its parents, unless they exist."""
        self._add(self._make_directories, self._where(path))

    def symlink(self, target: AnyPath, path: AnyPath) -> None:
        where = self._where(path)
        parent, name = self._run(paths.locate, where)
        self._call(where.create(parent, name, stat.S_IFLNK | 0o777, os.fsencode(target)))

    def link(self, existing: AnyPath, path: AnyPath) -> None:
        """Give a file another name."""
        inode = self._run(paths.resolve, self._where(existing), False).inode
        self._call(files.Link(inode, *self._run(paths.locate, self._where(path))))

    def readlink(self, path: AnyPath) -> str:
        attr = self._run(paths.resolve, self._where(path), False)
        if not attr.is_symlink:
            raise InvalidArgument(f"{quoted(path)} is not a symbolic link")
        return os.fsdecode(attr.target)

    def chmod(self, path: AnyPath, mode: int) -> None:
        self._call(SetAttr(self._run(paths.resolve, self._where(path)).inode, mode=mode))

    def chown(self, path: AnyPath, uid: int, gid: int, *, follow_symlinks: bool = True) -> None:
        """As in `os.chown`, -1 leaves an id as it is."""
        inode = self._run(paths.resolve, self._where(path), follow_symlinks).inode
        self._call(SetAttr(inode, uid=None if uid == -1 else uid, gid=None if gid == -1 else gid))

    def utime(self, path: AnyPath, *, ns: tuple[int, int], follow_symlinks: bool = True) -> None:
        inode = self._run(paths.resolve, self._where(path), follow_symlinks).inode
        self._call(SetAttr(inode, atime_ns=ns[0], mtime_ns=ns[1]))

    def listxattr(self, path: AnyPath) -> list[str]:
        attr = self._run(paths.resolve, self._where(path))
        names = self._call(files.ListXattrs(attr.inode)).values if attr.xattrs else ()
        return [os.fsdecode(name) for name in (*names, *acls.names(attr))]

    def getxattr(self, path: AnyPath, name: str) -> bytes:
        attr, wanted = self._run(paths.resolve, self._where(path)), os.fsencode(name)
        if wanted in acls.names(attr):
            return acls.value(attr, wanted)
        if not (found := self._call(files.GetXattr(attr.inode, wanted)).values):
            raise Error(f"attribute {quoted(name)} is not set", errno.ENODATA)
        return found[0]

    def setxattr(self, path: AnyPath, name: str, value: bytes) -> None:
        known = name.startswith(_XATTR_SPACES) and name not in _XATTR_SPACES
        if not known and os.fsencode(name) not in acls.NAMES:
            spaces = ", ".join(_XATTR_SPACES)
            raise Error(f"a volume keeps only ACLs and attributes under {spaces}", errno.EOPNOTSUPP)
        self._change_xattr(path, os.fsencode(name), bytes(value))

    def removexattr(self, path: AnyPath, name: str) -> None:
        self._change_xattr(path, os.fsencode(name), None)

    def rename(self, source: AnyPath, destination: AnyPath) -> None:
        """Rename atomically, replacing a file or an empty directory."""
        old = self._run(paths.locate, self._where(source))
        new = self._run(paths.locate, self._where(destination))
        self._run(FileSystem.rename, Rename(*old, *new))

    def remove(self, path: AnyPath) -> None:
        self._call(Remove(*self._run(paths.locate, self._where(path)), directory=False))

    def rmdir(self, path: AnyPath) -> None:
        self._call(Remove(*self._run(paths.locate, self._where(path)), directory=True))

    def rmtree(
        self,
        path: AnyPath,
        *,
        same_as: os.stat_result | None = None,
        on_step: Callable[[int], None] = lambda _: None,
    ) -> int:
        """Remove a file, or a directory and all below it, and return how many names went.

        The server does the work. What may not go stays, and the error then names the first such.
        With `same_as`, nothing happens unless the path still leads to that file. `on_step` is
        given each step's count, on the library's own thread.
        """
        parent, name = self._run(paths.locate, self._where(path))
        inode = (same_as or self.lstat(os.fsencode(path).rstrip(b"/"))).st_ino
        request = RemoveTree(parent, name, inode, os.geteuid())
        return self._run(removal.remove_tree, request, os.fsencode(path), on_step)

    def _change_xattr(self, path: AnyPath, name: bytes, value: bytes | None) -> None:
        inode = self._run(paths.resolve, self._where(path)).inode
        if name in acls.NAMES:
            self._call(files.SetAcl(inode, name == acls.DEFAULT, value or b""))
        else:
            self._call(files.SetXattr(inode, name, value))

    def _where(self, path: AnyPath) -> Where:
        return Where(os.fsencode(path), self._umask, self._top)

    def _checked(self, paths: list[bytes]) -> list[bytes]:
        """Refuse what `_where` would, without the cost of calling it for each."""
        return paths

    def _read_many(self, paths: list[bytes], errors: Errors) -> list[Any]:
        reading = Reading(len(paths), paths.__getitem__, self._where(".").start, errors, True)
        self._run(reading.run)
        return reading.results

    async def _write_chunk(self, filesystem: FileSystem, chunk: list[writing.Taken]) -> None:
        await writing.write_chunk(filesystem, self._where("."), chunk)

    async def _make_directories(self, filesystem: FileSystem, where: Where) -> None:
        await paths.make_directories(filesystem, where)

    def _adopt(self, handle: Handle) -> Handle:
        return handle

    def _run(
        self, function: Callable[[FileSystem, *Arguments], Awaitable[T]], *arguments: *Arguments
    ) -> T:
        return self._link.run(self._volume, function, *arguments)

    def _add(
        self, function: Callable[[FileSystem, *Arguments], Awaitable[T]], *arguments: *Arguments
    ) -> T:
        """Like `_run`, for a call whose result does not depend on what other files there are."""
        return self._link.run(self._volume, function, *arguments)

    def _call(self, request: Request[T]) -> T:
        return self._run(lambda filesystem: filesystem.metadata.call(request))

    def _pages(self, path: AnyPath) -> Iterator[Facts]:
        directory, after, more = self._run(paths.resolve, self._where(path)), b"", True
        if not directory.is_directory:
            raise NotADirectory(f"{quoted(path)} is not a directory")
        while more:
            page = self._call(List(directory.inode, after, PAGE_ENTRIES))
            after, more = page.entries[-1].name if page.entries else after, page.more
            yield page

    def _open(self, path: AnyPath, mode: str, held: bool) -> File:
        mode = mode.replace("b+", "+b")
        if mode not in _MODES:
            raise InvalidArgument(f"{quoted(mode)} is not a binary mode such as 'rb' or 'wb'")
        handle = self._run(_open, self._where(path), mode, held)
        file = File(self._link, self._volume, self._adopt(handle), os.fsdecode(path), mode)
        if "a" in mode:
            file.seek(0, os.SEEK_END)
        return file

    async def _write(self, filesystem: FileSystem, where: Where, data: memoryview) -> None:
        handle, link = await paths.begin_replacement(filesystem, where)
        try:
            await write_borrowed(self._adopt(handle), 0, data)
            await filesystem.metadata.call(link)
        finally:
            filesystem.release(handle)


async def _open(filesystem: FileSystem, where: Where, mode: str, held: bool) -> Handle:
    if "r" not in mode:
        return await paths.open_or_create(filesystem, where, "x" in mode, "w" in mode)
    return await paths.open_existing(filesystem, where, "+" in mode, held)


async def _duplicate(filesystem: FileSystem, handle: Handle) -> Handle:
    return await filesystem.open(await filesystem.stat(handle.file.inode), writable=False)


async def _read_into(
    filesystem: FileSystem, where: Where, offset: int, into: memoryview, held: bool
) -> int:
    handle = await paths.open_existing(filesystem, where, writable=False, held=held)
    try:
        return await handle.read_into(offset, into)
    finally:
        await filesystem.close(handle)
