"""One rank's part in a checkpoint that is saved through the library."""

import os
import posixpath
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Self, TypeVar, TypeVarTuple

import trio

from nvstore.api import packer, paths, portal, writing
from nvstore.api.file import File, write_borrowed
from nvstore.api.finalizers import finalizer
from nvstore.api.held import MOST_HELD_BYTES, HeldFile, HeldFiles
from nvstore.api.held_file import FileInMemory
from nvstore.api.link import ClusterLink
from nvstore.api.packs import is_packable
from nvstore.api.paths import AnyPath, Where
from nvstore.api.ranks import RankTerms, describe_failure, is_own_failure
from nvstore.api.tree import Tree
from nvstore.base.errors import AlreadyExists, Error, InvalidArgument
from nvstore.base.text import quoted
from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem
from nvstore.fs.rounds import Rank, Target, require_not_aborted
from nvstore.protocol.checkpoints import Outcome
from nvstore.protocol.files import NOW_NS
from nvstore.protocol.limits import ROOT_INODE, staging_name

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_ABORT_WAIT_S = 10.0
_MOST_HELD_AT_ONCE = 256
_NO_ATTRIBUTES = (0, (NOW_NS, NOW_NS), None)


class Checkpoint(Tree):
    """Paths are relative to the checkpoint. Leaving the block returns once it is published.

    If the block raises, the round aborts for every rank. If the round aborts, every other rank
    gets CheckpointAborted.
    """

    _member: Rank | None = None
    _held: HeldFiles | None = None
    _left = _sees_all = False

    def __init__(
        self,
        link: ClusterLink,
        volume: str,
        where: Where,
        rank_terms: RankTerms,
        holds_files: bool = False,
    ) -> None:
        super().__init__(link, volume, where.umask)
        self.path = os.fsdecode(where.path)
        self.rank = rank_terms.rank
        self.world_size = rank_terms.terms.world_size
        self.attempt = rank_terms.terms.attempt
        directory, name = where.split()
        owner = (0o777 & ~self._umask, os.geteuid(), os.getegid())
        self._target = Target(ROOT_INODE, directory, name, rank_terms.terms, *owner, holds_files)

    @property
    def round_id(self) -> int:
        """The same on all ranks of one round."""
        return self._joined().round.id

    @property
    def dir(self) -> str:
        """The staging directory, as a path in the volume."""
        staging = staging_name(self.round_id)
        return os.fsdecode(posixpath.join(b"/", self._target.directory, staging))

    def __enter__(self) -> Self:
        if self._member is not None:
            raise InvalidArgument("a checkpoint can be entered only once")
        self._portal = portal.current()
        self._add(self._join)
        return self

    @finalizer
    def __del__(self) -> None:
        self.abandon("gave up without a vote")

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not portal.is_current(self._portal):
            return  # A forked child is no rank.
        self._left = True
        if error is None:
            ended = self._add(_vote, self._joined())
            if self._held and self._held.failure and is_own_failure(ended, self.rank):
                raise self._held.failure.again()
            require_not_aborted(ended, self._target.name)
            return
        try:
            outcome = self._add(_abort, self._joined(), describe_failure(error))
        except Error:
            return
        if outcome and isinstance(error, OSError) and not is_own_failure(outcome, self.rank):
            require_not_aborted(outcome, self._target.name)  # The abort is why its writes failed.

    def leave(self) -> None:
        """Vote, and return without the outcome. The vote counts while this process lives."""
        self._joined()
        self._left = True
        self._link.start(self._volume, self._vote_unattended)

    def abandon(self, reason: str) -> None:
        """Begin to abort the round, unless this rank has left it. Safe in a finalizer."""
        if self._member is not None and not self._left and portal.is_current(self._portal):
            self._left = True
            self._link.start(self._volume, _abort_unattended, self._link, self._member, reason)

    async def _join(self, filesystem: FileSystem) -> None:
        self._member = await filesystem.rounds.join(self._target, self.rank)
        current = self._member.round
        self._top = current.id
        if self._target.holds_files and current.may_hold:
            current.held = current.held or HeldFiles(filesystem, current, self._umask)
        if isinstance(current.held, HeldFiles):
            self._held = current.held

    def _run(
        self, function: Callable[[FileSystem, *Arguments], Awaitable[T]], *arguments: *Arguments
    ) -> T:
        async def after_gathering(filesystem: FileSystem) -> T:
            await self._gather(filesystem)
            return await function(filesystem, *arguments)

        return self._add(after_gathering)

    async def _gather(self, filesystem: FileSystem) -> None:
        if not (self._sees_all or self._joined().round.terms.coordinated):
            await filesystem.rounds.gather(self.round_id)
            self._sees_all = True

    def _holder(self, filesystem: FileSystem) -> HeldFiles | None:
        """A forked child has only a copy of what its parent holds."""
        return self._held if self._held and self._held.filesystem is filesystem else None

    async def _claim(
        self, filesystem: FileSystem, where: Where, is_file: bool = True
    ) -> HeldFiles | None:
        held = self._holder(filesystem)
        return held if held and await held.claim(self._joined(), [where], is_file) else None

    async def _vote_unattended(self, filesystem: FileSystem) -> None:
        await _vote(filesystem, self._joined())

    async def _write(self, filesystem: FileSystem, where: Where, data: memoryview) -> None:
        """A new file takes its name at once: a round that lost any bytes is never published."""
        if (held := await self._claim(filesystem, where)) and len(data) <= packer.SMALL_BYTES:
            return await held.add(self._joined(), [(where, data)])
        if where.path.endswith(b"/"):
            return await super()._write(filesystem, where, data)
        small = len(data) <= packer.SMALL_BYTES and is_packable(where.path, len(data))
        if small and await packer.write(filesystem, where, data):
            return self._joined().count(len(data))
        try:
            handle = await paths.open_or_create(filesystem, where, exclusive=True, truncate=False)
        except AlreadyExists:
            return await super()._write(filesystem, where, data)
        try:
            await write_borrowed(self._adopt(handle), 0, data)
        finally:
            filesystem.release(handle)
        return None

    async def _write_chunk(self, filesystem: FileSystem, chunk: list[writing.Taken]) -> None:
        sizes = [len(file[1]) for file in chunk]
        if any(file[3][1] != NOW_NS for file in chunk):
            await self._gather(filesystem)  # A held file of its name would be judged by that time.
        elif (held := self._holder(filesystem)) and len(chunk) > _MOST_HELD_AT_ONCE:
            await held.stop()
        elif held:
            places = [self._where(file[0]) for file in chunk]
            small = max(sizes) <= packer.SMALL_BYTES and sum(sizes) <= MOST_HELD_BYTES
            plain = all(file[2:] == _NO_ATTRIBUTES for file in chunk)
            if await held.claim(self._joined(), places) and small and plain:
                contents = (file[1] for file in chunk)
                return await held.add(self._joined(), zip(places, contents, strict=True))
        await super()._write_chunk(filesystem, chunk)
        return self._joined().count(sum(sizes))

    async def _make_directories(self, filesystem: FileSystem, where: Where) -> None:
        await self._claim(filesystem, where, is_file=False)
        await super()._make_directories(filesystem, where)

    def _open(self, path: AnyPath, mode: str, held: bool) -> File:
        if mode not in ("wb", "w+b"):
            return super()._open(path, mode, held)
        opened = self._add(self._open_anew, self._where(path))
        if isinstance(opened, Handle):
            return File(self._link, self._volume, self._adopt(opened), os.fsdecode(path), mode)
        assert self._held is not None
        return FileInMemory(self._link, self._volume, self._held, opened, mode)

    async def _open_anew(self, filesystem: FileSystem, where: Where) -> Handle | HeldFile:
        if (held := await self._claim(filesystem, where)) and (
            file := held.open(self._joined(), where)
        ):
            return file
        return await paths.open_or_create(filesystem, where, exclusive=False, truncate=True)

    def _checked(self, paths: list[bytes]) -> list[bytes]:
        return [self._where(path).path for path in paths]

    def _joined(self) -> Rank:
        if self._member is None:
            raise InvalidArgument("use the checkpoint in a `with` statement")
        return self._member

    def _where(self, path: AnyPath) -> Where:
        self._joined()
        where = super()._where(path)
        if posixpath.normpath(where.path).partition(b"/")[0] in (b"", b".."):
            raise InvalidArgument(f"{quoted(path)} is outside the checkpoint; give a relative path")
        return where

    def _adopt(self, handle: Handle) -> Handle:
        handle.on_write, handle.rank = self._joined().count, self.rank
        return handle


async def _vote(filesystem: FileSystem, member: Rank) -> Outcome:
    try:
        return await filesystem.rounds.vote(member)
    except trio.Cancelled:
        filesystem.rounds.abort(member, "was interrupted")
        raise


async def _abort_unattended(
    filesystem: FileSystem, _: ClusterLink, member: Rank, reason: str
) -> None:
    """Holds the link, whose lease would otherwise end before the reason is sent."""
    await _abort(filesystem, member, reason)


async def _abort(filesystem: FileSystem, member: Rank, reason: str) -> Outcome | None:
    filesystem.rounds.abort(member, reason)
    with trio.move_on_after(_ABORT_WAIT_S):
        return await member.round.outcome.get()
    return None
