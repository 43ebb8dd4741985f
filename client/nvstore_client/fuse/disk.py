"""The mount of a block volume: requests for its one file go to the attachment, past pyfuse3."""

import contextlib
import errno
import logging
import os
import subprocess
import sys
from pathlib import Path

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.errors import Error, NoSpace, Unsupported
from nvstore.base.units import format_size
from nvstore.fs.batch import GATHER_BYTES
from nvstore.fs.disk import AttachedDisk
from nvstore.fs.small_reads import FileView
from nvstore.protocol.blocks import DISK_NAME
from nvstore.protocol.read_queues import MAX_READ_BYTES
from nvstore_client.fuse import kernel, loop
from nvstore_client.fuse.errnos import errno_for
from nvstore_client.fuse.kernel import KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE, Opcode, RequestHeader
from nvstore_client.fuse.polled import PolledFuseRequests
from nvstore_client.fuse.reports import ANNOUNCE_XATTR
from nvstore_client.fuse.state import Mount

log = logging.getLogger(__name__)

_WATCH_S = 0.25
_DATA_AT = kernel.WRITE_RANGE_IN.size


class DiskRequests:
    def __init__(self, mount: Mount, disk: AttachedDisk, directory: Path) -> None:
        self._disk = disk
        self._channel = mount.channel
        self._file = directory / os.fsdecode(DISK_NAME)
        self._nursery = mount.filesystem.nursery
        self._handles = mount.handles
        self._polled = PolledFuseRequests.of(mount, self._view, self._deliver, disk)
        mount.channel.takers |= {
            Opcode.READ: self._read,
            Opcode.WRITE: self._write,
            Opcode.GETXATTR: self._getxattr,
        }
        mount.channel.handlers |= {Opcode.FSYNC: self._fsync, Opcode.FALLOCATE: self._fallocate}
        self._nursery.start_soon(self._watch)

    def _view(self, key: int) -> FileView | None:
        return self._disk.view(key) if key // 2 in self._handles else None

    def _read(self, unique: int, body: memoryview) -> bool:
        _, offset, size = kernel.READ_IN.unpack_from(body)
        if not 0 < size <= self._disk.size_bytes - offset:
            return False
        if not self._disk.start_read(offset, size, self._deliver, unique):
            self._channel.awaited = True
            if size <= MAX_READ_BYTES:
                self._polled.note_small_request()
        return True

    def _deliver(self, unique: int, data: Bytes | Error) -> None:
        if not isinstance(data, Error):
            self._channel.reply(unique, data)
        elif not self._refuse_if_failed(unique):
            self._channel.reply(unique, b"", errno_for(data, "read"))

    def _refuse_if_failed(self, unique: int) -> bool:
        """Without a line in the log for each request: `_watch` says why, once."""
        if loss := self._disk.loss:
            self._channel.reply(
                unique, b"", errno.ENOSPC if isinstance(loss, NoSpace) else errno.EIO
            )
        return loss is not None

    def _write(self, unique: int, body: memoryview) -> bool:
        """One that has to wait is left to pyfuse3's handler, which shares the disk's writer."""
        offset, size, _, flags = kernel.WRITE_RANGE_IN.unpack_from(body)
        # Refused here, because at its commit it would cost the whole attachment.
        if offset + size > self._disk.size_bytes or flags & os.O_APPEND:
            raise NoSpace("the range goes past the end of the block volume")
        data = body[_DATA_AT:] if size < GATHER_BYTES else bytes(body[_DATA_AT:])
        if flags & os.O_DSYNC or not self._disk.try_write(offset, data):
            return self._refuse_if_failed(unique)
        self._channel.reply(unique, kernel.WRITE_OUT.pack(size))
        if size <= MAX_READ_BYTES:
            self._polled.note_small_request()
        return True

    async def _fsync(self, header: RequestHeader, body: bytes) -> bytes:
        await self._disk.flush()
        return b""

    async def _fallocate(self, header: RequestHeader, body: bytes) -> bytes:
        _, offset, length, mode = kernel.FALLOCATE_IN.unpack_from(body)
        if mode & ~(KEEP_SIZE | PUNCH_HOLE | ZERO_RANGE):
            raise Unsupported("ranges cannot be collapsed or inserted")
        inside_bytes = min(length, self._disk.size_bytes - offset)
        if inside_bytes < length and not mode & KEEP_SIZE:
            raise NoSpace("the range goes past the end of the block volume")
        if inside_bytes > 0 and mode & (PUNCH_HOLE | ZERO_RANGE):
            await self._disk.discard(offset, inside_bytes)
        return b""

    def _getxattr(self, unique: int, body: memoryview) -> bool:
        (size,) = kernel.GETXATTR_IN.unpack_from(body)
        if not size or body[kernel.GETXATTR_IN.size : -1] != ANNOUNCE_XATTR:
            return False
        self._nursery.start_soon(self._announce, unique)
        return True

    async def _announce(self, unique: int) -> None:
        with contextlib.suppress(Error):  # It is only a description.
            for device in loop.devices_on(self._file)[:1]:
                await self._disk.describe(os.fspath(device))
        self._channel.reply(unique, b"")

    async def _watch(self) -> None:
        disk = self._disk
        shown_bytes = disk.size_bytes
        while not disk.loss:
            await trio.sleep(_WATCH_S)
            with contextlib.suppress(Error):
                await disk.refresh()
            if disk.size_bytes > shown_bytes:
                shown_bytes = disk.size_bytes
                log.info("the volume has grown to %s", format_size(shown_bytes))
                await self._grow_devices()
        log.error("every request fails until the volume is attached again: %s", disk.loss)

    async def _grow_devices(self) -> None:
        if not loop.devices_on(self._file):
            return
        # Not in a thread: a process that is killed while it waits on its own mount never ends.
        command = [sys.executable, "-P", "-m", loop.__name__, os.fspath(self._file)]
        try:
            await trio.run_process(command, capture_stderr=True)
        except (OSError, subprocess.CalledProcessError) as error:
            log.error("cannot grow the loop device: %s; run `losetup -c` on it", error)
