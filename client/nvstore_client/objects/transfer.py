"""Copies entries from one end to the other, in memory that grows with neither size nor number.

Entries are taken from the listing a window at a time. A job is one large file or a batch of small
ones, and starts only when the bytes that it may hold are free.

Nothing records how far a copy came. Each file appears whole or not at all, and says what it is a
copy of: a file by its time, which `Bucket._entry` makes particular to one version of an object,
and an object by its metadata. So the same command resumes, on any host.
"""

import contextlib
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial

from nvstore.base.errors import AccessDenied, Corrupt, Stale
from nvstore.base.units import MIB
from nvstore_client.objects.entries import CHUNK_BYTES, Chunks, Data, End, LeaveOut, ObjectEntry
from nvstore_client.objects.prefixes import part_bytes
from nvstore_client.progress import growing_byte_bar, waiting

_WINDOW_ENTRIES = 50_000
_MEMORY_BYTES = 96 * MIB
_FILE_MEMORY_BYTES = 48 * MIB
_JOBS = 32
_BATCHED_BYTES = MIB
_BATCH_BYTES = 16 * MIB
_BATCH_FILES = 512

Job = tuple[Callable[[], None], int]
"""The work, and the bytes that it may hold."""


class _Stopped(Exception):
    """Another job has failed, or the user has interrupted."""


@dataclass(slots=True)
class Totals:
    files: int = 0
    unchanged_files: int = 0
    size_bytes: int = 0
    """Of the files that were copied."""


