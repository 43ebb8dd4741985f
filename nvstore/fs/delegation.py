"""Which of a mount's changes are made here, under a delegation, and which go to the server.

Every request of a mount passes `call`. It is made here only if all that it touches is held and
known, and it is sure to succeed. Anything else goes to the server, which also words every refusal.

    what waits here          by default                 with `writeback`, and in staging
    a new file               until its close            after its close too
    mkdir, symlink           sent at once, and awaited  waits
    unlink, rename, link,    go to the server           wait
    chmod, appends

Invariants: a change that goes to the server goes after all that it depends on, and with `writeback`
after all batches. While it is under way nothing is changed here in the inodes that it names. A read
never returns what is older than this mount's own changes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.errors import Error, QuotaExceeded
from nvstore.fs.journal import ChangeBatch, LostChanges
from nvstore.fs.local_changes import ALL_INODES, Declined, Full, LocalChanges
from nvstore.fs.pending import NotHeld, NotKnown
from nvstore.fs.settings import Settings
from nvstore.fs.writer import WriteBuffers
from nvstore.protocol import files
from nvstore.protocol.files import Facts
from nvstore.protocol.merging import Merge
from nvstore.protocol.request import Effect, Request
from nvstore.protocol.runs import CommitStored
from nvstore.protocol.volumes import GetVolume

R = TypeVar("R")

_TRIES = 8
_OVERTAKE_S = 0.25
_MOST_OWN_STAGING = 4096

_LOCAL = (files.Create, files.Remove, files.Rename, files.Link, files.SetAttr)
_COMMITS = (files.Commit, CommitStored, Merge)
_NARROW_CHANGES = (
    *_LOCAL,
    *_COMMITS,
    files.Allocate,
    files.CopyRange,
    files.SetXattr,
    files.SetAcl,
)
"""They touch only the inodes and names in their fields."""
_NARROW_READS = (
    *(files.GetAttr, files.GetMap, files.List, files.Seek, files.CheckWritable),
    *(files.GetXattr, files.ListXattrs, GetVolume),
)
_INODE_FIELDS = ("inode", "parent", "new_parent", "source", "directory")


class Delegation:
    def __init__(self, shared: WriteBuffers, settings: Settings) -> None:
        self.on_loss: Callable[[LostChanges], None] = lambda _: None
        self._own_staging: set[int] = set()
        """Directories that this mount has made in rounds."""
        self._metadata, self._cache = shared.metadata, shared.metadata.cache
        self._writeback, self._synchronous = settings.writeback, settings.synchronous
        self.local = local = LocalChanges(shared, settings.writeback)
        self.losses = local.losses
        self._pending, self._journal, self._grants = local.pending, local.journal, local.grants
        self._busy = local.busy
        self.is_lazy, self.try_write = local.is_lazy, local.try_write
        self.give_back = self._grants.give_back
        self.seal = local.journal.seal
        local.journal.on_loss = self._note_loss
        shared.lease.on_give_back = self._grants.recall
        shared.metadata.route = self.call

    @property
    def has_drafts(self) -> bool:
        return bool(self._journal.drafts)

    def is_pending(self, inode: int) -> bool:
        return inode in self._pending.attrs

    async def drain(self, *inodes: int) -> None:
        """Send all batches, and the drafts of or in these inodes. `losses` has what failed."""
        if inodes and self._journal.drafts:
            self._journal.seal_around(inodes)
        await self._journal.drain()

    async def drain_for(self, inode: int) -> None:
        """Make a file durable, and the way to it."""
        if self._writeback or inode in self._pending.attrs:
            await self.drain(inode)

    async def drain_round(self, round_id: int) -> None:
        await self.drain(*(i for i, one in self._journal.drafts.items() if one.round == round_id))

    async def drain_all(self) -> None:
        self._journal.seal_around(None)
        await self._journal.drain()

    def end_with_lease(self, error: Error) -> None:
        self._journal.lose_all(error)
        self._grants.forget()

    async def call(self, request: Request[R], only_under: int = 0) -> R:
        if request.EFFECT is Effect.NONE:
            return await self._read(request)
        local: Any = await self.change(request) if type(request) in _LOCAL else None
        reply: R = local or await self.send(request, only_under)
        return reply

    async def change(self, request: Request[Any], drafts: bool = False) -> Facts | None:
        """Make it here, after getting what that takes. With `drafts`, a new file stays open."""
        self.losses.report()
        creates = isinstance(request, files.Create)
        if creates:
            self.local.count_create()
        for _ in range(_TRIES):
            try:
                facts, batch = self.local.make(request, drafts)
            except (Declined, Error):
                return None
            except NotHeld as lack:
                if not await self._acquire(lack.inode, creates):
                    return None
            except NotKnown as lack:
                if isinstance(lack.key, tuple):
                    await self._metadata.lookup(*lack.key)
                else:
                    await self._metadata.attr(lack.key)
            except Full:
                if not (self._writeback and await self._journal.await_room()):
                    return None
            else:
                if batch and not self.is_lazy(batch.round):
                    await self._await_commit(batch, facts)
                return facts
        return None

    async def _await_commit(self, batch: ChangeBatch, facts: Facts) -> None:
        try:
            await self._journal.drain()
        except trio.Cancelled:  # It will still happen, but the kernel is told that it has failed.
            self._cache.on_forget(facts.entries[0].parent)
            raise
        if batch.error:
            raise batch.error.again()

    def try_change(self, request: Request[Any], drafts: bool = False) -> Facts | None:
        """Like `change`, if that takes no waiting."""
        if not self._grants.is_usable or self.losses.has_news:
            return None
        if isinstance(request, files.Create):
            if not (drafts or self._writeback):
                return None
            self.local.created_at = trio.current_time()
        try:
            return self.local.make(request, drafts)[0]
        except (Declined, Error, NotHeld, NotKnown, Full):
            return None

    async def write(
        self, inode: int, offset: int, data: Bytes, may_start: Callable[[], bool]
    ) -> bool:
        """If not taken, the caller stores these bytes, and the file's draft is on its way."""
        if (
            may_start()
            and inode not in self._journal.drafts
            and self.local.appendable(inode, offset, data)
        ):
            if not self._journal.fits(len(data)):
                await self._journal.await_room()
            await self._acquire(inode, creates=False, files_too=True)
        if self.try_write(inode, offset, data, may_start()):
            return True
        if inode in self._journal.drafts:
            self._journal.seal(inode)
            self._journal.hurry()
        return False

    def close(self, inode: int) -> None:
        """A shell closes a new file before it writes, so an empty one waits for its release."""
        if (draft := self._journal.drafts.get(inode)) and draft.data:
            self._journal.seal(inode)

    async def send(self, request: Request[R], only_under: int = 0) -> R:
        """Have the server make a change."""
        inodes = self._named_by(request) if isinstance(request, _NARROW_CHANGES) else [ALL_INODES]
        self._busy.update(inodes)
        try:
            if isinstance(request, _COMMITS):
                await self._make_way_for_bytes(request, request.inode)
            else:
                earlier = self.losses.latest
                if not self._journal.is_empty:
                    await self._make_way(request, inodes)
                self.losses.report()
                self.losses.report_after(earlier)
            reply = await self._metadata.ask(request, only_under)
        except QuotaExceeded:
            self._grants.room_bytes = self._grants.room_inodes = 0
            raise
        finally:
            for inode in inodes:
                if left := self._busy.pop(inode) - 1:
                    self._busy[inode] = left
        if isinstance(facts := getattr(reply, "facts", reply), Facts) and facts.attrs:
            for attr in facts.attrs if self._pending.attrs else ():
                if attr.is_directory and (own := self._pending.attrs.get(attr.inode)):
                    self._pending.revise(replace(attr, size=max(attr.size, own.size)))
            self._grants.note_time((attr := facts.attrs[0]).ctime_ns)
            if attr.round and attr.is_directory and isinstance(request, files.Create):
                if len(self._own_staging) >= _MOST_OWN_STAGING:
                    self._own_staging.clear()
                self._own_staging.add(attr.inode)
        if isinstance(request, files.Commit):
            self._grants.room_bytes -= sum(piece.length for piece in request.slices)
        elif isinstance(request, CommitStored):
            self._grants.room_bytes -= sum(run.size_bytes for run in request.contents.runs)
        return reply

    async def _make_way_for_bytes(self, request: Request[Any], inode: int) -> None:
        """After lost bytes of their own file they would leave a hole. No other loss stops them."""
        if not self._journal.is_empty:
            self._journal.seal(inode)
            earlier = self._journal.batches_of(inode)
            await self._make_way(request, [inode])
            for batch in earlier:
                if batch.error:
                    raise batch.error.again()

    async def _make_way(self, request: Request[Any], inodes: list[int]) -> None:
        """By default no order is owed, so a change of names need not share an outage of devices."""
        pending = [inode for inode in inodes if inode in self._pending.attrs]
        if ALL_INODES in inodes:
            await self.drain_all()
        elif self._writeback or not all(self._may_overtake(request, one) for one in pending):
            await self.drain(*inodes)
        elif pending:
            with trio.move_on_after(_OVERTAKE_S):
                await self.drain(*pending)
            # What is pending of these directories will lack this change.
            self._cache.recalled_while_pending.update(filter(self.is_pending, pending))

    def _may_overtake(self, request: Request[Any], directory: int) -> bool:
        pending = self._pending
        if pending.attrs[directory].round or directory in pending.unborn:
            return False
        if not isinstance(request, files.Create | files.Remove) or directory != request.parent:
            return False
        return (directory, request.name) not in pending.names

    async def _read(self, request: Request[R]) -> R:
        pending = self._pending
        if not pending.attrs:
            return await self._metadata.ask(request)
        if isinstance(request, files.Lookup):
            if request.parent in pending.unborn or (request.parent, request.name) in pending.names:
                await self.drain(request.parent)
        elif not isinstance(request, _NARROW_READS):
            await self.drain_all()
        elif inodes := [inode for inode in _inodes_in(request) if inode in pending.attrs]:
            await self.drain(*inodes)
        reply = await self._metadata.ask(request)
        if isinstance(reply, Facts):
            outdated = self._cache.outdates
            if inodes := [one.inode for one in reply.attrs if outdated(one.inode, reply.stamp)]:
                await self.drain(*inodes)
                return await self._metadata.ask(request)
        return reply

    def _named_by(self, request: Request[Any]) -> list[int]:
        inodes = _inodes_in(request)
        if isinstance(request, files.Remove | files.Rename | files.Link):
            names = [(request.parent, request.name)]
            if isinstance(request, files.Rename):
                names.append((request.new_parent, request.new_name))
            for name in names:
                child = self._metadata.known_child(*name)
                inodes += [ALL_INODES] if child is None else [child] * bool(child)
        return inodes

    async def _acquire(self, inode: int, creates: bool, files_too: bool = False) -> bool:
        """Asking costs as much as one change does, so it must promise to save more."""
        attr = self._cache.attr(inode)
        if self._synchronous or attr is None or not (attr.is_directory or files_too):
            return False
        if not (self.is_lazy(attr.round) or self.local.is_in_streak):
            return False

        def is_wanted() -> bool:
            if not attr.round:
                return bool(attr.links)
            # Every mount of a job would else ask for the directories that they all write in.
            own = inode in self._own_staging or self._pending.holds(inode)
            rounds = self.local.rounds
            return rounds.is_writing(attr.round) and (own or rounds.has_all_ranks(attr.round))

        may_ask = is_wanted() and self._grants.may_ask(inode)
        return may_ask and await self._grants.acquire(attr, creates, is_wanted)

    def _note_loss(self, loss: LostChanges) -> None:
        self._cache.clear()
        if not loss.round:
            self._grants.pause()
            if loss.acknowledged:
                self.losses.note(loss.error)
        self.on_loss(loss)


def _inodes_in(request: Request[Any]) -> list[int]:
    return [inode for name in _INODE_FIELDS if (inode := getattr(request, name, 0))]
