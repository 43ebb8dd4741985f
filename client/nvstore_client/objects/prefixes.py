"""The objects below a prefix, as one end of a copy."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace
from typing import TYPE_CHECKING

from nvstore.base.errors import Stale
from nvstore.base.units import MIB
from nvstore_client.objects.entries import (
    CHUNK_BYTES,
    Chunks,
    Data,
    LeaveOut,
    ObjectEntry,
    path_flaw,
)
from nvstore_client.objects.urls import Url, key_flaw

if TYPE_CHECKING:
    from nvstore_client.objects.buckets import Bucket

_MAX_PARTS = 10_000
_STREAM_PART_BYTES = 32 * MIB


class Prefix:
    """Requests go to other threads, as no signal reaches the main one while it is in obstore."""

    is_remote = True

    def __init__(self, bucket: "Bucket", url: Url, requests: Executor) -> None:
        self._bucket = bucket
        self._url = url
        self._prefix = url.key and f"{url.key}/"
        self._requests = requests

    def place(self, name: str = "") -> str:
        return str(self._bucket.url / self._key(name))

    def below(self, name: str) -> "Prefix":
        return Prefix(self._bucket, self._url / name, self._requests)

    def is_empty(self) -> bool:
        return next(self._bucket.list(self._prefix, first_page=1), None) is None

    def directories(self) -> Iterator[str]:
        names = (key[len(self._prefix) :] for key in self._bucket.directories(self._prefix))
        return (name for name in names if not (path_flaw(name) or self.flaw(name)))

    def walk(self, leave_out: LeaveOut) -> Iterator[ObjectEntry]:
        """Yield only what can be a path. `a` gives way to `a/b`.

        Keys come in order, but `a.txt` lies between those two. So a file waits until a key comes
        that is past all of `a/`, and those that wait are each a prefix of the next.
        """
        waiting: list[ObjectEntry] = []
        for listed in self._bucket.list(self._prefix):
            if self._prefix and listed.name == self._url.key:  # The folder's own marker.
                continue
            entry = replace(listed, name=listed.name[len(self._prefix) :])
            if flaw := path_flaw(entry.name) or self.flaw(entry.name):
                leave_out(str(self._bucket.url / listed.name) + "/" * entry.is_directory, flaw)
                continue
            key = entry.name + "/" * entry.is_directory
            while waiting and key >= waiting[-1].name + "/":
                if not key.startswith((file := waiting.pop()).name + "/"):
                    yield file
                elif file.size_bytes or self._url.scheme == "s3":  # Else it may be a marker.
                    leave_out(self.place(file.name), "other keys need a directory of its name")
            if entry.is_directory:
                yield entry
            else:
                waiting.append(entry)
        yield from waiting

    def look(self, name: str) -> ObjectEntry | None:
        key = self._key(name)
        found = self._requests.submit(self._bucket.head, key).result() if key else None
        return found and replace(found, name=name)

    def flaw(self, name: str) -> str:
        return key_flaw(self._key(name))

    def read(self, entry: ObjectEntry, memory_bytes: int = CHUNK_BYTES) -> Chunks:
        key, ahead = self._key(entry.name), deque[Future[memoryview]]()
        try:
            for start in range(0, entry.size_bytes, CHUNK_BYTES):
                end = min(start + CHUNK_BYTES, entry.size_bytes)
                ahead.append(self._requests.submit(self._bucket.get, key, entry, start, end))
                if len(ahead) * CHUNK_BYTES >= memory_bytes:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            for request in ahead:
                request.cancel()

    def read_many(self, entries: Sequence[ObjectEntry]) -> list[Data | None]:
        def read(entry: ObjectEntry) -> Data | None:
            try:
                return self._bucket.get(self._key(entry.name), entry, 0, entry.size_bytes)
            except Stale:
                return None

        return list(self._requests.map(read, entries))

    def make_directories(self, names: Iterable[str]) -> None:
        """A bucket has none."""

    def write(self, entry: ObjectEntry, chunks: Iterator[Data], memory_bytes: int = 0) -> None:
        key, chunks = self._key(entry.name), (data for data in chunks if data)
        first = deque(itertools.islice(chunks, 2))
        if len(first) < 2:
            self.write_many([(entry, first[0] if first else b"")])
            return
        again = itertools.chain((first.popleft() for _ in range(2)), chunks)
        size_bytes = part_bytes(entry)
        self._bucket.put_parts(key, entry, again, size_bytes, max(1, memory_bytes // size_bytes))

    def write_many(self, files: Sequence[tuple[ObjectEntry, Data]]) -> None:
        list(self._requests.map(lambda one: self._bucket.put(self._key(one[0].name), *one), files))

    def sync(self) -> None:
        """An object is durable once it has its name."""

    def remove(self, entries: Sequence[ObjectEntry]) -> None:
        def remove(entry: ObjectEntry) -> None:
            if entry.size_bytes > CHUNK_BYTES:
                self._bucket.abort_uploads(self._key(entry.name))
            self._bucket.delete(self._key(entry.name))

        list(self._requests.map(remove, [entry for entry in entries if entry.is_file]))

    def _key(self, name: str) -> str:
        return self._prefix + name if name else self._url.key


def part_bytes(entry: ObjectEntry) -> int:
    """A store takes only so many parts, and each is in memory while it is sent."""
    if not entry.is_file:
        return _STREAM_PART_BYTES
    return CHUNK_BYTES * max(1, -(-entry.size_bytes // (_MAX_PARTS * CHUNK_BYTES)))
