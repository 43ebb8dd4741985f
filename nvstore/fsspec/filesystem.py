"""The calls of an fsspec file system, on volumes."""

import errno
import io
import os
import posixpath
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from glob import has_magic
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.core import get_compression

from nvstore.api.cluster import Cluster
from nvstore.api.shared import AnyCluster, shared_cluster
from nvstore.api.volume import Volume
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import (
    AccessDenied,
    AlreadyExists,
    Corrupt,
    Error,
    InvalidArgument,
    IsADirectory,
    NotADirectory,
    NotFound,
    NotPermitted,
)
from nvstore.base.text import quoted
from nvstore.base.units import parse_duration, parse_size
from nvstore.fs.settings import DEFAULT_BUFFER_BYTES, DEFAULT_CONNECT_TIMEOUT_S, Settings
from nvstore.fsspec import transactions
from nvstore.fsspec.blocks import BlockReader
from nvstore.fsspec.files import Compressing, DraftWriter, LineReader, TextWriter, replacing_local
from nvstore.fsspec.transactions import DraftTransaction
from nvstore.fsspec.trees import COPY_BYTES, carry, remove_tree
from nvstore.protocol.limits import DEFAULT_IO_TIMEOUT_S

Info = dict[str, Any]
Bound = int | None

_ABSENT = (NotFound, NotADirectory)
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
_DRAFT_MODES = {"wb", "xb", "w+b", "x+b"}
_VOLUME_NAME_LIFE_S = 1.0
"""A name can pass to another volume. Asking at every call would double the small ones' cost."""


class _Instances(type(AbstractFileSystem)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **options: Any) -> Any:
        # Each copy of a Cluster has leases of its own, which fsspec's cache would keep for ever.
        if any(isinstance(value, Cluster) for value in (*args, *options.values())):
            options["skip_instance_cache"] = True
        return super().__call__(*args, **options)


