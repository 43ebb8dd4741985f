"""Taking small reads, and a disk's small writes, in the poller's turn, where they wake no task.

    channel ──── a taker has started such a request ────▶ C reads the kernel's requests
            ◀─── C has read one that it does not take ────

C takes only what the takers would start without waiting. Any other request stays in the channel's
buffer, and is the next that the channel gets, so the kernel's order is kept. Changing over costs
two turns of trio, so a mount whose small requests come singly stays with the channel.
"""

from collections.abc import Callable
from typing import Any

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.errors import Error
from nvstore.fs.disk import AttachedDisk
from nvstore.fs.small_reads import Deliver, FileView
from nvstore_client.fuse import _requests, kernel
from nvstore_client.fuse.kernel import Opcode
from nvstore_client.fuse.state import Mount

_WORTHWHILE = 4
"""So many requests in a row pay for changing over."""
_PAUSE = 32
"""After fewer, this many small requests go through the channel."""


class PolledFuseRequests(_requests.Requests):
    @classmethod
    def of(
        cls,
        mount: Mount,
        view_of: Callable[[int], FileView | None],
        deliver: Deliver,
        disk: AttachedDisk | None = None,
    ) -> "PolledFuseRequests":
        reads, write = mount.filesystem.small_reads, disk.try_write if disk else None
        start, memo = reads.starter(view_of), reads.poller.memo
        self = cls(mount.channel.buffer, start, write, mount.handles, memo)
        self._begin(mount, deliver, disk)
        return self

    def _begin(self, mount: Mount, deliver: Deliver, disk: AttachedDisk | None) -> None:
        self._channel, self._poller = mount.channel, mount.filesystem.small_reads.poller
        self._deliver, self._disk = deliver, disk
        self._plain_take = self._channel.take
        self._pause = _WORTHWHILE
        self._stopped = trio.Event()

    def note_small_request(self) -> None:
        self._pause -= 1
        if not self._pause:
            self._channel.take, self._channel.pacer.wait_readable = self._take, self._wait
            self._channel.on_close = self._close

    def stop(self) -> None:
        self._poller.forget(self.descriptor, self.serve)
        self._channel.has_read_ahead = bool(self.left)
        if self.served < _WORTHWHILE or not self.left:
            self._pause = _PAUSE
        self._stopped.set()

    def deliver_otherwise(self, unique: int, data: Bytes | Error) -> None:
        self._deliver(unique, data)

    def _close(self) -> None:
        self._poller.forget(self.descriptor, self.serve)
        self.descriptor = -1

    async def _wait(self, descriptor: int) -> None:
        if self.left:
            await trio.lowlevel.checkpoint()
        elif self._pause > 0:
            await trio.lowlevel.wait_readable(descriptor)
        else:
            self.descriptor, self.served, self._stopped = descriptor, 0, trio.Event()
            self.size_bytes = self._disk.size_bytes if self._disk else 0
            await self._poller.serve(descriptor, self.serve, self._stopped)

    def _take(self, descriptor: int, buffer: memoryview, *timing: Any) -> int:
        channel = self._channel
        if size := self.left:
            self.left, channel.has_read_ahead = 0, False
        elif self._pause > 0:
            size = self._plain_take(descriptor, buffer, *timing)
        if size > 0 and self.threads and channel.caller().opcode == Opcode.INTERRUPT:
            (unique,) = channel.peek(kernel.INTERRUPT_IN)
            if unique in self.threads:
                channel.interrupts.note(unique, self.threads.pop(unique))
        if self._pause > 0 and not self.threads:
            channel.take = self._plain_take
        return size
