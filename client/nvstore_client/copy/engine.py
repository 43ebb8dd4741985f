"""Copies files and directories between trees.

A destination file is the old one until the new one is whole. Below the places that the user
named, a symlink is copied or replaced, and never followed, not even one that is put into the
destination meanwhile. A checkpoint's copy is a checkpoint.
"""

import os
import stat
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from io import RawIOBase
from typing import TypeVar

from nvstore import NewFile, Volume
from nvstore.api import copies
from nvstore.api.copies import Original
from nvstore.api.pinned import PinnedTree
from nvstore.api.places import Place
from nvstore.api.tree import DirEntry
from nvstore.base.errors import Error, IsADirectory, NotADirectory, NotPermitted
from nvstore.base.units import MIB
from nvstore_client.copy.attributes import Attributes
from nvstore_client.copy.contents import Note, Source, same_bytes
from nvstore_client.copy.items import (
    Item,
    batched,
    kept_mode,
    kept_owner,
    marks,
    naming,
    naming_among,
    open_source,
    split_off_links,
    times_ns,
)
from nvstore_client.copy.links import is_descriptor, own_descriptor
from nvstore_client.copy.listing import Group, SourceListing
from nvstore_client.copy.trees import CopyTree, LocalTree, Trees, draft_beside, stat_or_none
from nvstore_client.progress import byte_bar

# Small files wait on commits, which they can share. Large ones each hold a chunk of memory.
_SMALL_BYTES = 4 * MIB
_SMALL_WORKERS = 32
_LARGE_WORKERS = 4

T = TypeVar("T")


class _Stopped(Exception):
    """Another file has failed, or the user has interrupted."""


