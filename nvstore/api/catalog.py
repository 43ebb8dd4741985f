"""The published checkpoints of a directory, through the library or through a mount."""

import abc
import builtins
import contextlib
import io
import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import TypeVar

from nvstore.api import paths, unpublished
from nvstore.api.link import ClusterLink
from nvstore.api.paths import AnyPath, Where
from nvstore.api.tree import Tree
from nvstore.base.errors import Error, InvalidArgument, NotADirectory, NotFound, from_os_error
from nvstore.base.text import quoted
from nvstore.fs.verify import verify
from nvstore.protocol.checkpoints import (
    CheckpointInfo,
    CheckpointReport,
    Checkpoints,
    DeleteCheckpoint,
    ListCheckpoints,
    PinCheckpoint,
    RoundState,
    ShowCheckpoint,
)
from nvstore.protocol.control import Verification
from nvstore.protocol.limits import MAX_PAGE_ENTRIES
from nvstore.protocol.request import Request

R = TypeVar("R")


class Catalog(abc.ABC):
    _files: unpublished.Files

    def list(self, parent: AnyPath, matching: str = "*") -> builtins.list[CheckpointInfo]:
        """Return the checkpoints in order of publication. A missing directory has none."""
        return [*self._newest_first(parent, matching)][::-1]

    def last_published(self, parent: AnyPath, matching: str = "*") -> str | None:
        """Like `latest`, among the checkpoints that rounds published and nothing else."""
        newest = next(self._newest_first(parent, matching), None)
        return os.path.join(os.fsdecode(parent), os.fsdecode(newest.name)) if newest else None

    def latest(self, parent: AnyPath, matching: str = "*") -> str | None:
        """Return the path of the newest checkpoint whose name matches a glob, or None.

        Lightning's `.ckpt` files count too. It raises in an outage, and if there are only
        directories that look like checkpoints but were never published.
        """
        parent = os.fsdecode(parent)
        published = self.last_published(parent, matching)
        if published and not published.endswith(unpublished.FILE_SUFFIX):
            return published
        try:
            if found := self._latest_in([parent], matching, ""):
                return found
            below = [*unpublished.lightning_directories(self._files, parent)]
            return self._latest_in(below, matching, unpublished.FILE_SUFFIX)
        except OSError as error:
            raise error if isinstance(error, Error) else from_os_error(error, parent) from None

    def show(self, path: AnyPath) -> CheckpointReport:
        directory, name = split(path)
        return self._ask(directory, lambda parent: ShowCheckpoint(parent, name))

    def delete(self, path: AnyPath) -> None:
        directory, name = split(path)
        self._ask(directory, lambda parent: DeleteCheckpoint(parent, name))

    def pin(self, path: AnyPath, pinned: bool = True) -> None:
        """A pinned checkpoint resists retention, overwriting, deletion and `rm -rf`."""
        directory, name = split(path)
        self._ask(directory, lambda parent: PinCheckpoint(parent, name, pinned))

    @abc.abstractmethod
    def verify(self, path: AnyPath) -> Verification:
        """Read every copy of every byte, and compare it with its checksums."""

    @abc.abstractmethod
    def _ask(self, directory: bytes, request_for: Callable[[int], Request[R]]) -> R:
        """Make a request about a directory, given its inode."""

    def _latest_in(self, directories: builtins.list[str], matching: str, suffix: str) -> str | None:
        filled = {one: entries for one in directories if (entries := self._files.entries(one))}
        listed = {
            os.path.join(directory, name): status
            for directory, entries in filled.items()
            for name, status in entries.items()
            if fnmatchcase(name, matching) and name.endswith(suffix)
        }
        times_ns = {
            path: status.st_mtime_ns
            for path, status in listed.items()
            if unpublished.is_checkpoint_file(os.path.basename(path), status)
        }
        published = set()
        # After the listing, which may show one that was published meanwhile.
        for directory in filled:
            newest = next(self._newest_first(directory, matching), None)
            path = os.path.join(directory, os.fsdecode(newest.name)) if newest else ""
            if newest and path.endswith(suffix):
                published.add(path)
                times_ns[path] = newest.published_ns
        order = sorted(times_ns, key=lambda one: (times_ns[one], unpublished.in_natural_order(one)))
        for path in reversed(order):
            if path in published or unpublished.is_whole(self._files, path):
                return path
        for path in sorted(listed, key=unpublished.in_natural_order, reverse=True):
            if unpublished.looks_like_checkpoint(self._files, path, listed[path]):
                self._require_known(path)
        return None

    def _require_known(self, path: str) -> None:
        """What is left of a checkpoint that was being removed is known to be no use."""
        with contextlib.suppress(NotFound):
            if (last := self.show(path).round) and last.outcome.state == RoundState.PUBLISHED:
                return
        raise Error(
            f"cannot tell the latest checkpoint: {quoted(path)} looks like one, but was not"
            " published and may not be whole; move it away, and if it is whole bring it back with"
            " `nvstore checkpoint import`"
        )

    def _newest_first(self, parent: AnyPath, matching: str) -> Iterator[CheckpointInfo]:
        if "/" in matching or not matching:
            raise InvalidArgument("names take one pattern with no slash, such as 'step-*'")
        page = self._page(parent, 0, 1)
        while page.checkpoints:
            yield from (c for c in page.checkpoints if fnmatchcase(os.fsdecode(c.name), matching))
            if not page.more:
                return
            page = self._page(parent, page.checkpoints[-1].sequence, MAX_PAGE_ENTRIES)

    def _page(self, parent: AnyPath, before: int, limit: int) -> Checkpoints:
        try:
            return self._ask(os.fsencode(parent), lambda at: ListCheckpoints(at, before, limit))
        except NotFound:
            return Checkpoints(())


def split(path: AnyPath) -> tuple[bytes, bytes]:
    directory, name = Where(os.fsencode(path)).split()
    return directory or b".", name


class _VolumeFiles:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def entries(self, directory: str) -> dict[str, os.stat_result]:
        try:
            return {entry.name: entry.stat for entry in self._tree.scandir(directory or ".")}
        except (NotFound, NotADirectory):
            return {}

    def open(self, path: str) -> io.RawIOBase:
        return self._tree.open(path)

    def exists(self, path: str) -> bool:
        return self._tree.exists(path)


class VolumeCatalog(Catalog):
    def __init__(self, link: ClusterLink, volume: str) -> None:
        self._link = link
        self._volume = volume
        self._files = _VolumeFiles(Tree(link, volume, 0))

    def verify(self, path: AnyPath) -> Verification:
        directory, name = split(path)
        return self._link.run(self._volume, verify, self._inode(directory), name)

    def _ask(self, directory: bytes, request_for: Callable[[int], Request[R]]) -> R:
        request = request_for(self._inode(directory))
        return self._link.run(self._volume, lambda filesystem: filesystem.metadata.call(request))

    def _inode(self, directory: bytes) -> int:
        return self._link.run(self._volume, paths.resolve, Where(directory + b"/")).inode
