"""A disk in memory, with a volatile cache that loses power as badly as a drive is allowed to."""

import errno
import os
from collections.abc import Callable, Sequence
from random import Random

from nvstore.base.checksum import BLOCK_BYTES

SECTOR_BYTES = 512

_ZEROS = bytes(BLOCK_BYTES)


class SimulatedDisk:
    def __init__(self, size_blocks: int, name: str = "simulated") -> None:
        self.name = name
        self.size_blocks = size_blocks
        self.durable: dict[int, bytes] = {}
        self.cached: dict[int, list[bytes]] = {}
        """Every version of each block written since the last flush, oldest first."""
        self.reads = self.writes = self.flushes = 0
        self.failing: set[str] = set()
        """Which of `read`, `write` and `flush` raise EIO."""
        self.after_change: Callable[[], None] = lambda: None
        """Called after each write and each flush."""

    def read(self, block: int, buffers: Sequence[memoryview]) -> None:
        self._admit("read", block, buffers)
        self.reads += 1
        for buffer in buffers:
            for offset in range(0, len(buffer), BLOCK_BYTES):
                buffer[offset : offset + BLOCK_BYTES] = self.block(block)
                block += 1

    def write(self, block: int, buffers: Sequence[memoryview]) -> None:
        self._admit("write", block, buffers)
        self.writes += 1
        for buffer in buffers:
            for offset in range(0, len(buffer), BLOCK_BYTES):
                content = bytes(buffer[offset : offset + BLOCK_BYTES])
                self.cached.setdefault(block, []).append(content)
                block += 1
        self.after_change()

    def flush(self) -> None:
        self._admit("flush", 0, ())
        self.flushes += 1
        self.durable.update((block, versions[-1]) for block, versions in self.cached.items())
        self.cached.clear()
        self.after_change()

    def close(self) -> None:
        pass

    def block(self, block: int) -> bytes:
        return self.cached[block][-1] if block in self.cached else self.durable.get(block, _ZEROS)

    def overwrite(self, block: int, content: bytes = _ZEROS) -> None:
        self.cached.pop(block, None)
        self.durable[block] = content

    def flip_bit(self, block: int, offset: int = 100) -> None:
        content = bytearray(self.block(block))
        content[offset] ^= 1
        self.overwrite(block, bytes(content))

    def after_kill(self) -> "SimulatedDisk":
        """Return the disk that a new process finds: unflushed writes are there, still volatile."""
        disk = SimulatedDisk(self.size_blocks, self.name)
        disk.durable = dict(self.durable)
        disk.cached = {block: list(versions) for block, versions in self.cached.items()}
        return disk

    def after_power_loss(self, random: Random) -> "SimulatedDisk":
        """Return one possible outcome: each unflushed block is kept, dropped, stale or torn."""
        disk = SimulatedDisk(self.size_blocks, self.name)
        disk.durable = dict(self.durable)
        # Nearly complete writes are the ones most easily mistaken for complete ones.
        kept_share = random.choice((0, 0.5, 0.9))
        for block, written in self.cached.items():
            versions = [self.durable.get(block, _ZEROS), *written]
            if random.random() < kept_share:
                disk.durable[block] = versions[-1]
            elif random.random() < 0.5:
                disk.durable[block] = random.choice(versions[:-1])
            else:
                disk.durable[block] = _tear(versions, random)
        return disk

    def _admit(self, operation: str, block: int, buffers: Sequence[memoryview]) -> None:
        assert all(len(buffer) % BLOCK_BYTES == 0 for buffer in buffers)
        beyond = block + sum(map(len, buffers)) // BLOCK_BYTES > self.size_blocks
        if beyond or operation in self.failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))


def _tear(versions: Sequence[bytes], random: Random) -> bytes:
    """Mix the versions by sector. The sector being written as the power went may be noise."""
    starts = range(0, BLOCK_BYTES, SECTOR_BYTES)
    sectors = [random.choice(versions)[start : start + SECTOR_BYTES] for start in starts]
    if random.random() < 0.5:
        sectors[random.randrange(len(sectors))] = random.randbytes(SECTOR_BYTES)
    return b"".join(sectors)
