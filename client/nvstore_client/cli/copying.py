"""Copies files and directories between trees.

A destination file is the old one until the new one is whole. Below the places that the user
named, a symlink is copied or replaced, and never followed.
"""

import io
import os
import stat
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from nvstore import Volume
from nvstore.api.places import Place
from nvstore.base.errors import Corrupt, Error, IsADirectory, NotADirectory
from nvstore.base.units import MIB
from nvstore_client.cli.contents import Source, is_disk
from nvstore_client.cli.progress import byte_bar, waiting
from nvstore_client.cli.trees import Tree, Trees, draft_beside, stat_or_none

# Small files wait on commits, which they can share. Large ones each hold a chunk of memory.
_SMALL_BYTES = 4 * MIB
_SMALL_WORKERS = 32
_LARGE_WORKERS = 4


@dataclass(frozen=True, slots=True)
class _Item:
    source: Place
    destination: Place
    stat: os.stat_result
    target: str = ""
    named: bool = False
    """The user gave this destination, so it may be a pipe or a device to write into."""
    first_name: str = ""
    """Of a hard link: where the same file has been copied to already."""


class _Stopped(Exception):
    """Another file has failed, or the user has interrupted."""


class Copy:
    """Collects what is to be copied with `add`, which changes nothing, and copies it in `run`."""

    def __init__(
        self, sources: Trees, destination: Tree, update: bool = False, verify: bool = False
    ) -> None:
        self.special_files: list[Place] = []
        """Pipes, sockets and device nodes found in directories. They are left out."""
        self.copied_bytes = 0
        self.unchanged_files = 0
        self._update = update
        self._verify = verify
        self._sources = sources
        self._destination = destination
        self._directories: list[_Item] = []
        self._files: list[_Item] = []
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    @property
    def file_count(self) -> int:
        return len(self._files)

    def add(self, source: Place, destination: Place) -> None:
        tree = self._sources.of(source)
        top = _Item(source, destination, tree.stat(source.path), named=True)
        if not stat.S_ISDIR(top.stat.st_mode):
            self._files.append(top)
            return
        unread = [top]
        with waiting(f"Listing {source}"):
            while unread:
                self._directories.append(parent := unread.pop())
                for entry in tree.scandir(parent.source.path):
                    places = parent.source / entry.name, parent.destination / entry.name
                    item = _Item(*places, entry.stat, entry.target)
                    if stat.S_ISDIR(entry.stat.st_mode):
                        unread.append(item)
                    elif stat.S_ISREG(entry.stat.st_mode) or stat.S_ISLNK(entry.stat.st_mode):
                        self._files.append(item)
                    else:
                        self.special_files.append(item.source)

    def run(self) -> None:
        files, links = _split_off_links(self._files)
        total_bytes = sum(item.stat.st_size for item in files if not item.target)
        with byte_bar(total_bytes) as advance:
            for item in self._directories:
                self._make_directory(item)
            small = [item for item in files if item.stat.st_size <= _SMALL_BYTES]
            large = [item for item in files if item.stat.st_size > _SMALL_BYTES]
            self._copy_files(small, _SMALL_WORKERS, advance)
            self._copy_files(large, _LARGE_WORKERS, advance)
            self._copy_files(links, _SMALL_WORKERS, advance)
            # Last, and children first: filling a directory changes its time, and needs its mode.
            for item in reversed(self._directories):
                self._copy_attributes(item)

    def _make_directory(self, item: _Item) -> None:
        tree, path = self._destination, item.destination.path
        existing = stat_or_none(tree, path, follow=item.named)
        if existing and not stat.S_ISDIR(existing.st_mode):
            raise NotADirectory(f"{item.destination} is not a directory; move it away first")
        if not existing:
            tree.makedirs(path)
        tree.chmod(path, stat.S_IMODE(item.stat.st_mode) | stat.S_IRWXU)

    def _copy_files(self, files: list[_Item], width: int, advance: Callable[[int], None]) -> None:
        remaining = iter(files)

        def work() -> None:
            with suppress(_Stopped):
                while item := self._take(remaining):
                    with _naming(item):
                        if item.target or item.first_name:
                            self._copy_link(item)
                        else:
                            self._copy_file(item, advance)

        with ThreadPoolExecutor(width) as pool:
            try:
                workers = [pool.submit(work) for _ in files[:width]]
                for worker in wait(workers, return_when=FIRST_EXCEPTION).done:
                    worker.result()
            except BaseException:
                self._stopping.set()
                raise

    def _take(self, remaining: Iterator[_Item]) -> _Item | None:
        with self._lock:
            return None if self._stopping.is_set() else next(remaining, None)

    def _copy_file(self, item: _Item, advance: Callable[[int], None]) -> None:
        tree, path = self._destination, item.destination.path
        existing = stat_or_none(tree, path, follow=item.named)
        kind = stat.S_IFMT(existing.st_mode) if existing else stat.S_IFREG
        if kind == stat.S_IFDIR:
            raise IsADirectory("the destination is a directory; move it away first")
        on_disk = existing and isinstance(tree, Volume) and is_disk(tree, existing)
        if self._update and existing and not on_disk and self._is_current(item, existing):
            if stat.S_IMODE(existing.st_mode) != _kept_mode(item):
                self._copy_attributes(item)
            with self._lock:
                self.unchanged_files += 1
            advance(item.stat.st_size)
            return
        with self._sources.of(item.source).open(item.source.path, "rb") as file:
            source = Source(file, item.stat, partial(self._note_progress, advance))
            if on_disk and isinstance(tree, Volume):
                source.import_into(tree)
                return
            if item.named and kind != stat.S_IFREG:
                with tree.open(path, "wb") as destination:
                    source.stream_to(destination)
                return
            with tree.replacing(path, mode=0o600) as destination:  # Private until it has its mode.
                source.copy_to(destination)
        if self._verify and stat.S_ISREG(item.stat.st_mode) and not self._is_same(item):
            raise Corrupt("the copy differs from its source, which may have changed; copy it again")
        self._copy_attributes(item)  # Last, since the time is what shows the copy to be done.

    def _is_current(self, item: _Item, existing: os.stat_result) -> bool:
        marks = {(stat.S_IFMT(s.st_mode), s.st_size, s.st_mtime_ns) for s in (item.stat, existing)}
        alike = len(marks) == 1 and stat.S_ISREG(existing.st_mode)
        return alike and (not self._verify or self._is_same(item))

    def _is_same(self, item: _Item) -> bool:
        with (
            self._sources.of(item.source).open(item.source.path, "rb") as source,
            self._destination.open(item.destination.path, "rb") as copy,
        ):
            if isinstance(copy, io.FileIO):  # So that the disk is read, and not the cache.
                os.posix_fadvise(copy.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not self._stopping.is_set():
                if (chunk := source.read(_SMALL_BYTES)) != copy.read(_SMALL_BYTES):
                    return False
                if not chunk:
                    return True
        raise _Stopped

    def _note_progress(self, advance: Callable[[int], None], count: int) -> None:
        if self._stopping.is_set():
            raise _Stopped
        with self._lock:
            self.copied_bytes += count
        advance(count)

    def _copy_link(self, item: _Item) -> None:
        tree, path = self._destination, item.destination.path
        if existing := stat_or_none(tree, path, follow=False):
            if item.first_name and os.path.samestat(existing, tree.lstat(item.first_name)):
                return
            if stat.S_ISLNK(existing.st_mode) and tree.readlink(path) == item.target:
                return
        draft = draft_beside(path)
        (tree.link if item.first_name else tree.symlink)(item.first_name or item.target, draft)
        try:
            tree.rename(draft, path)
        except OSError:
            tree.remove(draft)
            raise

    def _copy_attributes(self, item: _Item) -> None:
        tree = self._destination
        tree.chmod(item.destination.path, _kept_mode(item))
        tree.utime(item.destination.path, ns=(item.stat.st_atime_ns, item.stat.st_mtime_ns))


def _kept_mode(item: _Item) -> int:
    mode = stat.S_IMODE(item.stat.st_mode)
    # The copy of a file has another owner, whom it would run as.
    return mode if stat.S_ISDIR(item.stat.st_mode) else mode & ~(stat.S_ISUID | stat.S_ISGID)


def _split_off_links(items: list[_Item]) -> tuple[list[_Item], list[_Item]]:
    files, links, first_names = [], [], dict[object, str]()
    for item in items:
        shared = item.stat.st_nlink > 1 and not (item.target or item.named)
        identity = (item.source.volume, item.stat.st_dev, item.stat.st_ino)
        if shared and identity in first_names:
            links.append(replace(item, first_name=first_names[identity]))
            continue
        files.append(item)
        if shared:
            first_names[identity] = item.destination.path
    return files, links


@contextmanager
def _naming(item: _Item) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = error.strerror or error
        raise Error(
            f"cannot copy {item.source} to {item.destination}: {cause}", error.errno
        ) from error
