"""A temporary volume or directory, made only if there is room, and removed whatever happens."""

import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from nvstore import Cluster, Volume
from nvstore.api.places import Place
from nvstore.base.errors import (
    AccessDenied,
    Error,
    InvalidArgument,
    NoSpace,
    NotADirectory,
    NotFound,
    QuotaExceeded,
)
from nvstore.base.units import format_size
from nvstore.protocol.layout import Layout
from nvstore_client.bench.measures import in_threads
from nvstore_client.connection import connect, connect_for_data

_EXPIRES = "10m"
"""A volume that a client has open outlives it, so this bounds only what a killed run leaves."""


@dataclass(frozen=True, slots=True)
class NeededSpace:
    large_bytes: int
    small_bytes: int
    inodes: int


@dataclass(frozen=True, slots=True)
class Scratch:
    volume: str
    directory: str
    layout: Layout


@contextmanager
def new_volume(layout: Layout, need: NeededSpace) -> Iterator[Scratch]:
    name = _new_name()

    def remove() -> None:
        with connect() as own, suppress(NotFound, AccessDenied):
            own.delete_volume(name, now=True)

    with connect() as cluster:
        _check_pool(cluster, layout, need)
        with _finally(remove, f"volume {name}, which expires by itself"):
            copies, ec = (None, str(layout)) if layout.parity_shards else (layout.copies, None)
            try:
                cluster.create_volume(name, copies=copies, ec=ec, expires=_EXPIRES)
            except AccessDenied:
                raise AccessDenied(
                    "a token cannot create a volume; name its own, as in `nvstore bench VOLUME:/`"
                ) from None
            cluster.volume(name)  # Its lease keeps the volume from expiring between measures.
            yield Scratch(name, "", layout)


@contextmanager
def new_directory(name: str, parent: str, need: NeededSpace) -> Iterator[Scratch]:
    place = Place(name, parent) / _new_name()

    def remove() -> None:
        with connect_for_data() as own:
            if (opened := own.volume(name)).exists(place.path):
                _remove_tree(own, opened, place.path)

    with connect() as cluster:
        volume = cluster.volume(name)
        info = volume.info()
        if info.block:
            raise InvalidArgument(f"'{name}' is a block volume; name a volume of files")
        if not stat.S_ISDIR(volume.stat(parent).st_mode):
            raise NotADirectory(f"{Place(name, parent)} is not a directory")
        size_bytes = need.large_bytes + need.small_bytes
        left_bytes = info.size_bytes - info.used_bytes
        if info.size_bytes and size_bytes > left_bytes:
            raise QuotaExceeded(
                f"this run writes {format_size(size_bytes)}, and the quota of volume '{name}'"
                f" leaves {format_size(max(0, left_bytes))}; lower --size or --files"
            )
        if info.max_inodes and need.inodes > info.max_inodes - info.inodes:
            raise QuotaExceeded(
                f"this run makes {need.inodes} files and directories, and the quota of volume"
                f" '{name}' leaves {max(0, info.max_inodes - info.inodes)};"
                " lower --files or --ranks"
            )
        _check_pool(cluster, info.layout, need)
        with _finally(remove, str(place)):
            volume.makedirs(place.path)
            yield Scratch(name, place.path, info.layout)


def _new_name() -> str:
    return f"nvstore-bench-{secrets.token_hex(8)}"


def _check_pool(cluster: Cluster, layout: Layout, need: NeededSpace) -> None:
    free_bytes = sum(device.free_bytes for device in cluster.devices() if device.is_in_pool)
    stored_bytes = need.large_bytes * layout.overhead + need.small_bytes * layout.copies
    if stored_bytes > free_bytes:
        raise NoSpace(
            f"with {layout} this run takes {format_size(stored_bytes)}, and the pool has"
            f" {format_size(free_bytes)} free; lower --size or --files"
        )


@contextmanager
def _finally(remove: Callable[[], None], what: str) -> Iterator[None]:
    failure = ""
    try:
        yield
    except BaseException as error:
        failure = f"{error}; then "
        raise
    finally:
        try:
            remove()
        except Error as error:
            raise Error(f"{failure}could not remove {what}: {error}") from None
        except BaseException:  # A first signal waits for the removal. A second ends the process.
            remove()
            raise


def _remove_tree(cluster: Cluster, volume: Volume, path: str) -> None:
    files = []
    for entry in volume.scandir(path):
        if stat.S_ISDIR(entry.stat.st_mode):
            _remove_tree(cluster, volume, f"{path}/{entry.name}")
        else:
            files.append(f"{path}/{entry.name}")
    in_threads(cluster, volume.remove, files)
    volume.rmdir(path)
