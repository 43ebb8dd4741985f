"""A volume and the local file system behind one interface, so that commands take any place."""

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from io import RawIOBase
from pathlib import Path
from typing import Literal, Protocol

from nvstore import Cluster, NewFile, Volume
from nvstore.api import pinned
from nvstore.api.copies import MARK
from nvstore.api.places import Place
from nvstore.api.tree import DirEntry
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Error, at_path
from nvstore_client.connection import connect_for_data
from nvstore_client.copy.contents import write_all
from nvstore_client.copy.mounted import Bypass
from nvstore_client.copy.pinned import PinnedChanges

ACCESS_ACL = "system.posix_acl_access"
DEFAULT_ACL = "system.posix_acl_default"
DRAFT_PREFIX = ".nvstore-cp-"

_SYNCS_AT_ONCE = 8


class CopyTree(Protocol):
    """The part of Volume that commands use."""

    def stat(self, path: str, /) -> os.stat_result: ...
    def lstat(self, path: str, /) -> os.stat_result: ...
    def scandir(self, path: str, /) -> Iterable[DirEntry]: ...
    def readlink(self, path: str, /) -> str: ...
    def open(self, path: str, mode: Literal["rb", "wb"], /) -> RawIOBase: ...
    def replacing(self, path: str, /, *, mode: int) -> AbstractContextManager[RawIOBase]: ...
    def write_many(self, files: list[NewFile], /) -> None: ...
    def makedirs(self, path: str, /) -> None: ...
    def symlink(self, target: str, path: str, /) -> None: ...
    def link(self, existing: str, path: str, /) -> None: ...
    def rename(self, old: str, new: str, /) -> None: ...
    def remove(self, path: str, /) -> None: ...
    def chmod(self, path: str, mode: int, /) -> None: ...
    def chown(self, path: str, uid: int, gid: int, /, *, follow_symlinks: bool) -> None: ...
    def utime(self, path: str, /, *, ns: tuple[int, int], follow_symlinks: bool = ...) -> None: ...
    def listxattr(self, path: str, /) -> list[str]: ...
    def getxattr(self, path: str, name: str, /) -> bytes: ...
    def setxattr(self, path: str, name: str, value: bytes, /) -> None: ...
    def removexattr(self, path: str, name: str, /) -> None: ...


class LocalTree(PinnedChanges):
    stat = staticmethod(os.stat)
    lstat = staticmethod(os.lstat)
    readlink = staticmethod(os.readlink)
    getxattr = staticmethod(os.getxattr)

    def __init__(self, bypass: Bypass | None = None) -> None:
        super().__init__()
        self._bypass = bypass

    def without_pins(self) -> "LocalTree":
        return LocalTree(self._bypass)

    def listxattr(self, path: str) -> list[str]:
        try:
            return os.listxattr(path)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            return []

    def scandir(self, path: str) -> Iterator[DirEntry]:
        with os.scandir(path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # Removed since it was listed.
                    target = os.readlink(entry) if entry.is_symlink() else ""
                    status = entry.stat(follow_symlinks=False)
                    has_xattrs = not target and bool(kept_xattrs(self, entry.path))
                    yield DirEntry(entry.name, status, target, has_xattrs)

    def open(self, path: str, mode: Literal["rb", "wb"]) -> RawIOBase:
        return open(path, mode, buffering=0)

    def write_many(self, files: list[NewFile]) -> None:
        def write(new: NewFile) -> None:
            path = os.fsdecode(new.path)
            with _at(path, "write"), self.replacing(path, mode=0o600) as file:
                write_all(file, memoryview(new.buffer))
                os.fchmod(file.fileno(), new.mode or 0)
                os.utime(file.fileno(), ns=new.times_ns)

        if self._bypass:
            files = self._bypass.write(files, self._entry)
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(write, files))

    @contextmanager
    def replacing(self, path: str, *, mode: int) -> Iterator[RawIOBase]:
        with self._entry(path) as entry:
            draft = draft_beside(entry)
            try:
                descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None
            try:
                with open(descriptor, "r+b", buffering=0) as file:
                    yield file
                    # Else --update could take what a crash left for the file.
                    os.fsync(descriptor)
                os.rename(draft, entry)
            except BaseException:
                with suppress(OSError):
                    os.remove(draft)
                raise


@contextmanager
def _at(path: str, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise at_path(Error(error.strerror or str(error), error.errno), path, verb) from None


def kept_xattrs(tree: CopyTree, path: str) -> list[str]:
    """Leave out a program's capabilities, and labels, which the destination's policy gives."""
    spaces = ("user.", "system.posix_acl_", *(("trusted.", "security.") * (os.geteuid() == 0)))
    left_out = ("security.capability", "security.selinux", "security.evm", MARK)
    return [n for n in tree.listxattr(path) if n.startswith(spaces) and n not in left_out]


def draft_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), DRAFT_PREFIX + secrets.token_hex(8))


def stat_or_none(tree: CopyTree, path: str, follow: bool = True) -> os.stat_result | None:
    try:
        return tree.stat(path) if follow else tree.lstat(path)
    except FileNotFoundError:
        return None


class Trees(ExitStack):
    """Opens each volume once, and connects only if a place needs it."""

    def __init__(self) -> None:
        super().__init__()
        self._clusters: dict[Path | None, Cluster] = {}
        self._volumes: dict[str, Volume] = {}
        self._bypass = Bypass(self)

    def read_listed(
        self, volume: str | None, listed: list[tuple[str, os.stat_result]]
    ) -> list[bytes | bytearray | None]:
        """Read small files, with None for each that may not be the one that was listed."""
        if volume is not None:
            return pinned.read_listed(self.volume(volume), listed)

        def read(path: str, status: os.stat_result) -> bytes | None:
            with _at(path, "read"), open(path, "rb", buffering=0) as file:
                return file.readall() if os.path.samestat(os.fstat(file.fileno()), status) else None

        return [read(*one) for one in listed]

    def of(self, place: Place) -> CopyTree:
        return LocalTree(self._bypass) if place.volume is None else self.volume(place.volume)

    def volume(self, name: str) -> Volume:
        """A token opens one volume, so $NVSTORE_CLUSTER_FOR_NAME may give each its own file."""
        if name not in self._volumes:
            volume = name.partition("@")[0]
            given = os.environ.get(f"NVSTORE_CLUSTER_FOR_{volume}")
            if (file := ClusterFile.load(given, volume).path) not in self._clusters:
                self._clusters[file] = self.enter_context(connect_for_data(file))
            self._volumes[name] = self._clusters[file].volume(name)
        return self._volumes[name]