class NvstoreFileSystem(AbstractFileSystem, metaclass=_Instances):
    """Paths are `VOLUME[@SNAPSHOT]/path`, and the root lists the volumes.

    The options are those of `nvstore.connect`. `cluster` may also be a Cluster, which brings its
    own timeouts. An outage always raises: it never passes for a missing file.
    """

    protocol = "nvstore"

    def __init__(
        self,
        cluster: AnyCluster = None,
        *,
        io_timeout: float | str = DEFAULT_IO_TIMEOUT_S,
        connect_timeout: float | str = DEFAULT_CONNECT_TIMEOUT_S,
        buffer: int | str = DEFAULT_BUFFER_BYTES,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(cluster, Cluster | str | os.PathLike | None):
            raise InvalidArgument("`cluster` must be the path of a cluster file, or a Cluster")
        if cluster and not isinstance(cluster, Cluster):
            cluster = os.path.abspath(cluster)
        self._cluster = cluster
        self._settings = Settings(
            parse_duration(io_timeout), parse_duration(connect_timeout), parse_size(buffer)
        )
        self._volumes: dict[str, tuple[Volume, float]] = {}

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        stripped = super()._strip_protocol(path)
        return stripped.lstrip("/") if isinstance(stripped, str) else stripped

    def info(self, path: str, **_: Any) -> Info:
        if not (path := self._strip_protocol(path)):
            return _top("")
        volume, inner = self._locate(path)
        own = volume.lstat(inner)
        if stat.S_ISLNK(own.st_mode):
            return _info(path, volume.stat(inner)) | {"islink": True}
        return _info(path, own)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Info] | list[str]:
        found = self._list(self._strip_protocol(path))
        return found if detail else [info["name"] for info in found]

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        **options: Any,
    ) -> Iterator[Any]:
        """By default only what has vanished is left out, so that `glob` and `find` are complete."""
        yield from super().walk(path, maxdepth, topdown, on_error or _unless_absent, **options)

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **options: Any,
    ) -> Any:
        # A recursive copy asks this of every file that its pattern matches.
        try:
            top = self.info(path)
        except _ABSENT:
            return {} if detail else []
        if top["type"] != "directory":
            return {top["name"]: top} if detail else [top["name"]]
        found = {top["name"]: top} if withdirs and top["name"] else {}
        for _, directories, files in self.walk(path, maxdepth, detail=True, **options):
            listed = (directories | files if withdirs else files).values()
            found.update((info["name"], info) for info in listed)
        return dict(sorted(found.items())) if detail else sorted(found)

    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def modified(self, path: str) -> datetime:
        volume, inner = self._locate(path)
        return datetime.fromtimestamp(volume.stat(inner).st_mtime, UTC)

    def touch(self, path: str, truncate: bool = True, **_: Any) -> None:
        if truncate or not self.exists(path):
            return self.pipe_file(path, b"")
        volume, inner = self._locate(path)
        return volume.utime(inner, ns=(time.time_ns(), time.time_ns()))

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        if not create_parents:
            self.info(self._parent(path))
        self.makedirs(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if (found := self._type(path)) is None:
            volume, inner = self._locate(path)
            volume.makedirs(inner)
        elif not exist_ok or found != "directory":
            raise AlreadyExists(f"{quoted(path)} already exists")

    def rmdir(self, path: str) -> None:
        volume, inner = self._locate_entry(path)
        volume.rmdir(inner)

    def rm_file(self, path: str) -> None:
        volume, inner = self._locate_entry(path)
        volume.remove(inner)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        """It never follows a symbolic link, and never removes a volume."""
        entries = [self._locate_entry(one) for one in self.expand_path(path, maxdepth=maxdepth)]
        for volume, inner in reversed(entries):
            if recursive and stat.S_ISDIR(volume.lstat(inner).st_mode):
                remove_tree(volume, inner, maxdepth)
            else:
                volume.remove(inner)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """Rename each source atomically, as `mv` does. Between volumes, copy and then remove."""
        if maxdepth is not None:
            raise InvalidArgument("a directory moves whole; leave out maxdepth")
        for source, target in self._moves(path1, path2):
            (origin, old), (volume, new) = self._locate_entry(source), self._locate_entry(target)
            moved = origin.lstat(old)
            self.makedirs(self._parent(target), exist_ok=True)
            if origin.name == volume.name:
                volume.rename(old, new)
            elif stat.S_ISDIR(moved.st_mode) and not recursive:
                raise IsADirectory(f"pass recursive=True to move {quoted(source)} between volumes")
            else:
                carry(origin, old, volume, new)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        """Within a volume, the copy shares the original's extents, and no data moves."""
        (origin, old), within = self._locate(path1), self._locate(path2)[0].name
        try:
            source = origin.open(old)
        except IsADirectory:
            return self.makedirs(path2, exist_ok=True)
        with source, self.open(path2, "wb") as draft:
            if origin.name == within:
                draft.file.copy_ranges(source, [(0, 0, source.stat().st_size)])
            else:
                shutil.copyfileobj(source, draft, COPY_BYTES)
        return None

    def get_file(self, rpath: str, lpath: Any = None, *args: Any, **options: Any) -> None:
        """A download takes its name when whole, since fsspec's caches trust any file there."""
        if not isinstance(lpath, str | os.PathLike) or options.get("outfile") or self.isdir(rpath):
            super().get_file(rpath, lpath, *args, **options)
            return
        with replacing_local(os.fspath(lpath)) as draft:
            super().get_file(rpath, draft, *args, **options)

    def cat_file(self, path: str, start: Bound = None, end: Bound = None, **_: Any) -> bytes:
        if start is None and end is None:
            volume, inner = self._locate(path)
            return volume.read(inner)
        return self._read_slices(path, [slice(start, end)])[0]

    def cat_ranges(
        self,
        paths: list[str],
        starts: Bound | Iterable[Bound],
        ends: Bound | Iterable[Bound],
        max_gap: int | None = None,
        on_error: str = "return",
        **_: Any,
    ) -> list[bytes | Error]:
        if not isinstance(paths, list):
            raise TypeError("cat_ranges takes a list of paths; use cat_file for one")
        bounds = [list(b) if isinstance(b, Iterable) else [b] * len(paths) for b in (starts, ends)]
        if any(len(listed) != len(paths) for listed in bounds):
            raise InvalidArgument("give one start and one end for each path")
        by_path: dict[str, dict[int, slice]] = defaultdict(dict)
        for index, (path, start, end) in enumerate(zip(paths, *bounds, strict=True)):
            by_path[path][index] = slice(start, end)
        found: dict[int, bytes | Error] = {}
        for path, wanted in by_path.items():
            try:
                found.update(zip(wanted, self._read_slices(path, wanted.values()), strict=True))
            except Error as error:
                if on_error != "return":
                    raise
                found.update(dict.fromkeys(wanted, error))
        return [found[index] for index in range(len(paths))]

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        if options.keys() & {"start", "end"}:
            return super().cat(path, recursive, on_error, **options)
        paths = self.expand_path(path, recursive=recursive, **options)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(path)
        found: dict[str, bytes | Error] = {}
        for name, group in _by_volume(paths).items():
            results: Sequence[bytearray | Error]
            try:
                results = self._volume(name).read_many(group.values(), errors="return")
            except Error as error:
                results = [error] * len(group)
            for one, result in zip(group, results, strict=True):
                if recursive and isinstance(result, IsADirectory):
                    continue
                if isinstance(result, Error) and on_error == "raise":
                    raise result
                if not isinstance(result, Error):
                    found[one] = bytes(result)
                elif on_error == "return":
                    found[one] = result
        return found

    def pipe_file(self, path: str, value: Any, mode: str = "overwrite", **_: Any) -> None:
        if mode not in ("overwrite", "create"):
            raise InvalidArgument(f"{quoted(mode)} is not a mode; write 'overwrite' or 'create'")
        if mode == "create" or transactions.current(self):
            with self.open(path, "xb" if mode == "create" else "wb") as file:
                file.write(value)
        else:
            volume, inner = self._locate_file(path)
            volume.write(inner, value)

    def pipe(self, path: Any, value: Any = None, **options: Any) -> None:
        if not isinstance(path, dict) or options or transactions.current(self):
            super().pipe(path, value, **options)
            return
        values = {self._strip_protocol(one): data for one, data in path.items()}
        for name, group in _by_volume(values).items():
            self._volume(name).write_many((inner, values[one]) for one, inner in group.items())

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        path = self._strip_protocol(path)
        if "b" not in mode:
            text = {name: options.pop(name, None) for name in ("encoding", "errors", "newline")}
            mode = mode.replace("t", "") + "b"
            file = self.open(path, mode, compression=compression, **options)
            return (TextWriter if mode in _DRAFT_MODES else io.TextIOWrapper)(file, **text)
        codec, autocommit = get_compression(path, compression), options.get("autocommit")
        transaction = None if autocommit or mode == "rb" else transactions.current(self)
        file = self._open_file(path, mode, autocommit is not False, transaction)
        if codec is None:
            return file
        return compr[codec](file, mode="r") if "r" in mode else Compressing(file, codec)

    @property
    def transaction(self) -> DraftTransaction:
        """The one that the calling thread or task is in, or else a new one."""
        return transactions.current(self) or DraftTransaction(self)

    def start_transaction(self) -> DraftTransaction:
        (transaction := self.transaction).start()
        return transaction

    def end_transaction(self) -> None:
        if (transaction := transactions.current(self)) is None:
            raise InvalidArgument("this thread or task has started no transaction")
        transaction.complete()

    def cluster_file(self) -> ClusterFile:
        if isinstance(self._cluster, Cluster):
            return self._cluster._file
        return ClusterFile.load(self._cluster)

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool = True,
        **options: Any,
    ) -> Any:
        """Only fsspec's caches call this. With `autocommit` off, they have a transaction."""
        if mode == "rb" and options.get("cache_type") == "none":
            volume, inner = self._locate_file(path)
            return BlockReader(self, path, volume.open(inner), block_size, options.get("size"))
        transaction = transactions.current(self) if autocommit and mode != "rb" else None
        return self._open_file(path, mode, autocommit, transaction)

    def _open_file(
        self, path: str, mode: str, autocommit: bool, transaction: DraftTransaction | None
    ) -> Any:
        volume, inner = self._locate_file(path)
        if (mode := mode.replace("b+", "+b")) == "rb":
            return LineReader(self, path, volume.open(inner))
        if mode in _DRAFT_MODES:
            draft = DraftWriter(volume, inner, mode, autocommit and transaction is None)
            if transaction:
                transaction.files.append(draft)
            return draft
        if transaction or not autocommit:
            raise InvalidArgument(f"a transaction cannot undo mode {quoted(mode)}; use 'wb'")
        return volume.open(inner, mode)

    def _volume(self, name: str) -> Volume:
        if not name:
            raise InvalidArgument("the path names no volume; write nvstore://VOLUME/path")
        known = self._volumes.get(name)
        if known is None or time.monotonic() > known[1]:
            volume = shared_cluster(self._cluster, self._settings).volume(name)
            known = self._volumes[name] = (volume, time.monotonic() + _VOLUME_NAME_LIFE_S)
        return known[0]

    def _locate(self, path: str) -> tuple[Volume, str]:
        name, inner = _split(self._strip_protocol(path))
        return self._volume(name), inner

    def _locate_file(self, path: str) -> tuple[Volume, str]:
        volume, inner = self._locate(path)
        if inner == "/":
            raise IsADirectory(f"{quoted(path)} is a volume; write nvstore://{volume.name}/NAME")
        return volume, inner

    def _locate_entry(self, path: str) -> tuple[Volume, str]:
        volume, inner = self._locate(path)
        if inner == "/":
            raise NotPermitted(f"{quoted(path)} is a volume; use `nvstore volume` to change it")
        if posixpath.basename(inner) in (".", ".."):
            raise InvalidArgument(f"{quoted(path)} does not end in a name")
        return volume, inner

    def _type(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except _ABSENT:
            return None

    def _list(self, path: str) -> list[Info]:
        if not path:
            volumes = shared_cluster(self._cluster, self._settings).volumes()
            return [_top(volume.name) for volume in volumes]
        volume, inner = self._locate(path)
        try:
            found = [_info(f"{path}/{entry.name}", entry.stat) for entry in volume.scandir(inner)]
        except NotADirectory:
            return [self.info(path)]
        return [self._through_link(info) if info["islink"] else info for info in found]

    def _through_link(self, link: Info) -> Info:
        """A link to a directory stays a link, so that no walk goes round in a circle."""
        try:
            target = self.info(link["name"])
        except Error as error:
            if not isinstance(error, (*_ABSENT, AccessDenied)) and error.errno != errno.ELOOP:
                raise
            return link
        return target if target["type"] == "file" else link

    def _moves(self, sources: Any, target: Any) -> list[tuple[str, str]]:
        if isinstance(target, list):
            if not isinstance(sources, list) or len(sources) != len(target):
                raise InvalidArgument("give one destination, or one for each source")
            return list(zip(*map(self._strip_protocol, (sources, target)), strict=True))
        into = os.fspath(target).endswith("/") or self.isdir(target)
        several = isinstance(sources, list) or has_magic(os.fspath(sources))
        paths, target = self.expand_path(sources), self._strip_protocol(target)
        if paths == [target] or not (into or several):
            return [(paths[0], target)]
        moves = [(path, f"{target}/{posixpath.basename(path)}") for path in paths]
        if len({new for _, new in moves}) < len(moves):
            raise InvalidArgument(f"two sources would take the same name in {quoted(target)}")
        return moves

    def _read_slices(self, path: str, slices: Iterable[slice]) -> list[bytes]:
        volume, inner = self._locate(path)
        with volume.open(inner) as file:
            whole = range(file.stat().st_size)
            wanted = [(whole[part].start, bytearray(len(whole[part]))) for part in slices]
            if file.read_ranges(wanted) < sum(len(data) for _, data in wanted):
                raise Corrupt(f"{quoted(path)} shrank while it was read")
        return [bytes(data) for _, data in wanted]


def _split(path: str) -> tuple[str, str]:
    name, _, inner = path.partition("/")
    return name, f"/{inner}"


def _by_volume(paths: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each volume's name, map the paths in it to their spelling within the volume."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        name, inner = _split(path)
        groups[name][path] = inner
    return groups


def _unless_absent(error: OSError) -> None:
    if not isinstance(error, _ABSENT):
        raise error


def _top(name: str) -> Info:
    return {"name": name, "size": 0, "type": "directory"}


def _info(name: str, found: os.stat_result) -> Info:
    return {
        "name": name,
        "size": 0 if stat.S_ISDIR(found.st_mode) else found.st_size,
        "type": _TYPES.get(stat.S_IFMT(found.st_mode), "other"),
        "islink": stat.S_ISLNK(found.st_mode),
        "mtime": found.st_mtime,
        "mode": found.st_mode,
        "uid": found.st_uid,
        "gid": found.st_gid,
        "ino": found.st_ino,
    }
