"""This client's ranks in checkpoint rounds. They share joins, votes and one wait for the end.

A vote says that the rank's files are whole. It can store what this client buffers, but not what the
program does: `pickle.dump(state, f)` may have written nothing until `f` is closed. So a file that
is still open for writing, and not synced, aborts the round.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Protocol

import trio

from nvstore.base.errors import CheckpointAborted, Error, InvalidArgument, Stale, Unavailable
from nvstore.base.system import System
from nvstore.base.tasks import Promise
from nvstore.base.text import quoted
from nvstore.fs.delegation import Delegation
from nvstore.fs.file import Handle, OpenFile
from nvstore.fs.gather import Gatherer
from nvstore.fs.lease import Lease
from nvstore.fs.metadata import Metadata
from nvstore.protocol.checkpoints import (
    NO_ATTEMPT,
    Abort,
    AwaitDeliveries,
    Ballot,
    Join,
    Member,
    Outcome,
    Progress,
    RoundState,
    Terms,
    Vote,
    Watch,
)

_PROGRESS_INTERVAL_S = 1.0
_REPORTS_IN_A_SECOND = 128
"""Of progress, by all the clients of a round together."""
_QUIET_CLIENTS = 64
"""In a round of more, the server does not show each of them every second that it is alive."""
_FIRST_WATCH_S = 0.5
"""A rank that votes sooner needs one Watch less."""
_JOINS_WAIT_S, _VOTES_WAIT_S = 0.1, 1.0
"""For this client's other ranks. The round cannot be published without them anyway."""
_CLOSING_TRIES, _CLOSING_PAUSE_S = 100, 0.02
"""Neither the kernel nor a finalizer waits for its word that a file is closed to arrive."""
_MOST_NAMED = 3


@dataclass(frozen=True, slots=True)
class Target:
    """Where a round publishes: at `name`, in `directory` below the inode `start`."""

    start: int
    directory: bytes
    name: bytes
    terms: Terms
    mode: int
    uid: int
    gid: int
    holds_files: bool = False


class FilesForVote(Protocol):
    """Files that are kept back for a vote. A failure to store one aborts the round, and raises."""

    async def finish(self, rank: "Rank") -> None: ...

    async def stop(self) -> None: ...

    async def deliver(self, ballots: tuple[Ballot, ...]) -> None: ...


@dataclass(slots=True, eq=False)
class JoinedRound:
    id: int
    first_rank: int
    terms: Terms
    all_joined: bool = False
    may_hold: bool = False
    held: FilesForVote | None = None
    members: int = 0
    ballots: int = 0
    """How many ranks this client has in it, and how many of them are ready to vote."""
    voted: trio.Event = field(default_factory=trio.Event)
    outcome: Promise[Outcome] = field(default_factory=Promise)
    loss: Error | None = None
    """Set if bytes written here for this round were dropped."""
    watching: trio.CancelScope = field(default_factory=trio.CancelScope)
    aborting: bool = False
    writing: set[int] = field(default_factory=set)
    """This client's ranks that have yet to vote."""
    progress: dict[int, int] = field(default_factory=dict)
    """The bytes of each rank that has written since the server was last told."""

    @property
    def is_open(self) -> bool:
        return not self.outcome.settled and not self.aborting

    @property
    def clients(self) -> float:
        """About how many it has, if the others have as many ranks as this one."""
        return 1 if self.terms.coordinated else self.terms.world_size / max(1, self.members)


@dataclass(slots=True, eq=False)
class Rank:
    round: JoinedRound
    number: int
    written_bytes: int = 0

    def count(self, size_bytes: int) -> None:
        self.written_bytes += size_bytes
        self.round.progress[self.number] = self.written_bytes


def require_not_aborted(outcome: Outcome, name: bytes) -> None:
    if outcome.state == RoundState.ABORTED:
        message = f"checkpoint {quoted(name)} was aborted: {outcome.reason}"
        raise CheckpointAborted(message, ranks=outcome.at_fault)


