"""A metadata backup: an SQLite file, then a trailer that shows it to be whole."""

import hashlib
import os
import struct
from pathlib import Path
from typing import BinaryIO

from nvstore.base.errors import Corrupt, IncompatibleVersion
from nvstore.base.text import printable
from nvstore.base.units import MIB

VERSION = 1

_MAGIC = b"NVSTORE-BACKUP"
_TRAILER = struct.Struct("<14sH32s")


def seal(path: Path) -> None:
    with path.open("r+b") as file:
        digest = _digest(file, os.fstat(file.fileno()).st_size, None)
        file.write(_TRAILER.pack(_MAGIC, VERSION, digest))
        file.flush()
        os.fsync(file.fileno())


def verify(path: Path, database: BinaryIO | None = None) -> None:
    """Raise unless the backup is whole. Meanwhile write its SQLite file to `database`."""
    with path.open("rb") as file:
        size_bytes = file.seek(max(0, os.fstat(file.fileno()).st_size - _TRAILER.size))
        magic, version, digest = _TRAILER.unpack(file.read().ljust(_TRAILER.size))
        if magic != _MAGIC:
            raise Corrupt(f"{printable(path)} is cut short, or not from `nvstore meta backup`")
        if version > VERSION:
            raise IncompatibleVersion(f"{printable(path)} is of a newer release; upgrade nvstore")
        file.seek(0)
        if _digest(file, size_bytes, database) != digest:
            raise Corrupt(f"{printable(path)} is damaged; use another backup")


def _digest(file: BinaryIO, size_bytes: int, copy: BinaryIO | None) -> bytes:
    digest = hashlib.sha256()
    while chunk := file.read(min(MIB, size_bytes)):
        size_bytes -= len(chunk)
        digest.update(chunk)
        if copy is not None:
            copy.write(chunk)
    return digest.digest()
