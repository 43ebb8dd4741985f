"""The files below a directory, numbered, for programs that read them by number."""

import os
import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, overload
from weakref import WeakValueDictionary

from nvstore.api import paths, portal
from nvstore.api.link import ClusterLink
from nvstore.api.paths import AnyPath, Where
from nvstore.api.reading import Errors, Reading
from nvstore.base.errors import Error, Stale
from nvstore.fs.filesystem import FileSystem
from nvstore.fs.indexes import Guest, SnapshotIndex
from nvstore.fs.listing import Listing, list_tree
from nvstore.protocol.limits import ROOT_INODE
from nvstore.rpc.connections import Connections

_guests = WeakValueDictionary[tuple[Connections, int], Guest]()
"""By the lender's lease: a worker may read a thousand indexes, and needs one set of buffers."""


class FileIndex(Sequence[str]):
    """A sequence of paths, relative to `directory` and in byte order. It survives `fork` and
    `pickle`, and holds a few arrays however many files there are. A process that gets a snapshot's
    in either way takes no lease until it needs to ask about a file."""

    def __init__(
        self, link: ClusterLink, volume: str, directory: AnyPath, patterns: Sequence[str]
    ) -> None:
        self._link = link
        self._volume = volume
        self._prefix = posixpath.join(b"/", os.fsencode(directory), b"")
        self.directory = os.fsdecode(self._prefix.rstrip(b"/") or b"/")
        self._source, self._identity = link.run(volume, _list, self._prefix, patterns)
        self._guests: dict[Connections, Guest] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_guests": {}}

    @property
    def _listing(self) -> Listing:
        return self._source if isinstance(self._source, Listing) else self._source.listing

    def __len__(self) -> int:
        return len(self._listing)

    @overload
    def __getitem__(self, number: int) -> str: ...
    @overload
    def __getitem__(self, number: slice) -> list[str]: ...
    def __getitem__(self, number: int | slice) -> str | list[str]:
        chosen = range(len(self))[number]
        if isinstance(chosen, range):
            return [self[one] for one in chosen]
        return os.fsdecode(self._listing.path(chosen))

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._listing.find(os.fsencode(path)) >= 0

    @overload
    def read(self, numbers: Iterable[int], *, errors: Literal["raise"] = ...) -> list[bytes]: ...
    @overload
    def read(self, numbers: Iterable[int], *, errors: Errors) -> list[bytes | Error]: ...
    def read(self, numbers: Iterable[int], *, errors: Errors = "raise") -> list[Any]:
        """Like `read_many`. Of a snapshot, small files are read with no metadata request."""
        return self._read(self._reading(numbers, errors, False))

    def prefetch(
        self, numbers: Iterable[int], *, errors: Errors = "raise"
    ) -> Callable[[], list[bytes | Error]]:
        """Begin a `read`, and return a function that waits for its result."""
        reading = self._reading(numbers, errors, False)
        if self._needs_lease(reading):
            return self._link.begin(self._volume, self._run, reading)
        wait = portal.current().begin(self._run_as_guest, self._link.connections(), reading)
        return lambda: self._finish(wait())

    def read_paths(self, wanted: Sequence[bytes], errors: Errors) -> list[Any] | None:
        """Serve a `read_many` of the volume, if that saves asking for where these files lie."""
        numbers = []
        for path in wanted if self._listing.table else ():
            path = path if path.startswith(b"/") else b"/" + path
            inside = path.startswith(self._prefix)
            if not inside or (number := self._listing.find(path[len(self._prefix) :])) < 0:
                return None
            numbers.append(number)
        if not numbers:
            return None
        return self._read(self._reading(numbers, errors, True))

    def _reading(self, numbers: Iterable[int], errors: Errors, mutable: bool) -> Reading:
        listing, wanted, count = self._listing, list(numbers), len(self)
        if wanted and not 0 <= min(wanted) <= max(wanted) < count:
            wanted = list(map(range(count).__getitem__, wanted))

        def path_of(at: int) -> bytes:
            return self._prefix + listing.path(wanted[at])

        rows = list(map(listing.rows.__getitem__, wanted)) if listing.table else ()
        return Reading(len(wanted), path_of, ROOT_INODE, errors, mutable, listing.table, rows)

    def _needs_lease(self, reading: Reading) -> bool:
        return not reading.table or self._link.has_lease(self._volume)

    def _read(self, reading: Reading) -> list[Any]:
        if self._needs_lease(reading):
            return self._link.run(self._volume, self._run, reading)
        connections = self._link.connections()
        return self._finish(portal.current().run(self._run_as_guest, connections, reading))

    def _finish(self, reading: Reading) -> list[Any]:
        if reading.is_unfinished:
            return self._link.run(self._volume, self._run_the_rest, reading)
        return reading.results

    async def _run_as_guest(self, connections: Connections, reading: Reading) -> Reading:
        index = self._source
        assert isinstance(index, SnapshotIndex)
        if (guest := self._guests.get(connections)) is None:
            key, timeout_s = (connections, index.loan.lease), self._link.settings.io_timeout_s
            guest = _guests.get(key) or Guest(
                index, connections, timeout_s, portal.current().nursery
            )
            self._guests[connections] = _guests[key] = guest
        await reading.read_from_table(guest.devices())
        return reading

    async def _run(self, filesystem: FileSystem, reading: Reading) -> list[Any]:
        self._require_same_view(filesystem)
        await reading.read_from_table(filesystem.devices)
        return await self._run_the_rest(filesystem, reading)

    async def _run_the_rest(self, filesystem: FileSystem, reading: Reading) -> list[Any]:
        self._require_same_view(filesystem)
        if reading.missed and isinstance(self._source, SnapshotIndex):
            self._source.note_miss(filesystem)
        await reading.read_the_rest(filesystem)
        return reading.results

    def _require_same_view(self, filesystem: FileSystem) -> None:
        if _identity(filesystem) != self._identity:
            raise Stale(f"'{self._volume}' is not what had that name when it was indexed")


async def _list(
    filesystem: FileSystem, directory: bytes, patterns: Sequence[str]
) -> tuple[Listing | SnapshotIndex, tuple[int, int]]:
    top = (await paths.resolve(filesystem, Where(directory))).inode
    if not filesystem.frozen:
        return await list_tree(filesystem.lease.call, top, patterns), _identity(filesystem)
    await (index := SnapshotIndex(top, patterns)).open(filesystem)
    return index, _identity(filesystem)


def _identity(filesystem: FileSystem) -> tuple[int, int]:
    return filesystem.lease.granted.volume, filesystem.lease.granted.generation
