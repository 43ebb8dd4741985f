"""Reads that go past pyfuse3, whose task for each would cost more than a small read does."""

from nvstore.base.buffers import Bytes
from nvstore.base.errors import Error
from nvstore.fs.small_reads import Start
from nvstore_client.fuse.errnos import errno_for
from nvstore_client.fuse.kernel import READ_IN, Opcode
from nvstore_client.fuse.state import Mount


class QuickReads:
    def __init__(self, mount: Mount) -> None:
        self._channel = mount.channel
        self._handles = mount.handles
        self._start = mount.filesystem.small_reads.start
        mount.channel.takers[Opcode.READ] = self._read

    def _read(self, unique: int, body: memoryview) -> bool:
        number, offset, size = READ_IN.unpack_from(body)
        if (handle := self._handles.get(number)) is None:
            return False
        started = self._start(handle, offset, size, self._deliver, unique)
        if started is Start.PENDING:
            self._channel.awaited = True
        return started is not Start.DECLINED

    def _deliver(self, unique: int, data: Bytes | Error) -> None:
        if isinstance(data, Error):
            self._channel.reply(unique, b"", errno_for(data, "read"))
        else:
            self._channel.reply(unique, data)
