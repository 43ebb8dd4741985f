"""A directory of this host or of a volume, as one end of a copy.

Below the directory that the user named, no write follows a symlink: `copy.pinned` says why.
"""

import contextlib
import errno
import io
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from io import RawIOBase

from nvstore import NewFile, Volume
from nvstore.api import pinned
from nvstore.api.file import File
from nvstore.api.pinned import PinnedTree
from nvstore.api.places import Place
from nvstore.api.tree import Tree as VolumeTree
from nvstore.base.errors import Error, NotADirectory, Stale
from nvstore_client.copy.contents import status_of, write_all
from nvstore_client.copy.trees import LocalTree, stat_or_none
from nvstore_client.objects.entries import CHUNK_BYTES, Chunks, Data, LeaveOut, ObjectEntry
from nvstore_client.objects.failures import CHANGED

_MODE_BITS = 0o1777  # No program becomes set-user-ID by being copied.


class Folder:
    is_remote = False

    def __init__(
        self, tree: VolumeTree | LocalTree, place: Place, workers: Executor, top: str | None = None
    ) -> None:
        """`top` is the directory's path in the tree, if that is not the place's."""
        self._tree = self._pinned = tree
        self._place = place
        self._workers = workers
        self._top = place.path if top is None else top
        self._made: list[str] = []
        self._written = False

    def place(self, name: str = "") -> str:
        return str(self._place / name if name else self._place)

    def below(self, name: str) -> "Folder":
        return Folder(self._tree, self._place / name, self._workers, self._path(name))

    def is_empty(self) -> bool:
        try:
            return next(iter(self._tree.scandir(self._top)), None) is None
        except FileNotFoundError:
            return True

    def directories(self) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError):
            found = self._tree.scandir(self._top)
            yield from (one.name for one in found if stat.S_ISDIR(one.stat.st_mode))

    def walk(self, leave_out: LeaveOut) -> Iterator[ObjectEntry]:
        """A directory comes before what it holds."""
        unread = [""]
        while unread:
            for one in self._tree.scandir(self._path(parent := unread.pop())):
                entry = _entry(os.path.join(parent, one.name), one.stat, one.target)
                if entry.is_directory:
                    unread.append(entry.name)
                if entry.is_directory or entry.is_file or entry.target:
                    yield entry
                else:
                    leave_out(self.place(entry.name), "it is a special file")

    def look(self, name: str) -> ObjectEntry | None:
        status = stat_or_none(self._tree, self._path(name), follow=not name)
        return status and _entry(name, status)

    def flaw(self, name: str) -> str:
        return ""

    def read(self, entry: ObjectEntry, memory_bytes: int = CHUNK_BYTES) -> Chunks:
        with self._naming("read", entry), self._open(entry) as file:
            if self._written and isinstance(file, io.FileIO):  # It is read back to be verified.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            _require_listed(entry, file)
            left_bytes = entry.size_bytes
            while left_bytes and (data := _read_fully(file, min(left_bytes, CHUNK_BYTES))):
                left_bytes -= len(data)
                yield data
            _require_listed(entry, file)
            if left_bytes or file.read(1):
                raise Stale(CHANGED)

    def read_many(self, entries: Sequence[ObjectEntry]) -> list[Data | None]:
        found: list[Data | None] = [None] * len(entries)
        if isinstance(self._tree, LocalTree):
            for number, entry in enumerate(entries):
                with contextlib.suppress(Stale):
                    found[number] = b"".join(self.read(entry))
            return found
        with contextlib.suppress(Error):  # One by one, they show which is at fault.
            listed = [(self._path(one.name), one.status) for one in entries if one.status]
            found = pinned.read_listed(self._tree, listed)
        pairs = zip(entries, found, strict=True)
        return [data if len(data or "") == one.size_bytes else None for one, data in pairs]

    def make_directories(self, names: Iterable[str]) -> None:
        self._written, wanted = True, {""}
        for name in names:
            while name not in wanted:
                wanted.add(name)
                name = os.path.dirname(name)
        # A new tree forgets the pins of earlier calls, which would grow with the copy.
        if isinstance(self._tree, Volume):
            self._pinned = PinnedTree(self._tree)
        elif isinstance(self._tree, LocalTree):
            self._pinned = self._tree.without_pins()
        self._made = sorted(wanted, key=_depth)
        for _, level in itertools.groupby(self._made, _depth):
            list(self._workers.map(self._make_directory, level))

    def _make_directory(self, name: str) -> None:
        tree, path = self._pinned, self._path(name)
        if not (existing := stat_or_none(tree, path, follow=not name)):
            tree.makedirs(path)
        elif not stat.S_ISDIR(existing.st_mode):
            raise NotADirectory(f"{self.place(name)} is not a directory; move it away first")
        if isinstance(tree, PinnedTree | LocalTree):
            tree.pin(path)

    def write(self, entry: ObjectEntry, chunks: Iterator[Data], memory_bytes: int = 0) -> None:
        tree, path, self._written = self._pinned, self._path(entry.name), True
        with self._naming("write", entry):
            # The time comes last: it says that the copy is whole.
            with tree.replacing(path, mode=entry.mode & _MODE_BITS) as file:
                for data in chunks:
                    # Lent buffers would stay until their whole run commits, outside the budget.
                    if isinstance(file, File):
                        file.write_unchanging(data)
                    else:
                        write_all(file, memoryview(data))
                if isinstance(file, io.FileIO):  # Else the umask would have a say.
                    os.fchmod(file.fileno(), entry.mode & _MODE_BITS)
            self._own(entry)
            tree.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))

    def write_many(self, files: Sequence[tuple[ObjectEntry, Data]]) -> None:
        self._pinned.write_many(
            [
                NewFile(
                    self._path(entry.name),
                    bytes(data),
                    entry.mode & _MODE_BITS,
                    (entry.mtime_ns, entry.mtime_ns),
                    entry.owner if os.geteuid() == 0 else None,
                )
                for entry, data in files
            ]
        )
        if isinstance(self._pinned, LocalTree):
            for entry, _ in files:
                self._own(entry)

    def restore(self, entries: Sequence[ObjectEntry]) -> None:
        """Make the directories and the symlinks among these, with their modes and owners."""
        self.make_directories(one.name for one in entries if one.is_directory)
        for entry in entries:
            path = self._path(entry.name)
            if entry.is_directory:
                self._pinned.chmod(path, entry.mode & (_MODE_BITS | stat.S_ISGID) | stat.S_IRWXU)
            elif entry.target and not self.look(entry.name):
                self._pinned.symlink(entry.target, path)
            if not entry.is_file:
                self._own(entry)

    def sync(self) -> None:
        def sync(path: str) -> None:
            # One may write where one cannot read, and `remove` may have taken it since.
            with contextlib.suppress(PermissionError, FileNotFoundError):
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

        if isinstance(self._tree, LocalTree):
            list(self._workers.map(sync, map(self._path, [*self._made, ".."] * bool(self._made))))

    def remove(self, entries: Sequence[ObjectEntry]) -> None:
        tree = self._tree
        rmdir = os.rmdir if isinstance(tree, LocalTree) else tree.rmdir
        for entry in sorted(entries, key=lambda one: -_depth(one.name)):
            try:
                (rmdir if entry.is_directory else self._pinned.remove)(self._path(entry.name))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                    raise

    def _own(self, entry: ObjectEntry) -> None:
        if entry.owner and os.geteuid() == 0:
            with contextlib.suppress(PermissionError):  # As under a token, or NFS's root_squash.
                self._pinned.chown(self._path(entry.name), *entry.owner, follow_symlinks=False)

    def _open(self, entry: ObjectEntry) -> RawIOBase:
        try:
            return self._tree.open(self._path(entry.name), "rb")
        except FileNotFoundError:
            raise Stale(CHANGED) from None

    def _path(self, name: str) -> str:
        return os.path.join(self._top, name) if name else self._top

    @contextlib.contextmanager
    def _naming(self, verb: str, entry: ObjectEntry) -> Iterator[None]:
        """Name the file in an error of the system's. Those of the other end pass as they are."""
        try:
            yield
        except OSError as error:
            if isinstance(error, Error):
                raise
            place = self.place(entry.name)
            raise Error(f"cannot {verb} {place}: {error.strerror}", error.errno) from None


def _entry(name: str, status: os.stat_result, target: str = "") -> ObjectEntry:
    version = f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"
    size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else 0
    owner = (status.st_uid, status.st_gid)
    return ObjectEntry(
        name, status.st_mode, size_bytes, status.st_mtime_ns, version, owner, target, status
    )


def _require_listed(entry: ObjectEntry, file: RawIOBase) -> None:
    """The inode too, or a symlink put in its place would have root upload anybody's file."""
    assert entry.status is not None
    now, then = status_of(file), entry.status
    if (now.st_ino, now.st_size, now.st_mtime_ns) != (then.st_ino, then.st_size, then.st_mtime_ns):
        raise Stale(CHANGED)


def _read_fully(file: RawIOBase, size_bytes: int) -> bytes:
    data = file.read(size_bytes) or b""
    while len(data) < size_bytes and (more := file.read(size_bytes - len(data))):
        data += more
    return data


def _depth(name: str) -> int:
    return name.count("/") + bool(name)
