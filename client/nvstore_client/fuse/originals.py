"""Copies of the pages that the kernel holds for shared mappings, as this mount last saw them.

Remembering only which extents a page came from would take no room. But those are collected
seconds after another node overwrites them, which is just when they are needed. So the bytes are
kept: the first few MiB in memory, and the rest in a nameless file on the local disk, where they
are page cache like the mapping itself, and can be reclaimed like it.

The kernel never says that it has dropped a page. A copy can therefore go only after the kernel has
been told to drop its page: see `overflow`.
"""

import contextlib
import itertools
import logging
import mmap
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from nvstore.base.buffers import Bytes
from nvstore.base.units import MIB

log = logging.getLogger(__name__)

PAGE_BYTES = mmap.PAGESIZE
CHUNK_BYTES = MIB

_MEMORY_BYTES = 8 * MIB
"""Twice this is the limit, for when the disk takes no more."""
_MOST_SLOTS = 1 << 17
_DROPPED_AT_ONCE = 4
_ALL_PAGES = (1 << CHUNK_BYTES // PAGE_BYTES) - 1


@dataclass(slots=True, eq=False)
class OriginalChunk:
    inode: int
    offset: int
    in_memory: dict[int, bytes] = field(default_factory=dict)
    """By the page's number in the chunk."""
    slot: int | None = None
    on_disk: int = 0
    """A bit for each page."""
    leaving: int = 0
    """The pages that the kernel is being told to drop, and has not been served since."""


class Originals:
    def __init__(self) -> None:
        """Call before mounting: afterwards the directory could be in this very mount."""
        self._files: dict[int, dict[int, OriginalChunk]] = {}
        self._in_memory: dict[OriginalChunk, None] = {}
        self._on_disk: dict[OriginalChunk, None] = {}
        """Both are in order of last use."""
        self._memory_pages = 0
        self._free_slots: list[int] = []
        self._most_slots = 0
        self._disk: IO[bytes]
        directory = os.environ.get("TMPDIR") or "/var/tmp"
        try:
            self._disk = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
            space = os.statvfs(self._disk.fileno())
        except OSError as error:
            log.warning("large writable mappings will be slow: %s: %s", directory, error.strerror)
            return
        # The kernel cannot hold more pages than there is memory.
        most_bytes = min(space.f_bavail * space.f_frsize // 2, _host_memory_bytes())
        self._most_slots = min(most_bytes // CHUNK_BYTES, _MOST_SLOTS)

    def __contains__(self, inode: int) -> bool:
        return inode in self._files

    @property
    def is_full(self) -> bool:
        return self._memory_pages * PAGE_BYTES > 2 * _MEMORY_BYTES

    def get(self, inode: int, offset: int) -> bytes | None:
        """Return the page that starts there."""
        number = offset % CHUNK_BYTES // PAGE_BYTES
        chunk = self._files.get(inode, {}).get(offset - offset % CHUNK_BYTES)
        if chunk is None:
            return None
        if chunk.slot is None or not chunk.on_disk >> number & 1:
            return chunk.in_memory.get(number)
        return os.pread(
            self._disk.fileno(), PAGE_BYTES, chunk.slot * CHUNK_BYTES + number * PAGE_BYTES
        )

    def put(self, inode: int, offset: int, data: Bytes, served: bool) -> None:
        """Keep whole pages, and amend those kept that `data` covers only in part.

        `served` says that the kernel has these pages from now on, even if it was told to drop them.
        """
        rest = memoryview(data)
        while rest:
            inside = offset % PAGE_BYTES
            if inside or len(rest) < PAGE_BYTES:
                count = min(len(rest), PAGE_BYTES - inside)
                if page := self.get(inode, offset - inside):
                    page = page[:inside] + rest[:count] + page[inside + count :]
                    self._put_pages(inode, offset - inside, memoryview(page), served)
            else:
                count = min(len(rest) - len(rest) % PAGE_BYTES, CHUNK_BYTES - offset % CHUNK_BYTES)
                self._put_pages(inode, offset, rest[:count], served)
            rest, offset = rest[count:], offset + count

    def forget(self, inode: int) -> None:
        for chunk in list(self._files.get(inode, {}).values()):
            self._drop(chunk, _ALL_PAGES)

    @contextlib.contextmanager
    def overflow(self) -> Iterator[list[OriginalChunk]]:
        """Yield the chunks that were used longest ago. The body has the kernel drop them."""
        chunks = list(itertools.islice(self._in_memory, _DROPPED_AT_ONCE))
        chunks += itertools.islice(self._on_disk, _DROPPED_AT_ONCE)
        for chunk in chunks:
            chunk.leaving = _ALL_PAGES
        yield chunks
        for chunk in chunks:
            self._drop(chunk, chunk.leaving)

    def _put_pages(self, inode: int, offset: int, pages: memoryview, served: bool) -> None:
        start, first = offset - offset % CHUNK_BYTES, offset % CHUNK_BYTES // PAGE_BYTES
        chunks = self._files.setdefault(inode, {})
        chunk = chunks.get(start) or chunks.setdefault(start, OriginalChunk(inode, start))
        count = len(pages) // PAGE_BYTES
        bits = (1 << count) - 1 << first
        if served:
            chunk.leaving &= ~bits
        self._drop_from_memory(chunk, bits)
        roomy = chunk.slot is None and self._memory_pages * PAGE_BYTES < _MEMORY_BYTES
        if not roomy and self._write(chunk, first, pages):
            chunk.on_disk |= bits
            return
        chunk.on_disk &= ~bits
        for number in range(count):
            page = pages[number * PAGE_BYTES : (number + 1) * PAGE_BYTES]
            chunk.in_memory[first + number] = page.tobytes()
        self._memory_pages += count
        _renew(self._in_memory, chunk)

    def _write(self, chunk: OriginalChunk, first: int, pages: memoryview) -> bool:
        if chunk.slot is None:
            if len(self._on_disk) >= self._most_slots:
                return False
            chunk.slot = self._free_slots.pop() if self._free_slots else len(self._on_disk)
        _renew(self._on_disk, chunk)
        place = chunk.slot * CHUNK_BYTES + first * PAGE_BYTES
        try:
            return os.pwrite(self._disk.fileno(), pages, place) == len(pages)
        except OSError:  # Others have filled the disk.
            return False

    def _drop_from_memory(self, chunk: OriginalChunk, bits: int) -> None:
        for number in [number for number in chunk.in_memory if bits >> number & 1]:
            del chunk.in_memory[number]
            self._memory_pages -= 1
        if not chunk.in_memory:
            self._in_memory.pop(chunk, None)

    def _drop(self, chunk: OriginalChunk, bits: int) -> None:
        self._drop_from_memory(chunk, bits)
        chunk.on_disk &= ~bits
        if chunk.slot is not None and not chunk.on_disk:
            self._free_slots.append(chunk.slot)
            chunk.slot = None
            del self._on_disk[chunk]
            if not self._on_disk:
                self._free_slots.clear()
                self._disk.truncate(0)
        chunks = self._files.get(chunk.inode, {})
        if not (chunk.in_memory or chunk.on_disk) and chunks.get(chunk.offset) is chunk:
            del chunks[chunk.offset]
            if not chunks:
                del self._files[chunk.inode]


def _renew(order: dict[OriginalChunk, None], chunk: OriginalChunk) -> None:
    order.pop(chunk, None)
    order[chunk] = None


def _host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * PAGE_BYTES
