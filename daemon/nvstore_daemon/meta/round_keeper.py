"""Open rounds as the connections see them: who waits, who has gone, and when to publish.

Invariant: a round is published only if all its ranks were alive at one moment. Votes alone do not
show that. Rank 0 could vote and die with its job, and rank 1 of the restarted job could then join
under the same name and complete a checkpoint that is half of each. So every member must also have a
Watch waiting that it sent after hearing that all had joined:

    rank 0     join ── vote ── watch ────────▶ "all joined" ── watch again ─┐
    rank 1                           join ───▶ "all joined" ── vote, watch ─┴─▶ publish

Only a live process sends that last Watch. It is known in memory alone, so a new server hears from
every member again.

A round may have tens of thousands of leases. So a request here costs the same however many there
are, and all of them are woken at most three times: when all have joined, when the files that they
keep back are wanted, and at the end.

Keeping files back is a delegation. A round's first ranks get it, and all lose it for good as soon
as anybody could notice: see `nvstore.api.held`. It is never taken from a silent holder. Whoever
wants to look waits, as the round itself has to.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import trio

from nvstore.base.errors import TryAgain
from nvstore.base.system import System
from nvstore.protocol.checkpoints import Join, Outcome, RoundState, Watch
from nvstore.protocol.extents import LeaseId
from nvstore_daemon.meta.clients import Client, LiveClients
from nvstore_daemon.meta.coalescing import Coalescer
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.db import ranks, rounds, volumes
from nvstore_daemon.meta.db.events import RoundChanged, StagingChanged
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import catalog, round_endings

_TICK_S = 0.2
_RECONNECT_TICKS = 25
"""A member whose connection has closed has five seconds to come back."""
_JOINS_WAIT_S, _VOTES_WAIT_S = 0.025, 0.1
"""A join that waits holds up its rank. A vote holds up nobody, as the last one does not wait."""
_FEW_RANKS = 8
_LEASES_FOR_A_TICK = 4096
"""The members of a larger round are looked over less often."""


@dataclass(slots=True, eq=False)
class _OpenRound:
    latest: RoundChanged
    leases: set[LeaseId] = field(default_factory=set)
    confirmed: Counter[LeaseId] = field(default_factory=Counter)
    """Members with a Watch waiting that knows all have joined."""
    absent_ticks: dict[LeaseId, int] = field(default_factory=dict)
    ballots_come: int = 0
    """Committed or not, and repeats too. It only decides who waits for others."""
    unchecked_ticks: int = 0
    ending: bool = False
    changed: trio.Event = field(default_factory=trio.Event)
    directories: dict[int, None] = field(default_factory=dict)
    """Those whose attributes have changed with no recall."""
    holders: set[LeaseId] = field(default_factory=set)
    """Members that may be keeping files back."""
    files_wanted: bool = False
    holders_told: bool = False
    delivered: trio.Event = field(default_factory=trio.Event)
    """Set once the files are wanted and no holder is left, or the round has ended."""

    def notify(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    def tell_holders(self) -> None:
        self.files_wanted = True
        if not self.holders:
            self.delivered.set()
        elif not self.holders_told:
            self.holders_told = True
            self.notify()

    def release(self, holder: LeaseId) -> None:
        if self.files_wanted:
            self.holders.discard(holder)
            self.tell_holders()


class RoundKeeper:
    def __init__(self, clients: LiveClients, system: System, nursery: trio.Nursery) -> None:
        self._clients = clients
        self._system = system
        self._nursery = nursery
        self._open: dict[tuple[int, int], _OpenRound] = {}
        self._publishing: dict[tuple[int, int], trio.Event] = {}
        self._joining = Coalescer(_JOINS_WAIT_S, nursery)
        self._voting = Coalescer(_VOTES_WAIT_S, nursery)
        self.committer: Committer

    async def inherit(self) -> None:
        """Which ranks an earlier server let keep files back is not known, so any library may."""
        for event in await self.committer.read(_load_open_rounds):
            self.note(event)
            current = self._open[event.volume, event.outcome.round]
            members = filter(None, map(self._clients.by_lease.get, event.new_leases))
            if not event.all_voted:
                current.holders.update(one.lease.id for one in members if not one.lease.caches)
            current.tell_holders()

    def recall_held_files(self, volume: int, round_id: int) -> bool:
        """This runs on the database thread. It writes and then reads, as `admit` does."""
        if (current := self._open.get((volume, round_id))) is None:
            return False
        current.files_wanted = True
        return bool(current.holders)

    async def before_join(self, client: Client, request: Join) -> None:
        terms = request.terms
        if terms.world_size > _FEW_RANKS and not terms.coordinated:
            topic = (client.lease.volume, terms.attempt)
            await self._joining.wait(topic, len(request.members), terms.world_size)

    async def before_vote(self, client: Client, round_id: int, ballots: int) -> None:
        current = self._open.get(key := (client.lease.volume, round_id))
        if current and ballots and not current.latest.outcome.coordinated:
            current.ballots_come += ballots
            last = current.ballots_come >= current.latest.world_size
            await self._voting.wait(key, ballots, 0 if last else current.latest.world_size)

    async def admit(self, client: Client, joined: Outcome, request: Join) -> Outcome:
        current = self._open.get((client.lease.volume, joined.round))
        if not request.awaits_deliveries:
            await self.await_deliveries(client, joined.round)
        elif current and request.holds_files and not current.files_wanted:
            current.holders.add(client.lease.id)
            return replace(joined, may_hold=not current.files_wanted)
        return joined

    async def await_deliveries(self, client: Client, round_id: int) -> None:
        if current := self._open.get((client.lease.volume, round_id)):
            current.files_wanted = True
            current.release(client.lease.id)
            await current.delivered.wait()

    def note_change(self, event: StagingChanged) -> None:
        if current := self._open.get((event.volume, event.round)):
            current.directories[event.directory] = None

    def misses_a_member(self, volume: int, round_id: int) -> bool:
        current = self._open.get((volume, round_id))
        return current is not None and bool(current.absent_ticks)

    def note(self, event: RoundChanged) -> list[tuple[int, int]]:
        """Return the inodes that now have to be recalled."""
        key = (event.volume, event.outcome.round)
        current = self._open.setdefault(key, _OpenRound(event))
        news = event.outcome != current.latest.outcome
        current.latest = event
        current.leases.update(event.new_leases)
        if news:
            current.notify()
        if event.outcome.state == RoundState.OPEN:
            self._publish_if_ready(current)
            return []
        del self._open[key]
        current.delivered.set()
        return [(event.volume, directory) for directory in current.directories]

    async def watch(self, client: Client, request: Watch) -> Outcome:
        lease, key = client.lease.id, (client.lease.volume, request.round)
        if current := self._open.get(key):
            confirms = request.knows_all_joined and lease in current.leases
            if not request.holding:
                current.release(lease)
            try:
                if confirms:
                    current.confirmed[lease] += 1
                    self._publish_if_ready(current)
                while (outcome := current.latest.outcome).state == RoundState.OPEN:
                    if request.holding and current.files_wanted:
                        return outcome
                    if outcome.all_joined and not request.knows_all_joined:
                        return replace(outcome, may_hold=request.holding)
                    await current.changed.wait()
            finally:
                if confirms:
                    current.confirmed[lease] -= 1
                    if not current.confirmed[lease]:
                        del current.confirmed[lease]
        else:
            outcome = await self.committer.read(lambda tx: rounds.require(tx, *key).outcome())
            await self._clients.await_inherited_caches(client.lease.volume)
        if (publishing := self._publishing.get(key)) is not None:
            await publishing.wait()  # No rank hears of it before every mount can see it.
        return outcome

    async def run(self) -> None:
        while True:
            for current in list(self._open.values()):
                with contextlib.suppress(TryAgain):
                    await self._check(current)
            await trio.sleep(_TICK_S)

    async def _check(self, current: _OpenRound) -> None:
        self._publish_if_ready(current)
        if current.files_wanted:
            current.tell_holders()
        current.unchecked_ticks += 1
        if current.unchecked_ticks * _LEASES_FOR_A_TICK < len(current.leases):
            return
        event, absent = current.latest, {}
        passed, current.unchecked_ticks = current.unchecked_ticks, 0
        for lease in current.leases:
            client = self._clients.by_lease.get(lease)
            if client and not client.connected:
                # One that has not connected to this server at all may only be cut off from it.
                ticks = current.absent_ticks[lease] + passed if lease in current.absent_ticks else 1
                absent[lease] = ticks if client.peer else 0
        current.absent_ticks = absent
        if current.ending:
            return
        if gone := [lease for lease, ticks in absent.items() if ticks > _RECONNECT_TICKS]:
            fate = round_endings.HUNG_UP
            await self.committer.write(lambda tx: round_endings.abort_rounds_of(tx, gone[0], fate))
        elif self._system.now_ns() >= event.deadline_ns:
            silent = current.leases - current.confirmed.keys()
            await self.committer.write(
                lambda tx: round_endings.abort_overdue(
                    tx, event.volume, event.outcome.round, silent
                )
            )

    def _publish_if_ready(self, current: _OpenRound) -> None:
        event = current.latest
        ready = event.all_voted and len(current.confirmed) == len(current.leases)
        if ready and not current.ending and event.outcome.state == RoundState.OPEN:
            assert current.confirmed.keys() == current.leases
            current.ending = True
            self._publishing[event.volume, event.outcome.round] = trio.Event()
            self._nursery.start_soon(self._publish, current, event.volume, event.outcome.round)

    async def _publish(self, current: _OpenRound, volume: int, round_id: int) -> None:
        try:
            with contextlib.suppress(TryAgain):
                if await self.committer.write(
                    lambda tx: round_endings.publish(tx, volume, round_id)
                ):
                    await self.committer.write(partial(_retire_expired, volume=volume))
        finally:
            current.ending = False
            self._publishing.pop((volume, round_id)).set()


def _retire_expired(tx: Transaction, volume: int) -> None:
    if found := volumes.if_ready(tx.db, volume):
        tx.enter(found)
        catalog.retire_expired(tx)


def _load_open_rounds(tx: Transaction) -> list[RoundChanged]:
    return [found.event(tuple(ranks.leases(tx.db, found))) for found in rounds.all_open(tx.db)]
