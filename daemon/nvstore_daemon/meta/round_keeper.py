"""Open rounds as the connections see them: who waits, who has gone, and when to publish."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import trio

from nvstore.base.errors import TryAgain
from nvstore.base.system import System
from nvstore.protocol.checkpoints import Outcome, RoundState, Watch
from nvstore.protocol.extents import LeaseId
from nvstore_daemon.meta.clients import Client, Clients
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.db import rounds
from nvstore_daemon.meta.db.events import RoundChanged
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VOLUMES
from nvstore_daemon.meta.ops import catalog, round_endings

_TICK_S = 0.2
_RECONNECT_TICKS = 25
"""A member whose connection has closed has five seconds to come back."""


@dataclass(slots=True, eq=False)
class _OpenRound:
    latest: RoundChanged
    leases: set[LeaseId] = field(default_factory=set)
    witnesses: Counter[LeaseId] = field(default_factory=Counter)
    """Members with a Watch waiting that knows all have joined."""
    absent_ticks: dict[LeaseId, int] = field(default_factory=dict)
    ending: bool = False
    changed: trio.Event = field(default_factory=trio.Event)


class RoundKeeper:
    def __init__(self, clients: Clients, system: System, nursery: trio.Nursery) -> None:
        self._clients = clients
        self._system = system
        self._nursery = nursery
        self._open: dict[tuple[int, int], _OpenRound] = {}
        self._publishing: dict[tuple[int, int], trio.Event] = {}
        self.committer: Committer

    def misses_a_member(self, volume: int, round_id: int) -> bool:
        current = self._open.get((volume, round_id))
        return current is not None and bool(current.absent_ticks)

    def note(self, event: RoundChanged) -> None:
        key = (event.volume, event.outcome.round)
        current = self._open.setdefault(key, _OpenRound(event))
        news = event.outcome != current.latest.outcome
        current.latest = event
        current.leases.update(event.new_leases)
        if event.outcome.state != RoundState.OPEN:
            del self._open[key]
        if news:
            current.changed.set()
            current.changed = trio.Event()
        self._publish_if_ready(current)

    async def watch(self, client: Client, request: Watch) -> Outcome:
        lease, key = client.lease.id, (client.lease.volume, request.round)
        if current := self._open.get(key):
            witness = request.knows_all_joined and lease in current.leases
            try:
                if witness:
                    current.witnesses[lease] += 1
                    self._publish_if_ready(current)
                while (outcome := current.latest.outcome).state == RoundState.OPEN:
                    if outcome.all_joined and not request.knows_all_joined:
                        return outcome
                    await current.changed.wait()
            finally:
                if witness:
                    current.witnesses[lease] -= 1
                    if not current.witnesses[lease]:
                        del current.witnesses[lease]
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
        event, absent = current.latest, {}
        for lease in current.leases:
            client = self._clients.by_lease.get(lease)
            if client and not client.connected:
                # One that has not connected to this server at all may only be cut off from it.
                absent[lease] = current.absent_ticks.get(lease, 0) + (client.peer is not None)
        current.absent_ticks = absent
        if current.ending:
            return
        if gone := [lease for lease, ticks in absent.items() if ticks > _RECONNECT_TICKS]:
            fate = round_endings.HUNG_UP
            await self.committer.write(lambda tx: round_endings.abort_rounds_of(tx, gone[0], fate))
        elif self._system.now_ns() >= event.deadline_ns:
            silent = [lease for lease in current.leases if lease not in current.witnesses]
            await self.committer.write(
                lambda tx: round_endings.abort_overdue(
                    tx, event.volume, event.outcome.round, silent
                )
            )

    def _publish_if_ready(self, current: _OpenRound) -> None:
        event = current.latest
        ready = event.all_voted and len(current.witnesses) == len(current.leases)
        if ready and not current.ending and event.outcome.state == RoundState.OPEN:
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
    if found := VOLUMES.find(tx.db, "id = ? AND state = 'ready'", volume):
        tx.enter(found)
        catalog.retire_expired(tx)


def load_open_rounds(tx: Transaction) -> list[RoundChanged]:
    members = "SELECT DISTINCT lease FROM ranks WHERE volume = ? AND round = ?"
    return [
        found.event(tuple(lease for (lease,) in tx.db.all(members, found.volume, found.id)))
        for found in rounds.ROUNDS.select(tx.db, "ended_ns = 0")
    ]
