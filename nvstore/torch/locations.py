"""Where a checkpoint is: in a volume, reached through the library, or at a path on this host."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

from nvstore.api.catalog import Catalog
from nvstore.api.checkpoint import Checkpoint
from nvstore.api.control import is_mounted
from nvstore.api.coordinated import CoordinatedCheckpoint
from nvstore.api.mounted import MountedCatalog, MountedCheckpoint
from nvstore.api.places import Place, parse_place
from nvstore.api.ranges import Copy
from nvstore.api.ranks import RankTerms
from nvstore.api.shared import AnyCluster as AnyCluster
from nvstore.api.shared import shared_cluster, shared_link
from nvstore.base.errors import Corrupt, Error, InvalidArgument
from nvstore.base.text import quoted
from nvstore.torch.local import LocalDirectory

AnyPlace = str | os.PathLike[str]
Round = Checkpoint | MountedCheckpoint


class RangeFile(Protocol):
    name: str

    def stat(self) -> os.stat_result: ...

    def read_ranges(self, wanted: Iterable[tuple[int, Any]]) -> int: ...

    def lend_ranges(self, lent: Iterable[tuple[int, Any]]) -> None: ...

    def copy_ranges(self, source: Self, copies: Iterable[Copy]) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...

    def discard(self) -> None: ...


class CheckpointFolder(Protocol):
    def stat(self, path: str) -> os.stat_result: ...

    def listdir(self) -> list[str]: ...

    def open(self, path: str, mode: str) -> RangeFile: ...

    def close(self) -> None: ...


def latest_checkpoint(
    parent: AnyPlace, matching: str = "*", *, cluster: AnyCluster = None
) -> str | None:
    """Return the place of the newest checkpoint that matches a glob, or None. An outage raises."""
    place = parse(parent)
    newest = Location(place, cluster).catalog.latest(place.path, matching)
    return None if newest is None else str(replace(place, path=newest))


def parse(spelled: AnyPlace) -> Place:
    text = os.fspath(spelled)
    place = parse_place(text)
    if place.volume is not None:
        return place
    volume, colon, path = text.partition(":")
    if colon and "/" not in volume and not os.path.lexists(text):
        raise InvalidArgument(f"write {volume}:/{path} for a volume, or ./{text} for this host")
    return Place(None, os.path.abspath(text))


def is_place(spelled: AnyPlace) -> bool:
    try:
        place = parse(spelled)
    except Error:
        return False
    return place.volume is not None or is_mounted(os.fsencode(place.path))


def destination(place: Place, cluster: AnyCluster) -> tuple[object, ...]:
    """Processes for which this is equal, and not empty, can work under one lease."""
    if place.volume is None:
        return ()
    file = shared_link(cluster).cluster
    return place.volume, place.path, file.cluster_id, file.token


class Location:
    def __init__(self, place: Place, cluster: AnyCluster) -> None:
        self.place = place
        self._cluster = cluster
        name = place.volume
        self._volume = None if name is None else shared_cluster(cluster).volume(name)
        self.catalog: Catalog = self._volume.checkpoints if self._volume else MountedCatalog()

    def join(self, rank_terms: RankTerms) -> Round:
        path = self.place.path
        joining = (
            self._volume.checkpoint_as(path, rank_terms)
            if self._volume
            else MountedCheckpoint(path, rank_terms)
        )
        return joining.__enter__()

    def coordinate(self, rank_terms: RankTerms) -> CoordinatedCheckpoint:
        assert self._volume is not None
        link = shared_link(self._cluster)
        return CoordinatedCheckpoint(
            link, self._volume.name, self.place.path, rank_terms
        ).__enter__()

    def read_many(self, paths: Sequence[str]) -> list[bytearray | Error]:
        assert self._volume is not None
        return self._volume.read_many(paths, errors="return")

    def hold(self, path: str) -> CheckpointFolder:
        if self._volume:
            return self._volume.open_directory(path)
        return LocalDirectory(path)


def create(current: Round, name: str) -> RangeFile:
    if isinstance(current, Checkpoint):
        return current.open(name, "xb")
    with LocalDirectory(str(current.dir)) as staging:
        return staging.open(name, "xb")


def write_whole(current: Round, name: str, data: bytes) -> None:
    if isinstance(current, Checkpoint):  # A small one is never open, so retention need not wait.
        current.write(name, data)
        return
    file = create(current, name)
    try:
        file.lend_ranges([(0, data)])
        file.flush()
    finally:
        file.discard()


def read_whole(folder: CheckpointFolder, name: str) -> bytearray:
    file = folder.open(name, "rb")
    try:
        data = bytearray(file.stat().st_size)
        if file.read_ranges([(0, data)]) < len(data):
            raise Corrupt(f"{quoted(name)} shrank while it was read")
        return data
    finally:
        file.close()
