"""What `nvstore bench` times. Each measure has a new connection, so that no cache flatters it."""

import os
import random
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from nvstore import Cluster, File, Volume
from nvstore.api.ranges import READS_AT_ONCE
from nvstore.base.errors import Corrupt
from nvstore.base.units import KIB, MIB
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore_client.connection import connect_for_data

T = TypeVar("T")
Advance = Callable[[int], None]

BLOCK_BYTES = 4 * KIB
MAX_SMALL_FILE_BYTES = EXTENT_BYTES
DEPTH = 32

_CHUNK_BYTES = 64 * MIB
_BATCH_FILES = 256
_BATCH_READS = 256
_DIRECTORY_FILES = 1000
_PERIOD_BYTES = EXTENT_BYTES + 15
"""A prime, so that bytes from another block, extent or file differ from those expected."""


@dataclass(frozen=True, slots=True)
class Plan:
    size_bytes: int
    files: int
    file_bytes: int
    reads: int
    ranks: int

    @property
    def directories(self) -> int:
        return -(-self.files // _DIRECTORY_FILES)


@dataclass(frozen=True, slots=True)
class Result:
    measure: str
    size_bytes: int
    operations: int
    """Files or reads, where their rate is of interest."""
    seconds: float


class RandomContents:
    """An endless stream of random bytes in little memory. Each file holds a stretch of it."""

    def __init__(self) -> None:
        self._twice = os.urandom(_PERIOD_BYTES) * 2

    def at(self, position: int, size_bytes: int) -> memoryview:
        """Return up to an extent's worth."""
        start = position % _PERIOD_BYTES
        return memoryview(self._twice)[start : start + min(size_bytes, EXTENT_BYTES)]

    def check(
        self, path: str, position: int, size_bytes: int, found: bytearray | memoryview
    ) -> None:
        view = memoryview(found)
        if len(view) != size_bytes or not all(
            self._twice.startswith(view[at : at + EXTENT_BYTES], (position + at) % _PERIOD_BYTES)
            for at in range(0, size_bytes, EXTENT_BYTES)
        ):
            raise Corrupt(f"{path} does not read back as it was written; run `nvstore scrub`")


class Bench:
    """Creates files only in `directory`, and leaves them there."""

    def __init__(self, volume: str, directory: str, plan: Plan, advance: Advance) -> None:
        self._volume = volume
        self._directory = directory
        self._plan = plan
        self._advance = advance
        self._contents = RandomContents()
        self._large = f"{directory}/large"

    def write_large(self) -> Result:
        with self._connected() as (_, volume):
            started = time.perf_counter()
            with volume.open(self._large, "xb") as file:
                self._fill(file, 0, self._plan.size_bytes)
            return Result("large-write", self._plan.size_bytes, 0, time.perf_counter() - started)

    def read_large(self) -> Result:
        seconds = self._read_through({self._large: range(self._plan.size_bytes)})
        return Result("large-read", self._plan.size_bytes, 0, seconds)

    def read_at_random(self) -> Result:
        reads, readers = self._plan.reads, DEPTH // READS_AT_ONCE
        blocks = range(0, self._plan.size_bytes - BLOCK_BYTES + 1, BLOCK_BYTES)

        def read(share: range) -> None:
            with volume.open(self._large) as file:
                for batch in _batches(share, _BATCH_READS):
                    offsets = random.choices(blocks, k=len(batch))
                    wanted = [(offset, bytearray(BLOCK_BYTES)) for offset in offsets]
                    file.read_ranges(wanted)
                    for offset, data in wanted:
                        self._contents.check(self._large, offset, BLOCK_BYTES, data)
                    self._advance(len(batch) * BLOCK_BYTES)

        with self._connected() as (cluster, volume):
            started = time.perf_counter()
            in_threads(cluster, read, _shares(reads, readers), readers)
            return Result("random-read", reads * BLOCK_BYTES, reads, time.perf_counter() - started)

    def write_small(self) -> Result:
        files, each = self._plan.files, self._plan.file_bytes
        with self._connected() as (_, volume):
            started = time.perf_counter()
            for batch in self._file_batches(range(files)):
                contents = {self._small(n): self._contents.at(n * each, each) for n in batch}
                volume.write_many(contents)
                self._advance(len(batch) * each)
            return Result("small-write", files * each, files, time.perf_counter() - started)

    def read_small(self) -> Result:
        files, each, seconds = self._plan.files, self._plan.file_bytes, 0.0
        with self._connected() as (_, volume):
            for batch in self._file_batches(random.sample(range(files), files)):
                paths = [self._small(number) for number in batch]
                started = time.perf_counter()
                found = volume.read_many(paths)
                seconds += time.perf_counter() - started
                for number, path, data in zip(batch, paths, found, strict=True):
                    self._contents.check(path, number * each, each, data)
                self._advance(len(batch) * each)
        return Result("small-read", files * each, files, seconds)

    def save_checkpoint(self) -> Result:
        ranks, attempt = self._plan.ranks, secrets.token_hex(8)
        shares = _shares(self._plan.size_bytes, ranks)

        def save(rank: int) -> None:
            path = f"{self._directory}/checkpoint"
            with (
                volume.checkpoint(
                    path, rank=rank, world_size=ranks, attempt=attempt, timeout="1d"
                ) as checkpoint,
                checkpoint.open(f"rank{rank}", "xb") as file,
            ):
                self._fill(file, shares[rank].start, len(shares[rank]))

        with self._connected() as (cluster, volume):
            started = time.perf_counter()
            in_threads(cluster, save, range(ranks), ranks)
            seconds = time.perf_counter() - started
        return Result("checkpoint-save", self._plan.size_bytes, 0, seconds)

    def load_checkpoint(self) -> Result:
        shares = enumerate(_shares(self._plan.size_bytes, self._plan.ranks))
        files = {f"{self._directory}/checkpoint/rank{rank}": share for rank, share in shares}
        return Result("checkpoint-load", self._plan.size_bytes, 0, self._read_through(files))

    @contextmanager
    def _connected(self) -> Iterator[tuple[Cluster, Volume]]:
        with connect_for_data() as cluster:
            yield cluster, cluster.volume(self._volume)

    def _fill(self, file: File, position: int, size_bytes: int) -> None:
        for offset in range(0, size_bytes, EXTENT_BYTES):
            data = self._contents.at(position + offset, size_bytes - offset)
            file.lend_ranges([(offset, data)])
            self._advance(len(data))

    def _read_through(self, files: Mapping[str, range]) -> float:
        """Read each file, given its stretch of the contents. Return the time, less comparing."""
        buffer = memoryview(bytearray(min(_CHUNK_BYTES, self._plan.size_bytes)))
        with self._connected() as (_, volume):
            started = time.perf_counter()
            for path, stretch in files.items():
                with volume.open(path) as file:
                    for chunk in _batches(stretch, len(buffer)):
                        count = file.readinto(buffer[: len(chunk)])
                        paused = time.perf_counter()
                        self._contents.check(path, chunk[0], len(chunk), buffer[:count])
                        self._advance(count)
                        started += time.perf_counter() - paused
            return time.perf_counter() - started

    def _small(self, number: int) -> str:
        return f"{self._directory}/small{number // _DIRECTORY_FILES}/{number}"

    def _file_batches(self, numbers: Sequence[int]) -> Iterator[Sequence[int]]:
        return _batches(numbers, min(_BATCH_FILES, _CHUNK_BYTES // self._plan.file_bytes))


def in_threads(
    cluster: Cluster, work: Callable[[T], object], items: Iterable[T], threads: int = DEPTH
) -> None:
    """At a failure or a signal, close the connection, which ends the calls of every thread."""
    with ThreadPoolExecutor(threads) as pool:
        try:
            for done in as_completed([pool.submit(work, item) for item in items]):
                done.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            cluster.close()
            raise


def _batches(numbers: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (numbers[start : start + size] for start in range(0, len(numbers), size))


def _shares(total: int, parts: int) -> list[range]:
    return [range(total * part // parts, total * (part + 1) // parts) for part in range(parts)]
