"""The mount's end of its control files: checkpoint rounds and the catalog."""

import contextlib
import dataclasses
import errno
import itertools
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

from nvstore.base.errors import AccessDenied, Error, InvalidArgument, TryAgain, Unsupported
from nvstore.fs.file import Handle
from nvstore.fs.rounds import Rank, Target
from nvstore.fs.verify import verify
from nvstore.protocol import codec, frames
from nvstore.protocol.checkpoints import (
    DeleteCheckpoint,
    ListCheckpoints,
    Outcome,
    PinCheckpoint,
    RoundState,
    ShowCheckpoint,
)
from nvstore.protocol.control import SUBMIT, Enter, Finish, Verify
from nvstore.protocol.request import REQUESTS, Access, Failure, Request
from nvstore_client.fuse import kernel, processes
from nvstore_client.fuse.errnos import errno_for
from nvstore_client.fuse.kernel import Opcode, RequestHeader
from nvstore_client.fuse.library import pyfuse3
from nvstore_client.fuse.state import Mount

_DIED = "died, or closed the round's control file"


@dataclass(slots=True, eq=False)
class _Control:
    directory: int
    writable: bool
    replies: bytearray = field(default_factory=bytearray)
    waiter: pyfuse3.PollHandle | None = None
    busy: bool = False
    rank: Rank | None = None
    thread: int = 0
    process: int = 0
    """Of the rank. Both are 0 if it runs outside the mount's pid namespace."""
    voting: bool = False
    released: bool = False


