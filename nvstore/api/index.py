"""The files below a directory, numbered, for programs that read them by number."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, overload

from nvstore.api import paths
from nvstore.api.link import Link
from nvstore.api.paths import AnyPath, Where
from nvstore.api.reading import Errors, Reading
from nvstore.base.errors import Error, Stale
from nvstore.fs.filesystem import FileSystem
from nvstore.fs.listing import Listing, list_tree
from nvstore.protocol.limits import ROOT_INODE


class FileIndex(Sequence[str]):
    """A sequence of paths, relative to `directory` and in byte order. It survives `fork` and
    `pickle`, and holds a few arrays however many files there are."""

    def __init__(
        self, link: Link, volume: str, directory: AnyPath, patterns: Sequence[str]
    ) -> None:
        self._link = link
        self._volume = volume
        self._prefix = posixpath.join(b"/", os.fsencode(directory), b"")
        self.directory = os.fsdecode(self._prefix.rstrip(b"/") or b"/")
        self._listing, self._identity = link.run(volume, _list, self._prefix, patterns)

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
        return self._link.run(self._volume, self._run, self._reading(numbers, errors, False))

    def prefetch(
        self, numbers: Iterable[int], *, errors: Errors = "raise"
    ) -> Callable[[], list[bytes | Error]]:
        """Begin a `read`, and return a function that waits for its result."""
        return self._link.begin(self._volume, self._run, self._reading(numbers, errors, False))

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
        return self._link.run(self._volume, self._run, self._reading(numbers, errors, True))

    def _reading(self, numbers: Iterable[int], errors: Errors, mutable: bool) -> Reading:
        listing, wanted, count = self._listing, list(numbers), len(self)
        if wanted and not 0 <= min(wanted) <= max(wanted) < count:
            wanted = list(map(range(count).__getitem__, wanted))

        def path_of(at: int) -> bytes:
            return self._prefix + listing.path(wanted[at])

        rows = list(map(listing.rows.__getitem__, wanted)) if listing.table else ()
        return Reading(len(wanted), path_of, ROOT_INODE, errors, mutable, listing.table, rows)

    async def _run(self, filesystem: FileSystem, reading: Reading) -> list[Any]:
        if _identity(filesystem) != self._identity:
            raise Stale(f"'{self._volume}' is not what had that name when it was indexed")
        await reading.run(filesystem)
        return reading.results


async def _list(
    filesystem: FileSystem, directory: bytes, patterns: Sequence[str]
) -> tuple[Listing, tuple[int, int]]:
    top = await paths.resolve(filesystem, Where(directory))
    matches = re.compile("|".join(map(fnmatch.translate, patterns))).match
    wanted = (lambda path: matches(os.fsdecode(path))) if patterns else None
    return await list_tree(filesystem.lease, top.inode, wanted), _identity(filesystem)


def _identity(filesystem: FileSystem) -> tuple[int, int]:
    return filesystem.lease.granted.volume, filesystem.lease.granted.generation
