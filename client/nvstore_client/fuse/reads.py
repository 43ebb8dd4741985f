"""Reads that go past pyfuse3, whose task for each would cost more than a small read does."""

import os
import struct

from nvstore.base.buffers import Bytes
from nvstore.base.errors import Error
from nvstore.fs.file import Handle
from nvstore.fs.kept_files import KeptFiles
from nvstore.fs.small_reads import FileView, Start
from nvstore_client.fuse.errnos import errno_for
from nvstore_client.fuse.kernel import HAS_LOCK_OWNER, READ_FLAGS_IN, Opcode
from nvstore_client.fuse.polled import PolledFuseRequests
from nvstore_client.fuse.state import Mount

_OPEN_FLAGS_IN = struct.Struct("=32xI")


class QuickReads:
    def __init__(self, mount: Mount) -> None:
        self._channel = mount.channel
        self._handles = mount.handles
        self._mappings = mount.mappings
        self._nursery = mount.filesystem.nursery
        self._small_reads = mount.filesystem.small_reads
        self._start = self._small_reads.start
        self._kept = KeptFiles(mount.filesystem)
        self._polled = PolledFuseRequests.of(mount, self._view, self._deliver)
        mount.channel.takers[Opcode.READ] = self._read

    def _view(self, key: int) -> FileView | None:
        number, is_direct = divmod(key, 2)
        if (handle := self._handles.get(number)) is None:
            return None
        if not is_direct and self._mappings.note_caching(handle.file.inode):
            return None
        return self._small_reads.view(handle)

    def _read(self, unique: int, body: memoryview) -> bool:
        number, offset, size, flags = READ_FLAGS_IN.unpack_from(body)
        if (handle := self._handles.get(number)) is None:
            return False
        if not flags & HAS_LOCK_OWNER and self._mappings.note_caching(handle.file.inode):
            self._nursery.start_soon(self._fill_pages, unique, handle, offset, size)
            self._channel.awaited = True
            return True
        started = Start.DECLINED
        if flags & HAS_LOCK_OWNER and not _OPEN_FLAGS_IN.unpack_from(body)[0] & os.O_DIRECT:
            started = self._kept.start(handle, offset, size, self._deliver, unique)
        if started is Start.DECLINED:
            started = self._start(handle, offset, size, self._deliver, unique)
        if started is Start.PENDING:
            self._channel.awaited = True
            self._polled.note_small_request()
        return started is not Start.DECLINED

    async def _fill_pages(self, unique: int, handle: Handle, offset: int, size: int) -> None:
        """Read pages that a shared mapping could change."""

        def deliver(_: object, data: Bytes | Error) -> None:
            if not isinstance(data, Error):
                try:
                    self._mappings.note_read(handle.file.inode, offset, size, data)
                except OSError as error:
                    data = Error(f"cannot keep a copy of mapped pages: {error}")
            self._deliver(unique, data)

        await self._mappings.wait_for_room()
        if self._start(handle, offset, size, deliver, unique) is Start.DECLINED:
            self._small_reads.start_carefully(handle, offset, size, deliver, unique)

    def _deliver(self, unique: int, data: Bytes | Error) -> None:
        if isinstance(data, Error):
            self._channel.reply(unique, b"", errno_for(data, "read"))
        else:
            self._channel.reply(unique, data)
