"""What is copied, and what a copy needs of each of its two ends."""

import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from nvstore.base.units import MIB
from nvstore.protocol.limits import CONTROL_NAME, MAX_NAME_BYTES, STAGING_PREFIX

CHUNK_BYTES = 8 * MIB

Data = bytes | bytearray | memoryview
"""Once it has been handed on, it never changes."""
Chunks = Generator[Data, None, None]
LeaveOut = Callable[[str, str], None]
"""Told of a place that is not copied, and why. It raises if the copy must be complete."""


@dataclass(frozen=True, slots=True)
class ObjectEntry:
    name: str
    """Below its end. The empty name is the end itself."""
    mode: int
    size_bytes: int = 0
    mtime_ns: int = 0
    version: str = ""
    """It changes whenever the bytes may have. Empty if nothing tells."""
    owner: tuple[int, int] | None = None
    target: str = ""
    status: os.stat_result | None = None
    """Of a file, as it was listed."""
    original_version: str = ""
    original_mtime_ns: int | None = None
    """These two are what an object's metadata says of the file that it was copied from."""

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


class End(Protocol):
    """A directory, or a prefix in a bucket. Any thread may call it.

    A read gives the bytes of the entry as it was listed, or raises Stale. A write takes its name
    only when it is whole, and not at all if its chunks raise.
    """

    is_remote: bool

    def place(self, name: str = "") -> str: ...
    def below(self, name: str) -> "End": ...
    def is_empty(self) -> bool: ...
    def directories(self) -> Iterator[str]: ...
    def walk(self, leave_out: LeaveOut) -> Iterator[ObjectEntry]: ...
    def look(self, name: str) -> ObjectEntry | None: ...
    def flaw(self, name: str) -> str:
        """Return why nothing can have this name here, or nothing."""

    def read(self, entry: ObjectEntry, memory_bytes: int = CHUNK_BYTES) -> Chunks: ...
    def read_many(self, entries: Sequence[ObjectEntry]) -> list[Data | None]:
        """Read small files, with None for each that has to be read alone."""

    def make_directories(self, names: Iterable[str]) -> None:
        """Before writing into them. It makes their parents too."""

    def write(self, entry: ObjectEntry, chunks: Iterator[Data], memory_bytes: int = 0) -> None: ...
    def write_many(self, files: Sequence[tuple[ObjectEntry, Data]]) -> None: ...
    def sync(self) -> None:
        """Make the names durable in the directories that were last made."""

    def remove(self, entries: Sequence[ObjectEntry]) -> None:
        """Remove those that exist, and of directories those that are then empty."""


def path_flaw(name: str) -> str:
    """Return why a name that somebody else chose cannot be a path below a directory, or nothing."""
    parts = name.encode(errors="surrogateescape").split(b"/")
    if "\0" in name or any(part in (b"", b".", b"..") for part in parts):
        return "its name is no safe path"
    if any(part == CONTROL_NAME or part.startswith(STAGING_PREFIX) for part in parts):
        return "its name is reserved in a volume"
    too_long = max(map(len, parts)) > MAX_NAME_BYTES
    return f"a part of its name has over {MAX_NAME_BYTES} bytes" * too_long