@dataclass
class Transfer:
    source: End
    destination: End
    leave_out: LeaveOut
    update: bool = False
    verify: bool = False
    on_digest: Callable[[ObjectEntry, str], None] | None = None
    """Told the SHA-256 of each file, whether it had to be copied or not."""
    resumes: bool = True
    """Whether the destination may have copies already."""
    totals: Totals = field(default_factory=Totals)

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._advance: Callable[[int], None]
        self._may_have_copies = True

    def run(self, entries: Iterable[ObjectEntry]) -> None:
        """Copy files and directories that are below the source."""
        try:
            self._may_have_copies = self.resumes and not self.destination.is_empty()
        except AccessDenied:  # A key may be allowed only to write. A wrong one fails there too.
            self._may_have_copies = False
        remaining = filter(self._can_copy, entries)
        with waiting(f"Listing {self.source.place()}"):
            window = list(itertools.islice(remaining, _WINDOW_ENTRIES))
        with growing_byte_bar() as (self._advance, expect):
            while True:
                expect(sum(entry.size_bytes for entry in window))
                self.destination.make_directories(
                    one.name if one.is_directory else os.path.dirname(one.name) for one in window
                )
                self._run_jobs(self._jobs([entry for entry in window if entry.is_file]))
                self.destination.sync()
                window.clear()
                if not (window := list(itertools.islice(remaining, _WINDOW_ENTRIES))):
                    return

    def run_one(self, entry: ObjectEntry) -> None:
        """Copy the source itself, which is a file or a stream."""
        with growing_byte_bar() as (self._advance, expect):
            expect(entry.size_bytes)
            self._run_jobs([(partial(self._copy_file, entry, _MEMORY_BYTES), 0)])

    def _can_copy(self, entry: ObjectEntry) -> bool:
        flaw = "it is a symbolic link" if entry.target else self.destination.flaw(entry.name)
        if flaw:
            self.leave_out(self.source.place(entry.name), flaw)
        return not flaw

    def _jobs(self, files: list[ObjectEntry]) -> Iterator[Job]:
        batch: list[ObjectEntry] = []
        batch_bytes = 0
        large = sum(entry.size_bytes > _FILE_MEMORY_BYTES for entry in files)
        most_bytes = _FILE_MEMORY_BYTES if large > 1 else _MEMORY_BYTES
        # What is checked file by file is spread over all the jobs.
        most_files = 16 if self.verify or self._may_have_copies else _BATCH_FILES
        for entry in files:
            if entry.size_bytes > _BATCHED_BYTES:
                memory_bytes = max(min(entry.size_bytes, most_bytes), part_bytes(entry))
                yield partial(self._copy_file, entry, memory_bytes), memory_bytes
                continue
            batch.append(entry)
            batch_bytes += entry.size_bytes
            if len(batch) == most_files or batch_bytes >= _BATCH_BYTES:
                yield partial(self._copy_batch, batch), batch_bytes
                batch, batch_bytes = [], 0
        if batch:
            yield partial(self._copy_batch, batch), batch_bytes

    def _run_jobs(self, jobs: Iterable[Job]) -> None:
        """In threads, even for one job: a signal must not strike within obstore's clean-up."""
        running: dict[Future[None], int] = {}

        def finish_some() -> None:
            for job in wait(running, return_when=FIRST_COMPLETED).done:
                del running[job]
                job.result()

        with ThreadPoolExecutor(_JOBS) as pool:
            try:
                for work, memory_bytes in jobs:
                    while running and (
                        len(running) == _JOBS
                        or sum(running.values()) + memory_bytes > _MEMORY_BYTES
                    ):
                        finish_some()
                    running[pool.submit(work)] = memory_bytes
                while running:
                    finish_some()
            except BaseException:
                self._stopping.set()
                raise

    def _copy_batch(self, batch: list[ObjectEntry]) -> None:
        batch = [entry for entry in batch if not self._skips(entry, CHUNK_BYTES)]
        self._check()
        found = list(zip(batch, self.source.read_many(batch) if batch else (), strict=True))
        files = [(entry, data) for entry, data in found if data is not None]
        self._check()
        self.destination.write_many(files)
        for entry, data in files:
            self._advance(len(data))
            digest = hashlib.sha256(data).hexdigest() if self.on_digest else ""
            with self._leaving_out_if_changed(entry):
                self._finish(entry, len(data), digest, CHUNK_BYTES)
        for entry in (entry for entry, data in found if data is None):
            self._copy_file(entry, CHUNK_BYTES)

    def _copy_file(self, entry: ObjectEntry, memory_bytes: int) -> None:
        if self._skips(entry, memory_bytes):
            return
        if self.source.is_remote and self.destination.is_remote:
            memory_bytes //= 2
        state, size_bytes = hashlib.sha256(), 0

        def watched(chunks: Chunks) -> Iterator[Data]:
            nonlocal size_bytes
            for data in chunks:
                self._check()
                if self.on_digest or (self.verify and not entry.is_file):
                    state.update(data)
                size_bytes += len(data)
                self._advance(len(data))
                yield data

        with self._leaving_out_if_changed(entry):
            with contextlib.closing(self.source.read(entry, memory_bytes)) as chunks:
                self.destination.write(entry, watched(chunks), memory_bytes)
            self._finish(entry, size_bytes, state.hexdigest(), memory_bytes)

    def _finish(self, entry: ObjectEntry, size_bytes: int, digest: str, memory_bytes: int) -> None:
        if self.verify:
            # The source is read again, as the bytes may have been damaged on their way from it.
            wanted = self._digest(self.source, entry, memory_bytes) if entry.is_file else digest
            copy = self.destination.look(entry.name)
            if not copy or self._digest(self.destination, copy, memory_bytes) != wanted:
                self.destination.remove([copy] if copy else [])  # Or it would pass for whole.
                place = self.destination.place(entry.name)
                raise Corrupt(f"{place} differed from its source, and is removed; copy it again")
        if self.on_digest:
            self.on_digest(entry, digest)
        with self._lock:
            self.totals.files += 1
            self.totals.size_bytes += size_bytes

    def _skips(self, entry: ObjectEntry, memory_bytes: int) -> bool:
        if not (self._may_have_copies and entry.version):
            return False
        self._check()
        try:
            if not (copy := self.destination.look(entry.name)) or not self._is_copy(copy, entry):
                return False
            if self.verify or self.on_digest:
                digest = self._digest(self.source, entry, memory_bytes)
            if self.verify and self._digest(self.destination, copy, memory_bytes) != digest:
                return False
        except (AccessDenied, Stale):
            return False
        if self.on_digest:
            self.on_digest(entry, digest)
        self._advance(entry.size_bytes)
        with self._lock:
            self.totals.files += 1
            self.totals.unchanged_files += 1
        return True

    def _is_copy(self, copy: ObjectEntry, entry: ObjectEntry) -> bool:
        if not copy.is_file or copy.size_bytes != entry.size_bytes:
            return False
        if copy.mtime_ns == entry.mtime_ns or copy.original_version == entry.version.strip('"'):
            return True
        if self.update and not self.destination.is_remote:  # The object may be the file's copy.
            now = self.source.look(entry.name)
            return now is not None and now.original_mtime_ns == copy.mtime_ns
        return self.update and copy.original_mtime_ns == entry.mtime_ns

    def _digest(self, end: End, entry: ObjectEntry, memory_bytes: int) -> str:
        state = hashlib.sha256()
        with contextlib.closing(end.read(entry, memory_bytes)) as chunks:
            for data in chunks:
                self._check()
                state.update(data)
        return state.hexdigest()

    @contextlib.contextmanager
    def _leaving_out_if_changed(self, entry: ObjectEntry) -> Iterator[None]:
        try:
            yield
        except Stale as error:
            with self._lock:
                self.leave_out(self.source.place(entry.name), str(error))

    def _check(self) -> None:
        if self._stopping.is_set():
            raise _Stopped
