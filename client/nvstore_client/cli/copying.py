"""Copies files and directories between trees.

A destination file is the old one until the new one is whole. Below the places that the user
named, a symlink is copied or replaced, and never followed.
"""

import os
import stat
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from nvstore import Volume
from nvstore.api.places import Place
from nvstore.base.errors import Error, IsADirectory, NotADirectory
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


class _Stopped(Exception):
    """Another file has failed, or the user has interrupted."""


class Copy:
    """Collects what is to be copied with `add`, which changes nothing, and copies it in `run`."""

    def __init__(self, sources: Trees, destination: Tree) -> None:
        self.special_files: list[Place] = []
        """Pipes, sockets and device nodes found in directories. They are left out."""
        self.copied_bytes = 0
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
        total_bytes = sum(item.stat.st_size for item in self._files if not item.target)
        with byte_bar(total_bytes) as advance:
            for item in self._directories:
                self._make_directory(item)
            small = [item for item in self._files if item.stat.st_size <= _SMALL_BYTES]
            large = [item for item in self._files if item.stat.st_size > _SMALL_BYTES]
            self._copy_files(small, _SMALL_WORKERS, advance)
            self._copy_files(large, _LARGE_WORKERS, advance)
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
                        if item.target:
                            self._copy_symlink(item)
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
        with self._sources.of(item.source).open(item.source.path, "rb") as file:
            source = Source(file, item.stat, partial(self._note_progress, advance))
            if existing and isinstance(tree, Volume) and is_disk(tree, existing):
                source.import_into(tree)
                return
            if item.named and kind != stat.S_IFREG:
                with tree.open(path, "wb") as destination:
                    source.stream_to(destination)
                return
            with tree.replacing(path, mode=0o600) as destination:  # Private until it has its mode.
                source.copy_to(destination)
        self._copy_attributes(item)

    def _note_progress(self, advance: Callable[[int], None], count: int) -> None:
        if self._stopping.is_set():
            raise _Stopped
        with self._lock:
            self.copied_bytes += count
        advance(count)

    def _copy_symlink(self, item: _Item) -> None:
        tree, draft = self._destination, draft_beside(item.destination.path)
        tree.symlink(item.target, draft)
        try:
            tree.rename(draft, item.destination.path)
        except OSError:
            tree.remove(draft)
            raise

    def _copy_attributes(self, item: _Item) -> None:
        tree, mode = self._destination, stat.S_IMODE(item.stat.st_mode)
        if not stat.S_ISDIR(item.stat.st_mode):  # The copy has another owner, whom it would run as.
            mode &= ~(stat.S_ISUID | stat.S_ISGID)
        tree.utime(item.destination.path, ns=(item.stat.st_atime_ns, item.stat.st_mtime_ns))
        tree.chmod(item.destination.path, mode)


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
