"""Reads each request from the kernel, which either the mount's own code or pyfuse3 answers.

The mount answers what pyfuse3 does not forward or would slow down: at once in a taker if that needs
no waiting, and else in a handler.
"""

import errno
import logging
import os
import select
import struct
import time
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from nvstore.base.buffers import Bytes, aligned
from nvstore.base.errors import Error
from nvstore.base.units import KIB
from nvstore_client.fuse import kernel
from nvstore_client.fuse.backlog import Backlog
from nvstore_client.fuse.errnos import errno_for
from nvstore_client.fuse.interrupts import Interrupts, Wait
from nvstore_client.fuse.kernel import Capability, Opcode, RequestHeader
from nvstore_client.fuse.library import hook, pyfuse3
from nvstore_client.fuse.nodes import CONTROL_BIT
from nvstore_client.fuse.notices import Notices
from nvstore_client.fuse.pacing import LINGER_S, Pacer

log = logging.getLogger(__name__)

Handler = Callable[[RequestHeader, bytes], Awaitable[bytes | None]]
"""Runs in a task of its own, so it may wait without using up pyfuse3's workers.
It returns the reply, or None if it has sent that itself."""

Taker = Callable[[int, memoryview], bool]
"""Gets a request's number and body. If it returns True, it sees to the `reply` itself."""

_BUFFER_BYTES = kernel.MAX_WRITE_BYTES + 64 * KIB
"""The kernel wants room for its largest write, and the headers."""
_BODY_AT = kernel.IN_HEADER.size
_BACKGROUND_REQUESTS = 64
_CATCH_UP_TURNS = 100
_NOBODY_WAITS = (errno.ENOENT, errno.ENODEV, errno.EBADF)
_HEADER_START = struct.Struct("=4xIQQ8xI")
_INIT, _INTERRUPT = int(Opcode.INIT), int(Opcode.INTERRUPT)
_FORGET, _BATCH_FORGET = int(Opcode.FORGET), int(Opcode.BATCH_FORGET)