class Copier:
    """Collects what is to be copied with `add`, which changes nothing, and copies it in `run`."""

    def __init__(
        self,
        sources: Trees,
        destination: CopyTree,
        update: bool = False,
        verify: bool = False,
        yes: bool = False,
    ) -> None:
        self._volume = destination if isinstance(destination, Volume) else None
        # Any other tree is a checkpoint being written, which cannot hold another.
        self._listing = SourceListing(sources, isinstance(destination, Volume | LocalTree))
        if self._volume:
            destination = PinnedTree(self._volume)
        self.attributes = Attributes(sources, destination)
        self.copied_bytes = 0
        self.unchanged_files = 0
        self._update = update
        self._verify = verify
        self._yes = yes
        self._sources = sources
        self._destination = destination
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._spared: set[Place] = set()

    @property
    def file_count(self) -> int:
        return sum(len(group.files) for group in self._listing.groups)

    @property
    def special_files(self) -> list[Place]:
        """Pipes, sockets and device nodes found in directories. They are left out."""
        return self._listing.special_files

    def add(self, source: Place, destination: Place) -> None:
        self._listing.add(source, destination)

    def run(self, merge: bool = False) -> None:
        """With `merge`, a named directory that exists keeps its own mode, owner and attributes."""
        listing = self._listing
        for item in listing.plain.directories if merge else ():
            if item.named and stat_or_none(self._destination, item.destination.path):
                self._spared.add(item.destination)
        with byte_bar(sum(map(_size_bytes, listing.groups))) as advance:
            self._fill(listing.plain, advance)
            # The newest first, so that `latest` of a copy that was cut short is never an old one.
            for original, group in sorted(
                listing.checkpoints, key=lambda found: -found[0].origin.published_ns
            ):
                self._copy_checkpoint(original, group, advance)
            self._finish_directories(listing.plain)

    def _fill(self, group: Group, advance: Callable[[int], None]) -> None:
        for item in group.directories:
            self._make_directory(item)
        files, links = split_off_links(group.files)
        left = self._without_current(group.directories, files, advance)
        batches, singles = batched(left, self._verify)
        small = [item for item in singles if item.stat.st_size <= _SMALL_BYTES]
        large = [item for item in singles if item.stat.st_size > _SMALL_BYTES]
        copy_one = partial(self._copy_one, advance)
        self._for_each(partial(self._copy_batch, advance), batches, _LARGE_WORKERS)
        self._for_each(copy_one, small, _SMALL_WORKERS)
        self._for_each(copy_one, large, _LARGE_WORKERS)
        self._for_each(copy_one, links, _SMALL_WORKERS)

    def _finish_directories(self, group: Group) -> None:
        """Last, and children first: filling a directory changes its time, and needs its mode."""
        for item in reversed(group.directories):
            if item.destination not in self._spared:
                with naming(item):
                    self.attributes.copy(item)

    def _copy_checkpoint(
        self, original: Original, group: Group, advance: Callable[[int], None]
    ) -> None:
        tree, top = self._destination, group.directories[0]
        volume, path = self._volume, top.destination.path
        existing = stat_or_none(tree, path, follow=top.named)
        if existing and not stat.S_ISDIR(existing.st_mode):
            raise NotADirectory(f"{top.destination} is not a directory; move it away first")
        earlier = copies.find_copy(original, volume, path)
        if earlier and (self._update or earlier.pinned) and self._is_intact(group, advance):
            self.unchanged_files += len(group.files)
            advance(_size_bytes(group))
            return
        try:
            with copies.copying(original, volume, path) as directory:
                self._fill(staged := group.moved_to(directory), advance)
                self._finish_directories(staged)
        except Error:
            # Another host may have published the same copy first, as in a job's epilog.
            if earlier or not copies.find_copy(original, volume, path):
                raise
            self._stopping.clear()

    def _is_intact(self, group: Group, advance: Callable[[int], None]) -> bool:
        """A published checkpoint cannot have changed, so only `--verify` looks into it."""
        note = partial(self._note_progress, advance)
        return not self._verify or all(
            (copy := stat_or_none(self._destination, item.destination.path))
            and self._is_current(item, copy, note)
            for item in group.files
            if not item.target
        )

    def _make_directory(self, item: Item) -> None:
        tree, path = self._destination, item.destination.path
        existing = stat_or_none(tree, path, follow=item.named)
        if existing and not stat.S_ISDIR(existing.st_mode):
            raise NotADirectory(f"{item.destination} is not a directory; move it away first")
        if not existing:
            tree.makedirs(path)
        if isinstance(tree, PinnedTree | LocalTree):
            tree.pin(path)
        if item.destination not in self._spared:
            tree.chmod(path, stat.S_IMODE(item.stat.st_mode) | stat.S_IRWXU)
            self.attributes.begin_directory(item)

    def _without_current(
        self, directories: list[Item], files: list[Item], advance: Callable[[int], None]
    ) -> list[Item]:
        """Leave out what a listing of the destination shows to be copied already."""
        if self._verify or not self._update:
            return files
        copied = {
            (item.destination / entry.name).path: entry
            for item in directories
            for entry in self._destination.scandir(item.destination.path)
            if stat.S_ISREG(entry.stat.st_mode)
        }
        left = []
        for item in files:
            if (copy := copied.get(item.destination.path)) and _needs_nothing(item, copy):
                self.unchanged_files += 1
                advance(item.stat.st_size)
            else:
                left.append(replace(item, present=copy is not None))
        return left

    def _for_each(self, copy: Callable[[T], None], items: list[T], width: int) -> None:
        remaining = iter(items)

        def work() -> None:
            with suppress(_Stopped):
                while item := self._take(remaining):
                    copy(item)

        with ThreadPoolExecutor(width) as pool:
            try:
                workers = [pool.submit(work) for _ in items[:width]]
                for worker in wait(workers, return_when=FIRST_EXCEPTION).done:
                    worker.result()
            except BaseException:
                self._stopping.set()
                raise

    def _take(self, remaining: Iterator[T]) -> T | None:
        with self._lock:
            return None if self._stopping.is_set() else next(remaining, None)

    def _copy_batch(self, advance: Callable[[int], None], batch: list[Item]) -> None:
        listed = [(item.source.path, item.stat) for item in batch]
        with naming_among(batch, lambda item: item.source.path):
            found = self._sources.read_listed(batch[0].source.volume, listed)
        for item, data in zip(batch, found, strict=True):
            if data is None:
                self._copy_one(advance, item)
        batch = [item for item, data in zip(batch, found, strict=True) if data is not None]
        contents = [data for data in found if data is not None]
        files = [
            NewFile(
                item.destination.path, data, kept_mode(item), times_ns(item), kept_owner(item.stat)
            )
            for item, data in zip(batch, contents, strict=True)
        ]
        with naming_among(batch, lambda item: item.destination.path):
            self._destination.write_many(files)
        if isinstance(self._destination, LocalTree):  # It may refuse an owner, file by file.
            for item in batch:
                with naming(item):
                    self.attributes.copy_owner(item)
        self._note_progress(advance, sum(map(len, contents)))

    def _copy_one(self, advance: Callable[[int], None], item: Item) -> None:
        with naming(item):
            if item.target or item.first_name:
                self._copy_link(item)
            else:
                self._copy_file(item, advance)

    def _copy_file(self, item: Item, advance: Callable[[int], None]) -> None:
        tree, path = self._destination, item.destination.path
        existing = stat_or_none(tree, path, follow=item.named)
        if existing and stat.S_ISDIR(existing.st_mode):
            raise IsADirectory("the destination is a directory; move it away first")
        note = partial(self._note_progress, advance)
        if item.named and is_stream(item.destination, existing):
            with open_source(self._sources, item) as file, self._open_stream(item) as destination:
                Source(file, item.streamed, False, note).stream_to(destination)
            return
        if self._update and existing and self._is_current(item, existing, note):
            self.attributes.refresh(item, existing)
            with self._lock:
                self.unchanged_files += 1
            advance(item.stat.st_size)
            return
        with (
            open_source(self._sources, item) as file,
            tree.replacing(path, mode=0o600) as destination,  # Private until it has its mode.
        ):
            source = Source(file, item.streamed, self._verify, note)
            source.copy_to(destination)
            piped = stat.S_ISFIFO(item.stat.st_mode) or stat.S_ISSOCK(item.stat.st_mode)
            if piped and not source.size_bytes and existing and existing.st_size and not self._yes:
                raise NotPermitted(
                    "the pipe gave nothing, as when its command fails; pass --yes to empty the file"
                )
            if self._verify:
                source.verify(destination)
        if item.streamed:
            self.attributes.set_for_stream(item, existing)
        else:
            self.attributes.copy(item)

    def _open_stream(self, item: Item) -> RawIOBase:
        if (number := own_descriptor(item.destination)) is None:
            return self._destination.open(item.destination.path, "wb")
        # Not opened anew, which would truncate a file, and forget `>>` and the position.
        return open(os.dup(number), "wb", buffering=0)

    def _is_current(self, item: Item, existing: os.stat_result, note: Note) -> bool:
        if item.streamed or marks(item.stat) != marks(existing):
            return False
        if not self._verify:
            return True
        with (
            open_source(self._sources, item) as source,
            self._destination.open(item.destination.path, "rb") as copy,
        ):
            return same_bytes(source, copy, existing.st_size, note)

    def _note_progress(self, advance: Callable[[int], None], count: int) -> None:
        if self._stopping.is_set():
            raise _Stopped
        with self._lock:
            self.copied_bytes += count
        advance(count)

    def _copy_link(self, item: Item) -> None:
        tree, path = self._destination, item.destination.path
        if existing := stat_or_none(tree, path, follow=False):
            if item.first_name and os.path.samestat(existing, tree.lstat(item.first_name)):
                return
            if stat.S_ISLNK(existing.st_mode) and tree.readlink(path) == item.target:
                self.attributes.copy_owner(item, existing)
                return
        draft = draft_beside(path)
        (tree.link if item.first_name else tree.symlink)(item.first_name or item.target, draft)
        try:
            tree.rename(draft, path)
        except OSError:
            tree.remove(draft)
            raise
        if not item.first_name:
            self.attributes.copy_owner(item)
            tree.utime(path, ns=times_ns(item), follow_symlinks=False)


def is_stream(destination: Place, existing: os.stat_result | None) -> bool:
    """Return whether a destination that the user names is written into, and not replaced."""
    if existing is None or stat.S_ISDIR(existing.st_mode):
        return False
    return is_descriptor(destination) or not stat.S_ISREG(existing.st_mode)


def _size_bytes(group: Group) -> int:
    return sum(item.stat.st_size for item in split_off_links(group.files)[0] if not item.target)


def _needs_nothing(item: Item, copy: DirEntry) -> bool:
    return (
        marks(item.stat) == marks(copy.stat)
        and kept_mode(item) == stat.S_IMODE(copy.stat.st_mode)
        and kept_owner(item.stat) == kept_owner(copy.stat)
        and not (item.has_xattrs or copy.has_xattrs)
    )