class Controls:
    def __init__(self, mount: Mount) -> None:
        self._mount = mount
        self._filesystem = mount.filesystem
        self._rounds = mount.filesystem.rounds
        self._open: dict[int, _Control] = {}
        mount.channel.handlers[Opcode.IOCTL] = self._submit

    def open(self, directory: int, writable: bool) -> int:
        number = next(self._mount.numbers)
        self._open[number] = _Control(directory, writable)
        return number

    def read(self, number: int, size: int) -> bytes:
        replies = self._open[number].replies
        data = bytes(replies[:size])
        del replies[:size]
        return data

    def poll(self, number: int, waiter: pyfuse3.PollHandle | None) -> bool:
        control = self._open[number]
        control.waiter = waiter or control.waiter
        return bool(control.replies)

    def release(self, number: int) -> None:
        control = self._open.pop(number)
        control.released, control.waiter = True, None
        if control.rank is not None:
            self._rounds.abort(control.rank, _DIED)

    def credit(self, handle: Handle, pid: int) -> None:
        """Count a staged file's bytes for the rank that opened it, or whose child did."""
        controls = self._controls_of(handle)
        if len(controls) > 1:
            controls = [one for one in controls if one.thread == pid] or _nearest(controls, pid)
        if controls and (rank := controls[0].rank):
            handle.on_write = rank.count
            handle.rank = rank.number if len(controls) == 1 else None

    def note_close(self, handle: Handle, pid: int) -> None:
        """Take a rank's own `close` as final, though a mapping or a forked child keeps the file.

        The kernel reports the closing of every copy of a descriptor, as when a child execs or a
        shell redirects. So of other processes only the last counts, which releases the handle.
        """
        if handle.unfinished and (controls := self._controls_of(handle)):
            process = _process_of(pid)
            handle.unfinished = all(one.process != process for one in controls)

    def _controls_of(self, handle: Handle) -> list[_Control]:
        return [c for c in self._open.values() if c.rank and c.rank.round.id == handle.file.round]

    async def _submit(self, header: RequestHeader, body: bytes) -> bytes:
        number, command = kernel.IOCTL_IN.unpack_from(body)
        control = self._open.get(number)
        if control is None or command != SUBMIT:
            raise Error("no such ioctl", errno.ENOTTY)
        request = _parse(memoryview(body)[kernel.IOCTL_IN.size :])
        if request.ACCESS is not Access.READ and not control.writable:
            raise AccessDenied("the control file is not open for writing")
        if isinstance(request, Finish):
            self._finish(control, request.failure)
        elif control.busy or control.replies or control.rank:
            raise TryAgain("the control file is in use")
        else:
            control.busy = True
            self._filesystem.nursery.start_soon(self._answer, control, request, header)
        return kernel.IOCTL_OUT

    async def _answer(
        self, control: _Control, request: Request[Any], caller: RequestHeader
    ) -> None:
        await self._deliver(control, self._perform(control, request, caller))
        control.busy = False
        if control.rank is not None:
            await self._deliver(control, control.rank.round.outcome.get())

    async def _deliver(self, control: _Control, work: Awaitable[object]) -> None:
        try:
            control.replies += frames.pack_frame(
                frames.FrameKind.REPLY, 0, codec.encode(await work)
            )
        except Exception as error:
            failure = Failure(type(error).__name__, errno_for(error, "checkpoint"), str(error))
            control.replies += frames.pack_frame(frames.FrameKind.FAILURE, 0, codec.encode(failure))
        if control.waiter is not None:
            waiter, control.waiter = control.waiter, None
            with contextlib.suppress(OSError):
                waiter.notify()

    async def _perform(
        self, control: _Control, request: Request[Any], caller: RequestHeader
    ) -> object:
        here = control.directory
        match request:
            case Enter():
                return await self._enter(control, request, caller)
            case Verify():
                return await verify(self._filesystem, here, request.name)
            case ListCheckpoints() | ShowCheckpoint() | PinCheckpoint():
                request = dataclasses.replace(request, parent=here)
            case DeleteCheckpoint():
                request = dataclasses.replace(request, parent=here, uid=caller.uid)
            case _:
                raise Unsupported("a control file does not take this request")
        return await self._filesystem.metadata.call(request)

    async def _enter(self, control: _Control, request: Enter, caller: RequestHeader) -> Outcome:
        owner = (request.mode, caller.uid, caller.gid)
        target = Target(control.directory, b"", request.name, request.terms, *owner)
        control.thread, control.process = caller.pid, _process_of(caller.pid)
        control.rank = await self._rounds.join(target, request.rank)
        if control.released:
            self._rounds.abort(control.rank, _DIED)
        return Outcome(control.rank.round.id, RoundState.OPEN)

    def _finish(self, control: _Control, failure: str) -> None:
        if control.rank is None:
            raise InvalidArgument("no round was joined through this control file")
        if failure:
            self._rounds.abort(control.rank, failure)
        elif not control.voting:
            control.voting = True
            self._filesystem.nursery.start_soon(self._vote, control.rank)

    async def _vote(self, rank: Rank) -> None:
        staged = [f.inode for f in self._filesystem.files.values() if f.round == rank.round.id]
        try:
            for inode in staged:  # Pages of a shared mapping may be dirty in the kernel.
                await self._mount.drop_pages(inode)
        except OSError as error:
            self._rounds.abort(rank, f"could not write back its mapped files: {error}")
            return
        with contextlib.suppress(Error):
            await self._rounds.vote(rank)


def _process_of(thread: int) -> int:
    return list(itertools.islice(processes.lineage(thread), 2))[-1]


def _nearest(controls: list[_Control], thread: int) -> list[_Control]:
    """Return the ranks of a thread's process, or of the closest ancestor that has any."""
    for process in processes.lineage(thread):
        if found := [one for one in controls if one.process == process]:
            return found
    return []


def _parse(data: memoryview) -> Request[Any]:
    header = frames.unpack_header(data[: frames.HEADER_BYTES])
    body = data[frames.HEADER_BYTES :][: header.body_bytes]
    frames.check_body(header, body)
    if header.code not in REQUESTS:
        raise Unsupported("the mount is older than this program; mount the volume again")
    return codec.decode(REQUESTS[header.code], body)