class KernelChannel:
    def __init__(self, nursery: trio.Nursery, wanted: Capability) -> None:
        self.handlers: dict[int, Handler] = {}
        self.takers: dict[int, Taker] = {}
        self.awaited = False
        """A taker has started a task, so the channel must not linger for more requests."""
        self.interrupts = Interrupts(nursery, self.reply)
        self.take: Callable[[int, memoryview, float, float], int] = hook.take
        self.has_read_ahead = False
        """A request is in the buffer, for the next `take`."""
        self.on_close: Callable[[], None] = lambda: None
        self.on_forget: Callable[[int], None] = lambda _: None
        """Gets a node that the kernel is done with. That request has no reply."""
        self.ready = trio.Event()
        self.maps_direct_files = False
        self.extends_setxattr = False
        self._nursery = nursery
        self._wanted = wanted | Capability.PARALLEL_DIROPS | Capability.DIRECT_IO_ALLOW_MMAP
        self.buffer = aligned(_BUFFER_BYTES)
        self._answered = 0
        self._descriptor = -1
        self._linger_s = 0.0
        self._notices = Notices(nursery)
        self.backlog = Backlog()
        self.pacer = Pacer(self.backlog)
        self.pacer.install()
        hook.install(str(pyfuse3.__file__), self.buffer, self._receive)

    def peek(self, body: struct.Struct) -> tuple[Any, ...]:
        """Unpack the request that a pyfuse3 handler was called for, before its first checkpoint."""
        return body.unpack_from(self.buffer, _BODY_AT)

    def caller(self) -> RequestHeader:
        """Like `peek`, for the request's header."""
        return RequestHeader._make(kernel.IN_HEADER.unpack_from(self.buffer))

    def note_wait(self, scope: trio.CancelScope) -> int:
        """Like `peek`, to let a signal cancel the handler. Return the request's number."""
        _, unique, _, thread = _HEADER_START.unpack_from(self.buffer)
        self.interrupts.waits[unique] = Wait(thread, scope)
        return int(unique)

    def wait_unless_killed(self) -> None:
        """Like `peek`, for a request that must not fail with EINTR if its program goes on."""
        self.interrupts.waits[self.caller().unique].only_if_killed = True

    def reply(self, unique: int, body: Bytes, error: int = 0) -> None:
        self._answered = unique
        self.interrupts.waits.pop(unique, None)
        head = kernel.OUT_HEADER.pack(kernel.OUT_HEADER.size + len(body), -error, unique)
        try:
            os.writev(self._descriptor, (head, body))
        except OSError as failure:
            if failure.errno not in _NOBODY_WAITS:
                log.error("the kernel refused an answer: %s", failure)

    async def catch_up(self) -> None:
        """Return once the requests that the kernel has queued by now have reached their handlers.

        On a busy mount the queue may never be empty. It is first in, first out, though, and each
        turn here gives the workers one too.
        """
        for _ in range(_CATCH_UP_TURNS):
            waiting = select.poll()
            if self._descriptor >= 0:
                waiting.register(self._descriptor, select.POLLIN)
            if not (waiting.poll(0) or self.has_read_ahead):
                return
            await self.backlog.wait_for_room()
            await trio.sleep(0.001)

    async def drop_pages(self, node: int, offset: int = 0, length: int = 0) -> None:
        """Make the kernel write back and forget a file's pages. A length of 0 is to the end."""
        await self._notify(kernel.inode_notice(node, offset, length))

    async def drop_name(self, parent: int, name: bytes) -> None:
        await self._notify(kernel.entry_notice(parent, name))

    def expire_attributes(self, node: int) -> bool:
        """Return whether the kernel has the node. This never waits for a request."""
        try:
            os.write(self._descriptor, kernel.inode_notice(node, -1, 0))
        except OSError as failure:
            if failure.errno not in _NOBODY_WAITS:
                log.error("the kernel refused to expire attributes: %s", failure)
            return False
        return True

    def close(self) -> None:
        """Call before libfuse closes the descriptor: handlers still running then answer nobody."""
        self.on_close()
        self._notices.close()
        self._descriptor = -1

    async def _notify(self, notice: bytes) -> None:
        if self._descriptor < 0:
            raise Error("the mount is ending", errno.ENOTCONN)
        await self._notices.send(self._descriptor, notice)

    def _receive(self, descriptor: int) -> int:
        """Return the size of a request for pyfuse3, -EINTR if there is none, or 0 at the end."""
        pacer = self.pacer
        self.awaited = False
        while True:
            linger_s = 0 if self.awaited else self._linger_s
            try:
                size = self.take(descriptor, self.buffer, linger_s, pacer.turn_end)
            except OSError as error:
                if error.errno not in (errno.ENODEV, errno.ECONNABORTED):
                    raise
                pyfuse3.terminate()
                return 0
            if size > 0 and not self._answer_here(descriptor, size):
                return size
            if size == 0:
                pacer.found_nothing()
            if size <= 0 or time.monotonic() > pacer.turn_end:
                return -errno.EINTR

    def _answer_here(self, descriptor: int, size: int) -> bool:
        opcode, unique, node, thread = _HEADER_START.unpack_from(self.buffer)
        taker, request = self.takers.get(opcode), self.buffer[_BODY_AT:size]
        if taker and not node & CONTROL_BIT:
            try:
                if taker(unique, request):
                    if self._answered != unique:
                        self.interrupts.note(unique, thread)
                    return True
            except Exception as error:
                self.reply(unique, b"", errno_for(error, f"request {opcode}"))
                return True
        if handler := self.handlers.get(opcode):
            scope = trio.CancelScope()
            self.note_wait(scope)
            self._nursery.start_soon(self._handle, handler, self.caller(), bytes(request), scope)
            self.pacer.end_turn()  # Its task starts before any later request is taken.
        elif opcode == _FORGET:
            self.on_forget(node)
        elif opcode == _BATCH_FORGET:
            for (one,) in kernel.FORGET_ONE.iter_unpack(request[kernel.BATCH_FORGET_IN.size :]):
                self.on_forget(one)
        elif opcode == _INTERRUPT:
            self.interrupts.signal(self.peek(kernel.INTERRUPT_IN)[0])
        elif opcode == _INIT:
            self._negotiate(descriptor, size, unique)
        elif opcode in kernel.FOR_PYFUSE3:
            return False
        else:
            self.reply(unique, b"", errno.ENOSYS)  # The kernel falls back, and does not ask again.
        return True

    async def _handle(
        self, handler: Handler, header: RequestHeader, body: bytes, scope: trio.CancelScope
    ) -> None:
        try:
            with scope:
                if (answer := await handler(header, body)) is not None:
                    self.reply(header.unique, answer)
                return
            self.reply(header.unique, b"", errno.EINTR)
        except Exception as error:
            self.reply(header.unique, b"", errno_for(error, Opcode(header.opcode).name.lower()))

    def _negotiate(self, descriptor: int, size: int, unique: int) -> None:
        """Let libfuse answer INIT into a pipe, and pass its answer on with more capabilities."""
        offered = kernel.offered(bytes(self.buffer[_BODY_AT:size]))
        device, (captured, capturing) = os.dup(descriptor), os.pipe()
        try:
            os.dup2(capturing, descriptor, inheritable=False)
            hook.process(size)
        finally:
            os.dup2(device, descriptor, inheritable=False)
            os.close(device)
            os.close(capturing)
        with open(captured, "rb") as pipe:
            answer = pipe.read()
        # Without these two the kernel itself truncates at open and drops set-id bits.
        unwanted = Capability.ATOMIC_O_TRUNC | Capability.HANDLE_KILLPRIV
        self._descriptor = descriptor
        if refusal := -kernel.OUT_HEADER.unpack_from(answer)[1]:
            raise OSError(refusal, "libfuse refused the kernel's INIT")
        body = answer[kernel.OUT_HEADER.size :]
        self.reply(
            unique,
            kernel.amend_init(body, int(self._wanted) & offered, unwanted, _BACKGROUND_REQUESTS),
        )
        os.set_blocking(descriptor, False)
        self._linger_s = LINGER_S
        self.maps_direct_files = bool(offered & Capability.DIRECT_IO_ALLOW_MMAP)
        self.extends_setxattr = bool(offered & self._wanted & Capability.SETXATTR_EXT)
        self.ready.set()
