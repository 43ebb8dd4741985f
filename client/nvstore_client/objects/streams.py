"""A pipe, a device or an inherited descriptor, as one end of a copy of one object."""

import os
import select
import stat
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from io import FileIO

from nvstore.api.places import Place
from nvstore.base.errors import NotPermitted
from nvstore_client.copy.contents import is_ready, write_all
from nvstore_client.copy.links import descriptor_behind
from nvstore_client.copy.trees import LocalTree
from nvstore_client.objects.entries import CHUNK_BYTES, Chunks, Data, ObjectEntry
from nvstore_client.objects.folders import Folder


class StreamFolder(Folder):
    def __init__(self, place: Place, workers: Executor) -> None:
        super().__init__(LocalTree(), place, workers)
        self.may_be_empty: Callable[[], bool] = lambda: True

    def look(self, name: str) -> ObjectEntry:
        return ObjectEntry(name, stat.S_IFIFO, mtime_ns=time.time_ns())

    def read(self, entry: ObjectEntry, memory_bytes: int = CHUNK_BYTES) -> Chunks:
        with self._naming("read", entry), self._opened("rb") as file:
            chunk, filled, gave = bytearray(CHUNK_BYTES), 0, False
            while True:
                if not is_ready(file, select.POLLIN):
                    yield b""  # So that a copy from a silent pipe can be stopped.
                elif (count := file.readinto(memoryview(chunk)[filled:])) == 0:
                    break
                elif (filled := filled + (count or 0)) == CHUNK_BYTES:
                    yield bytes(chunk)
                    filled, gave = 0, True
            if not (filled or gave or self.may_be_empty()):
                raise NotPermitted(
                    "the pipe gave nothing, as when its command fails; pass --yes to empty the copy"
                )
            yield bytes(chunk[:filled])

    def write(self, entry: ObjectEntry, chunks: Iterator[Data], memory_bytes: int = 0) -> None:
        with self._opened("wb") as file:
            for data in chunks:
                write_all(file, memoryview(data))

    def _opened(self, mode: str) -> FileIO:
        """A descriptor is not opened anew, which would forget `>>` and the position."""
        number = descriptor_behind(self._place)
        return FileIO(self._place.path if number is None else os.dup(number), mode)
