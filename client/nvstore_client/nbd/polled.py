"""Taking a client's small reads and writes in the poller's turn, where they wake no task.

C takes only what `Transmission` would accept and could start without waiting. It stops at anything
else, and leaves that in the inbox. The two never receive at once, since the task waits while C
serves. Both send, but C only while the outbox is empty: else its replies join the outbox.
"""

from collections.abc import Callable

import trio

from nvstore.base.errors import Error
from nvstore.fs.disk import AttachedDisk
from nvstore_client.nbd import _requests
from nvstore_client.nbd.outbox import Outbox
from nvstore_client.nbd.streams import PlainStream

_COOKIE = slice(8, 16)
"""In the header of either kind of reply."""


class PolledNbdRequests(_requests.Requests):
    _stream: PlainStream
    _disk: AttachedDisk
    _replies: Outbox
    _failure: Callable[[int, Error], bytes]
    _stopped: trio.Event

    @classmethod
    def of(
        cls,
        stream: PlainStream,
        disk: AttachedDisk,
        structured: bool,
        replies: Outbox,
        failure: Callable[[int, Error], bytes],
    ) -> "PolledNbdRequests":
        poller = disk.poller
        self = cls(stream.socket, structured, disk.starter, disk.try_write, poller.memo, poller.due)
        self._stream, self._disk, self._replies, self._failure = stream, disk, replies, failure
        replies.on_idle = self._set_sends
        self.sends = True
        return self

    async def take(self, start: int, end: int) -> tuple[int, int]:
        """Get and return the bounds of what is in the inbox."""
        self.taken, self.filled, self.size_bytes = start, end, self._disk.size_bytes
        self._stopped = trio.Event()
        if start < end:
            self.serve(False)
            self._disk.poller.memo.clear()
            self._disk.poller.settle()
        if not self._stopped.is_set():
            await self._disk.poller.serve(self._stream.socket.fileno(), self.serve, self._stopped)
        return self.taken, self.filled

    async def finish_reads(self) -> None:
        while self.in_flight:
            await trio.sleep(0.005)

    def stop(self) -> None:
        self._stopped.set()

    def send_later(self) -> None:
        self._replies.add(0, bytes(self.outbox))
        self.outbox.clear()

    def read_otherwise(self, offset: int, length: int, header: bytes) -> None:
        self._disk.start_read(offset, length, self, header)

    def fail(self, header: bytes, error: Error) -> None:
        self._replies.add(0, self._failure(int.from_bytes(header[_COOKIE]), error))

    def _set_sends(self, is_idle: bool) -> None:
        self.sends = is_idle