class Rounds:
    def __init__(
        self,
        metadata: Metadata,
        lease: Lease,
        files: dict[int, OpenFile],
        system: System,
        nursery: trio.Nursery,
        delegation: Delegation | None = None,
    ) -> None:
        self._delegation = delegation
        if delegation:
            delegation.local.rounds = self
        self._metadata = metadata
        self._lease = lease
        self._files = files
        self._system = system
        self._nursery = nursery
        self._open: dict[int, JoinedRound] = {}
        self._joins = Gatherer(self._send_joins, nursery, self._wait_for_joins_s)
        self._votes = Gatherer(self._send_votes, nursery, _wait_for_votes_s)
        self._expected: dict[int, int] = {}
        """By its world size, how many ranks the last round had here, until the next is joined."""
        lease.is_in_round = lambda: bool(self._open)

    async def join(self, target: Target, number: int) -> Rank:
        if target.terms.world_size > 1 and not target.terms.attempt:
            raise InvalidArgument(NO_ATTEMPT)
        joining = self._joins.submit(target, number, Member(number, self._system.random_id()))
        try:
            return Rank(await joining.get(), number)
        except trio.Cancelled:
            self._nursery.start_soon(self._abandon, joining, number)
            raise

    async def vote(self, rank: Rank) -> Outcome:
        """Make the round's files durable, vote, and wait for the round to end."""
        current = rank.round
        current.writing.discard(rank.number)
        try:
            if current.held:
                await current.held.finish(rank)
            if unfinished := await self._unfinished_files(rank):
                self.abort(rank, f"neither closed nor synced {unfinished}")
        except Error as error:
            self.abort(rank, f"could not check its open files: {error}")
        await self._send_delegated(rank)
        dirty = [f for f in self._files.values() if f.round == current.id and f.writer.dirty]
        for file in dirty:
            file.writer.seal()
        for file in dirty:
            await file.settle()
        if current.loss is not None:
            self.abort(rank, f"could not store its files: {current.loss}")
        elif current.is_open:
            current.progress.pop(rank.number, None)
            current.ballots += 1
            self._votes.submit(current, rank.number, Ballot(rank.number, rank.written_bytes))
        return await current.outcome.get()

    async def gather(self, round_id: int) -> None:
        """Return once all that any rank has written is in the staging directory, for good."""
        if current := self._open.get(round_id):
            if current.held:
                await current.held.stop()
            else:
                current.may_hold = False
        await self._lease.wait(AwaitDeliveries(round_id))

    def abort(self, rank: Rank, reason: str) -> None:
        """Begin to abort the round, unless it has ended. Its `outcome` tells how it did."""
        current = rank.round
        if current.is_open:
            current.aborting = True
            current.watching.cancel()  # A new Watch would tell a restarted server that all live.
            self._nursery.start_soon(
                self._send_abort, current, Abort(current.id, rank.number, reason)
            )

    def note_loss(self, round_id: int, error: Error) -> None:
        if current := self._open.get(round_id):
            current.loss = current.loss or error

    def is_writing(self, round_id: int) -> bool:
        """Whether a vote is still to come from here, which sends the changes that wait."""
        current = self._open.get(round_id)
        return bool(current and current.is_open and current.writing and not current.loss)

    def has_all_ranks(self, round_id: int) -> bool:
        current = self._open.get(round_id)
        return current is not None and current.members == current.terms.world_size

    async def _send_delegated(self, rank: Rank) -> None:
        if self._delegation is None:
            return
        await self._delegation.drain_round(rank.round.id)
        if not rank.round.writing:  # The publication would only have to recall them.
            with contextlib.suppress(Error):
                await self._delegation.give_back()

    async def _unfinished_files(self, rank: Rank) -> str:
        """Name them. The client's last rank to vote also answers for those of no known rank."""
        current, last = rank.round, not rank.round.writing
        handles = [
            handle
            for file in self._files.values()
            if file.round == current.id
            for handle in file.handles
            if handle.unfinished and (last or handle.rank == rank.number)
        ]
        # A temporary file is no part of the checkpoint.
        handles = [h for h in handles if h.awaits_name or await self._has_a_name(h)]
        for _ in range(_CLOSING_TRIES):
            inodes = {h.file.inode for h in handles if h.unfinished and h in h.file.handles}
            if not inodes or current.outcome.settled:
                return ""
            await trio.sleep(_CLOSING_PAUSE_S)
        names = await self._find_names(current.id, inodes)
        more = f" and {len(inodes) - len(names)} more" if len(inodes) > len(names) else ""
        return ", ".join(map(quoted, names)) + more if names else "a file that has no name yet"

    async def _has_a_name(self, handle: Handle) -> bool:
        try:
            return (await self._metadata.attr(handle.file.inode)).links > 0
        except Stale:
            return False

    async def _find_names(self, top: int, inodes: set[int]) -> list[bytes]:
        found: dict[int, bytes] = {}
        unread = [(b"", top)]
        while unread and len(found) < min(len(inodes), _MOST_NAMED):
            prefix, directory = unread.pop()
            async for name, attr in self._metadata.listing(directory):
                if attr.is_directory:
                    unread.append((prefix + name + b"/", attr.inode))
                elif attr.inode in inodes:
                    found.setdefault(attr.inode, prefix + name)
        return sorted(found.values())[:_MOST_NAMED]

    def _wait_for_joins_s(self, target: Target, count: int) -> float:
        return _JOINS_WAIT_S if count < self._expected.get(target.terms.world_size, 0) else 0

    async def _send_joins(self, target: Target, members: tuple[Member, ...]) -> JoinedRound:
        self._expected = {}
        what, owner = (target.name, target.terms, members), (target.mode, target.uid, target.gid)
        how = (target.directory, target.holds_files)
        if self._delegation:  # The directory may have only just been made.
            await self._delegation.drain_for(target.start)
        outcome = await self._lease.call(
            Join(target.start, *what, *owner, *how, awaits_deliveries=True)
        )
        require_not_aborted(outcome, target.name)
        if (current := self._open.get(outcome.round)) is None:
            current = JoinedRound(
                outcome.round, members[0].rank, target.terms, may_hold=outcome.may_hold
            )
            self._open[current.id] = current
            self._nursery.start_soon(self._watch, current, outcome)
            self._nursery.start_soon(self._report_progress, current)
        current.members += len(members)
        current.writing.update(member.rank for member in members)
        return current

    async def _send_votes(self, current: JoinedRound, ballots: tuple[Ballot, ...]) -> None:
        try:
            if current.is_open and current.held:
                await current.held.deliver(ballots)
            elif current.is_open:
                await self._lease.call(Vote(current.id, ballots))
        except Error as error:
            self.abort(Rank(current, ballots[0].rank), f"could not vote: {error}")
        current.voted.set()

    async def _report_progress(self, current: JoinedRound) -> None:
        await trio.sleep(_PROGRESS_INTERVAL_S)
        interval_s = max(_PROGRESS_INTERVAL_S, current.clients / _REPORTS_IN_A_SECOND)
        turn = current.first_rank / current.terms.world_size
        await trio.sleep((interval_s - _PROGRESS_INTERVAL_S) * turn)
        while not current.outcome.settled:
            ballots = tuple(Ballot(*written) for written in current.progress.items())
            current.progress.clear()
            if ballots:
                with contextlib.suppress(Error):
                    await self._lease.call(Progress(current.id, ballots))
            await trio.sleep(interval_s)

    async def _watch(self, current: JoinedRound, outcome: Outcome) -> None:
        with current.watching:
            if current.may_hold:
                with trio.move_on_after(_FIRST_WATCH_S):
                    await current.voted.wait()
            try:
                while outcome.state == RoundState.OPEN:
                    current.all_joined |= outcome.all_joined
                    if current.may_hold and not outcome.may_hold:
                        current.may_hold = False
                        if current.held and not await _stops(current.held):
                            return
                    quiet = current.clients > _QUIET_CLIENTS
                    outcome = await self._lease.wait(
                        Watch(current.id, current.all_joined, current.may_hold, quiet)
                    )
                self._end(current, outcome)
            except Error as error:
                self.abort(Rank(current, current.first_rank), "lost the metadata server")
                current.outcome.reject(_unknown(error))

    async def _send_abort(self, current: JoinedRound, request: Abort) -> None:
        """Outlast any outage: a later rank that watched this round would revive its dead votes."""
        while True:
            try:
                return self._end(current, await self._lease.call(request))
            except Error as error:
                current.outcome.reject(_unknown(error))
                if not isinstance(error, Unavailable):
                    return self._forget(current)

    async def _abandon(self, joining: Promise[JoinedRound], number: int) -> None:
        with contextlib.suppress(Error):
            self.abort(Rank(await joining.get(), number), "was interrupted")

    def _end(self, current: JoinedRound, outcome: Outcome) -> None:
        self._forget(current)
        self._expected = {current.terms.world_size: current.members}
        current.outcome.resolve(outcome)

    def _forget(self, current: JoinedRound) -> None:
        if self._open.get(current.id) is current:
            del self._open[current.id]


def _wait_for_votes_s(current: JoinedRound, _: int) -> float:
    """Never long beside the timeout: a rank whose vote is waiting would be named as late."""
    if current.ballots >= current.members:
        return 0
    return min(_VOTES_WAIT_S, current.terms.timeout_s / 100)


async def _stops(held: FilesForVote) -> bool:
    """If not, the round is being aborted, and the answer to that ends it."""
    try:
        await held.stop()
    except Error:
        return False
    return True


def _unknown(cause: Error) -> Unavailable:
    return Unavailable(f"the checkpoint's outcome is unknown: {cause}")
