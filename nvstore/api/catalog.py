"""The published checkpoints of a directory, through the library or through a mount."""

import abc
import builtins
import os
from collections.abc import Callable
from typing import TypeVar

from nvstore.api import paths
from nvstore.api.link import Link
from nvstore.api.paths import AnyPath, Where
from nvstore.base.errors import NotFound
from nvstore.fs.verify import verify
from nvstore.protocol.checkpoints import (
    CheckpointInfo,
    CheckpointReport,
    DeleteCheckpoint,
    ListCheckpoints,
    PinCheckpoint,
    ShowCheckpoint,
)
from nvstore.protocol.control import Verification
from nvstore.protocol.request import Request

R = TypeVar("R")


class Catalog(abc.ABC):
    def list(self, parent: AnyPath) -> builtins.list[CheckpointInfo]:
        """Return the checkpoints in order of publication. A missing directory has none."""
        found: builtins.list[CheckpointInfo] = []
        while page := self._newest(parent, found[-1].sequence if found else 0, 1024):
            found += page
        return found[::-1]

    def latest(self, parent: AnyPath) -> str | None:
        """Return the newest checkpoint's path, or None if there is none. An outage raises."""
        newest = self._newest(parent, 0, 1)
        return os.path.join(os.fsdecode(parent), os.fsdecode(newest[0].name)) if newest else None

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

    def _newest(self, parent: AnyPath, before: int, limit: int) -> tuple[CheckpointInfo, ...]:
        try:
            page = self._ask(os.fsencode(parent), lambda at: ListCheckpoints(at, before, limit))
        except NotFound:
            return ()
        return page.checkpoints


def split(path: AnyPath) -> tuple[bytes, bytes]:
    directory, name = Where(os.fsencode(path)).split()
    return directory or b".", name


class VolumeCatalog(Catalog):
    def __init__(self, link: Link, volume: str) -> None:
        self._link = link
        self._volume = volume

    def verify(self, path: AnyPath) -> Verification:
        directory, name = split(path)
        return self._link.run(self._volume, verify, self._inode(directory), name)

    def _ask(self, directory: bytes, request_for: Callable[[int], Request[R]]) -> R:
        request = request_for(self._inode(directory))
        return self._link.run(self._volume, lambda filesystem: filesystem.metadata.call(request))

    def _inode(self, directory: bytes) -> int:
        return self._link.run(self._volume, paths.resolve, Where(directory + b"/")).inode
