"""A volume, used without a mount."""

import os
from collections.abc import Iterable
from typing import Any

from nvstore.api import identity
from nvstore.api.catalog import Catalog, VolumeCatalog
from nvstore.api.checkpoint import Checkpoint
from nvstore.api.directory import Directory
from nvstore.api.disk import Disk
from nvstore.api.index import FileIndex
from nvstore.api.link import ClusterLink
from nvstore.api.paths import AnyPath
from nvstore.api.ranks import RankTerms, find_rank_terms
from nvstore.api.reading import Errors
from nvstore.api.tree import Tree
from nvstore.protocol.checkpoints import DEFAULT_ROUND_TIMEOUT_S
from nvstore.protocol.volumes import GetVolume, VolumeInfo


class Volume(Tree):
    """Thread-safe, and usable after `fork` and through `pickle`."""

    def __init__(self, link: ClusterLink, name: str) -> None:
        super().__init__(link, name, identity.umask())
        self.name = name
        self.checkpoints: Catalog = VolumeCatalog(link, name)
        self._indexes: dict[tuple[bytes, tuple[str, ...]], FileIndex] = {}

    def __repr__(self) -> str:
        return f"<nvstore.Volume {self.name}>"

    def info(self) -> VolumeInfo:
        return self._call(GetVolume())

    def index(self, path: AnyPath = "/", pattern: str | Iterable[str] = ()) -> FileIndex:
        """List the files below a directory, or those whose relative path matches a pattern.

        A snapshot's index also says where small files lie. It is kept, and `read_many` uses it.
        """
        key = (os.fsencode(path), (pattern,) if isinstance(pattern, str) else tuple(pattern))
        if (found := self._indexes.get(key)) is None:
            found = FileIndex(self._link, self.name, *key)
        if "@" in self.name:
            self._indexes[key] = found
        return found

    def open_directory(self, path: AnyPath) -> Directory:
        """Hold a directory open. `keep`, `overwrite` and `delete` leave a held checkpoint whole.

        While the top of a snapshot is held, the snapshot cannot be deleted.
        """
        return Directory(self._link, self.name, self._where(path))

    def attach(self, *, read_only: bool = False, force: bool = False) -> Disk:
        """Use a block volume. With `force`, take it over from its writer."""
        return Disk(self._link, self.name, not (read_only or "@" in self.name), force)

    def checkpoint(
        self,
        path: AnyPath,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        attempt: str | None = None,
        timeout: float | str = DEFAULT_ROUND_TIMEOUT_S,
        keep: int | None = 0,
        keep_every: int | None = 0,
        keep_matching: str | None = None,
        overwrite: bool = False,
    ) -> Checkpoint:
        """Return a context manager in which this rank writes its part of a checkpoint.

        The rank, the world size and the attempt default from torch.distributed, torchrun, MPI or
        Slurm. After publishing, all but the `keep` newest checkpoints of this one's series are
        removed, except pinned ones and every `keep_every`th. The series is the names beside it
        that differ only in their numbers, or those that match the glob `keep_matching`.
        """
        rank_terms = find_rank_terms(
            rank, world_size, attempt, timeout, keep, keep_every, overwrite, keep_matching
        )
        return Checkpoint(self._link, self.name, self._where(path), rank_terms, holds_files=True)

    def checkpoint_as(self, path: AnyPath, rank_terms: RankTerms) -> Checkpoint:
        """Like `checkpoint`, for an adapter that has settled the terms. It keeps no file back."""
        return Checkpoint(self._link, self.name, self._where(path), rank_terms)

    def latest_checkpoint(self, parent: AnyPath, matching: str = "*") -> str | None:
        """Return the newest checkpoint's path, or None if there is none. An outage raises."""
        return self.checkpoints.latest(parent, matching)

    def _read_many(self, paths: list[bytes], errors: Errors) -> list[Any]:
        for index in list(self._indexes.values()):
            if (found := index.read_paths(paths, errors)) is not None:
                return found
        return super()._read_many(paths, errors)
