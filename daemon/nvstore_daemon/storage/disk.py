"""Block I/O on a raw device or a preallocated file. Every call blocks."""

import contextlib
import errno
import fcntl
import logging
import os
import ssl  # noqa: F401 - before `_xts`, for the reason that nvstore.rpc.tls gives
import stat
import struct
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from nvstore.base.buffers import Bytes, aligned, skip_bytes, split_evenly
from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import DeviceInUse, Error, InvalidArgument, Unsupported
from nvstore.base.text import printable
from nvstore.base.units import MIB
from nvstore_daemon.storage import _aio, _xts

log = logging.getLogger(__name__)

_MAX_VECTORS = 1024
_BLKSSZGET = 0x1268
_CIPHERTEXT_BYTES = 2 * MIB

PIECE = struct.Struct("=QII")
"""A block of the device, the block of memory where it goes, and a count. See `piece.h`."""

_idle_contexts: list[int] = []
"""Of Linux AIO. They are kept, because destroying one takes tens of milliseconds."""
_idle_ciphertexts: deque[memoryview] = deque(maxlen=8)
"""The last one used is taken first, since it is still in the processor's cache."""


class RawDisk(Protocol):
    """Buffers are whole blocks, aligned in memory. Failures are OSErrors.

    Any thread may call. A write is durable once a flush that began after it has returned; until
    then, power loss may keep any of its sectors.
    """

    name: str
    size_blocks: int

    def read(self, block: int, buffers: Sequence[memoryview]) -> None: ...

    def write(self, block: int, buffers: Sequence[memoryview]) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class DirectDisk:
    """Held exclusively until it is closed, unless it is opened only to be read."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.name = printable(path)
        try:
            with contextlib.ExitStack() as held:
                self._open(path, read_only, held)
                self._held = held.pop_all()
        except Error:
            raise
        except OSError as error:
            if error.errno in (errno.EBUSY, errno.EWOULDBLOCK, errno.ETXTBSY):
                raise DeviceInUse(
                    f"{self.name} is mounted or in use; unmount it or stop what uses it"
                ) from None
            raise Error(f"cannot open {self.name}: {error.strerror}", error.errno) from None

    def read(self, block: int, buffers: Sequence[memoryview]) -> None:
        self._transfer(os.preadv, block, buffers)

    def write(self, block: int, buffers: Sequence[memoryview]) -> None:
        self._transfer(os.pwritev, block, buffers)

    def flush(self) -> None:
        os.fdatasync(self.descriptor)

    def close(self) -> None:
        self._held.close()

    def _open(self, path: Path, read_only: bool, held: contextlib.ExitStack) -> None:
        status = path.stat()
        self.is_file = stat.S_ISREG(status.st_mode)
        if not self.is_file and not stat.S_ISBLK(status.st_mode):
            raise InvalidArgument(f"{self.name} is neither a block device nor a regular file")
        flags = os.O_RDONLY if read_only else os.O_RDWR | (0 if self.is_file else os.O_EXCL)
        self.descriptor = os.open(path, flags)
        held.callback(os.close, self.descriptor)
        if not read_only:
            self._exclude_others(path, status, held)
        if not self.is_file:
            (sector_bytes,) = struct.unpack("i", fcntl.ioctl(self.descriptor, _BLKSSZGET, bytes(4)))
            if sector_bytes > BLOCK_BYTES:
                raise Unsupported(f"{self.name} has sectors over 4 KiB; use a smaller LBA format")
        self.size_blocks = os.lseek(self.descriptor, 0, os.SEEK_END) // BLOCK_BYTES
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            log.warning("%s does not support O_DIRECT; using the page cache", self.name)

    def _exclude_others(
        self, path: Path, status: os.stat_result, held: contextlib.ExitStack
    ) -> None:
        """A loop device and its file are the same bytes, but the kernel locks them apart."""
        if self.is_file:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for loop in Path("/sys/block").glob("loop*"):
            if (backing := _backing_file(loop)) and backing.samefile(path):
                raise DeviceInUse(f"{self.name} is in use by /dev/{loop.name}; detach that first")
        number = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        if not self.is_file and (backing := _backing_file(Path("/sys/dev/block", number))):
            with contextlib.suppress(PermissionError):
                fcntl.flock(held.enter_context(backing.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _transfer(
        self, call: Callable[[int, Sequence[Bytes], int], int], block: int, left: Sequence[Bytes]
    ) -> None:
        offset = block * BLOCK_BYTES
        while left:
            count = call(self.descriptor, left[:_MAX_VECTORS], offset)
            if not count:
                raise OSError(errno.EIO, "the device has shrunk")
            offset += count
            left = skip_bytes(left, count)


class EncryptedDisk:
    """Another disk, whose blocks from `first_block` on are under AES-256-XTS.

    XTS changes neither the size nor the place of anything, and each 16 bytes stand alone. So a
    torn write mixes old and new just as on a plain disk, and the checksums above find damage.
    """

    def __init__(self, raw: RawDisk, key: bytes, first_block: int) -> None:
        self.name, self.size_blocks = raw.name, raw.size_blocks
        self.raw = raw
        self.cipher = _xts.Cipher(key)
        self._first_block = first_block

    def read(self, block: int, buffers: Sequence[memoryview]) -> None:
        self.raw.read(block, buffers)
        for buffer in () if self._is_plain(block, buffers) else buffers:
            self.cipher.decrypt(block, buffer)
            block += len(buffer) // BLOCK_BYTES

    def write(self, block: int, buffers: Sequence[memoryview]) -> None:
        """The caller's memory is left as it is."""
        if self._is_plain(block, buffers):
            self.raw.write(block, buffers)
            return
        try:
            ciphertext = _idle_ciphertexts.pop()
        except IndexError:
            ciphertext = aligned(_CIPHERTEXT_BYTES)
        for part in split_evenly(buffers, _CIPHERTEXT_BYTES):
            end = 0
            for buffer in part:
                start, end = end, end + len(buffer)
                self.cipher.encrypt(block + start // BLOCK_BYTES, buffer, ciphertext[start:end])
            self.raw.write(block, [ciphertext[:end]])
            block += end // BLOCK_BYTES
        _idle_ciphertexts.append(ciphertext)

    def flush(self) -> None:
        self.raw.flush()

    def close(self) -> None:
        self.raw.close()

    def _is_plain(self, block: int, buffers: Sequence[memoryview]) -> bool:
        if block >= self._first_block:
            return False
        assert block + sum(map(len, buffers)) // BLOCK_BYTES <= self._first_block
        return True


def direct_access(disk: RawDisk) -> tuple[int, _xts.Cipher | None] | None:
    """Return what C needs to read the disk by itself: a descriptor, and perhaps a cipher."""
    raw, cipher = (disk.raw, disk.cipher) if isinstance(disk, EncryptedDisk) else (disk, None)
    return (raw.descriptor, cipher) if isinstance(raw, DirectDisk) else None


def read_at_once(disk: RawDisk, pieces: bytes, first: memoryview, second: memoryview) -> bool:
    """Read many pieces in one system call. Their memory is one buffer and then the other.

    Return False if that fails in any way. Plain reads then find out why, or work where AIO is
    forbidden.
    """
    if (access := direct_access(disk)) is None:
        return False
    descriptor, cipher = access
    try:
        context = _idle_contexts.pop()
    except IndexError:
        try:
            context = _aio.new_context()
        except OSError:
            return False
    try:
        whole = _aio.read_all(context, descriptor, pieces, first, second)
    finally:
        _idle_contexts.append(context)
    if whole and cipher:
        cipher.decrypt_pieces(pieces, first, second)
    return whole


def _backing_file(sysfs_device: Path) -> Path | None:
    try:
        backing = Path(os.fsdecode((sysfs_device / "loop/backing_file").read_bytes()[:-1]))
        if _is_block_volume(backing):  # It may be waiting for this very daemon, and not answer.
            return None
        backing.stat()
    except OSError:
        return None
    return backing


def _is_block_volume(file: Path) -> bool:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    mount_points = [line.split(b" ")[4] for line in lines if b" - fuse.nvstore " in line]
    return bytes(file.parent).replace(b" ", b"\\040") in mount_points
