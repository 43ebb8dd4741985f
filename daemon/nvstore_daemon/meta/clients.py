"""The clients that hold leases: who is connected, what each caches, and recalls.

A caching client always has a Renew waiting here. A change answers it with the inodes to forget,
and the next Renew acknowledges that. The change is reported done only after the acknowledgement,
or after the client's right to cache has run out, which it checks itself at each use.

A client that caches nothing, or a mount that nobody is using, asks for no such right. Its Renew
waits here quietly for half a minute, and only keeps its lease alive.

Invariant: once a change is reported done, no other client with a lease serves what it replaced.
Else a rank could open a file that its peer has just closed, and read the old bytes.

    cache                          server                         writer
    renew, sent at t ────────────▶ may cache until arrival + 2 s
    may cache until t + 2 s        commit ◀────────────────────── rename
    forget ◀────────────────────── renewed: recall
    renew, acknowledging ────────▶ ─────────────────────────────▶ done

The client counts from sending and the server from arrival, so the client's right ends first, and no
clocks need agree. A change waits for the right as it stood at the commit, since any later one comes
with the recall. Who caches what is in memory only, so a new server has every cache emptied.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import trio

from nvstore.base.errors import AccessDenied, InvalidArgument, LeaseEnded
from nvstore.protocol.extents import LeaseId
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.leases import Renew, Renewed
from nvstore.protocol.limits import CACHE_RIGHT_S
from nvstore.rpc.server import Peer
from nvstore_daemon.meta.db.delegations import Delegations
from nvstore_daemon.meta.db.leases import HEEDS_STAGING, LeaseRow
from nvstore_daemon.meta.db.transaction import Transaction

_MAX_INTERESTS = 1 << 18
"""A client that has been told of more inodes than this is made to forget them all."""
_MAX_RECALLS = 8192
_LEAST_WAIT_WITHOUT_CACHE_S = 3.0
_GROUPS_APART_S = 2.0
"""Among up to 1,024 leases. It halves as they double."""
_SHORT_WAITS_APART_S = 1 / 32
_SCAN_REST_FOR_EACH_S = 0.0001
_UNREPORTED_OPEN_S = 10.0
"""How long after losing its connection a client may still report a file that it had open."""
_REPORT_AFTER_RESTART_S = 3.0


@dataclass(slots=True, eq=False)
class Client:
    lease: LeaseRow
    heard_at: float
    cache_until: float
    peer: Peer | None = None
    interests: dict[int, int] = field(default_factory=dict)
    """The stamp at which it was last told of each inode."""
    recalls: dict[int, int] = field(default_factory=dict)
    """The stamp of each recall that it has not acknowledged."""
    reset_stamp: int = 0
    """Of an unacknowledged order to forget everything."""
    acknowledged: int = 0
    watermark: int = 0
    """The highest that it has sent. No connection outlives the server, so memory is enough."""
    changed: trio.Event = field(default_factory=trio.Event)
    wanted_since: float | None = None
    """When its delegations were first recalled, until it gives them back."""
    has_news: bool = False
    """Its next renewal is answered at once."""

    def __hash__(self) -> int:
        return self.lease.id  # Not its address, or no simulation could be replayed.

    @property
    def connected(self) -> bool:
        return self.peer is not None and self.peer.connected

    @property
    def owes_answer(self) -> bool:
        return bool(self.recalls or self.reset_stamp)

    def refuse_if_given_up(self, origin: RequestOrigin) -> None:
        """A request can linger in a connection that its sender left, and arrive after others."""
        self.watermark = max(self.watermark, origin.watermark)
        if 0 < origin.sequence < self.watermark:
            raise InvalidArgument("this request was answered before, or its sender gave it up")

    def notify(self) -> None:
        self.changed.set()
        self.changed = trio.Event()


@dataclass(slots=True)
class Recall:
    stamp: int
    waits: list[tuple[Client, float]]

    async def wait(self) -> None:
        for client, cache_until in self.waits:
            with trio.move_on_at(cache_until):
                while client.owes_answer and client.acknowledged < self.stamp:
                    await client.changed.wait()


@dataclass(slots=True)
class _RenewalGroup:
    """Renewals that end at one moment. A timer and a waking cost more than an answer does."""

    members: dict[object, Client] = field(default_factory=dict)
    is_due: bool = False


class LiveClients:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._groups: dict[float, _RenewalGroup] = {}
        self.by_lease: dict[LeaseId, Client] = {}
        self.delegations = Delegations()
        self._interested: dict[tuple[int, int], Client | dict[Client, None]] = {}
        """Most inodes have one, and a directory may have thousands that come and go together."""
        self._caches: dict[int, dict[Client, None]] = {}
        """The clients that cache each volume."""
        self._caching_staging: dict[int, dict[Client, None]] = {}
        """Those of them that are of a release which caches the names in a round's staging."""
        self._owing: dict[int, dict[Client, None]] = {}
        """For each volume. The database thread reads it, so it must take a copy first."""
        self._resetting: dict[int, dict[Client, None]] = {}
        """Those of them that have been told to forget everything."""
        self._now = trio.current_time()
        self._all_reported_at = self._inherited_until = self._next_scan_at = self._now

    def add(self, lease: LeaseRow, inherited_stamp: int = 0) -> None:
        """A lease inherited from an earlier server may be caching anything."""
        now = trio.current_time()
        client = self.by_lease[lease.id] = Client(lease, now, now + CACHE_RIGHT_S)
        if lease.caches:
            self._caches.setdefault(lease.volume, {})[client] = None
        if lease.caches not in (0, HEEDS_STAGING):
            self._caching_staging.setdefault(lease.volume, {})[client] = None
        if inherited_stamp and lease.volume:
            self._all_reported_at = now + _REPORT_AFTER_RESTART_S
        if inherited_stamp and lease.caches:
            self._reset(client, inherited_stamp)
            self._inherited_until = client.cache_until

    async def await_inherited_caches(self, volume: int) -> None:
        """An earlier server may have committed a change, and died before recalling it."""
        if trio.current_time() < self._inherited_until:
            with trio.move_on_at(self._inherited_until):
                while resetting := self._resetting.get(volume):
                    client = next(reversed(resetting))
                    while client.reset_stamp:
                        await client.changed.wait()

    def remove(self, lease: LeaseId) -> None:
        if client := self.by_lease.pop(lease, None):
            self._caches.get(client.lease.volume, {}).pop(client, None)
            self._caching_staging.get(client.lease.volume, {}).pop(client, None)
            client.recalls.clear()
            client.reset_stamp, client.wanted_since = 0, None
            self._forget(client, list(client.interests))
            self._settle(client)
            if self.delegations.count(lease):
                self._nursery.start_soon(self._end_delegations, client)

    async def _end_delegations(self, client: Client) -> None:
        """One that was evicted may go on using them for as long as it may use its cache."""
        await trio.sleep_until(client.cache_until)
        self.delegations.forget(client.lease.id)

    def heard(self, lease: int, peer: Peer) -> Client:
        client = self.by_lease.get(LeaseId(lease))
        if client is None:
            raise LeaseEnded("the client's lease has ended")
        if peer.token != client.lease.token:  # A lease's id is no secret: it is in every key.
            raise AccessDenied("the lease is another client's")
        client.heard_at = trio.current_time()
        if peer.connected:
            client.peer = peer
        return client

    def overdue(self) -> list[LeaseId]:
        self._now = trio.current_time()
        if self._now < self._next_scan_at:
            return []
        self._next_scan_at = self._now + len(self.by_lease) * _SCAN_REST_FOR_EACH_S
        return [
            lease
            for lease, client in self.by_lease.items()
            if self._now - client.heard_at > (term_s := client.lease.term_ns / 1e9)
            # It renews, and yet keeps others waiting.
            or (client.wanted_since is not None and self._now - client.wanted_since > 2 * term_s)
        ]

    def is_connected(self, lease: LeaseId) -> bool:
        client = self.by_lease.get(lease)
        return client is not None and client.connected

    def may_have_open(self, volume: int, inode: int) -> bool:
        return self._now < self._all_reported_at or any(
            (client.reset_stamp or inode in client.recalls)
            and (client.connected or self._now - client.heard_at < _UNREPORTED_OPEN_S)
            for client in self._owing.get(volume, {}).copy()
        )

    async def await_recalls(self, client: Client, request: Renew) -> None:
        """The first half of a renewal. `recalls_for` follows, with no checkpoint between."""
        if not 0 <= request.wait_s <= client.lease.term_ns / 2e9:
            raise InvalidArgument("a renewal may wait for at most half of its lease's term")
        if not request.quiet_s:
            client.cache_until = trio.current_time() + CACHE_RIGHT_S
        self._acknowledge(client, request.acknowledged)
        least_s = 0 if client.lease.caches else _LEAST_WAIT_WITHOUT_CACHE_S
        group = self._group_within(max(request.wait_s, least_s))
        group.members[marker := object()] = client
        try:
            while client.lease.id in self.by_lease and not (
                group.is_due or client.owes_answer or client.has_news
            ):
                await client.changed.wait()
        finally:
            del group.members[marker]
            if request.quiet_s:  # An outage may have begun only now, and the lease must outlast it.
                client.heard_at = trio.current_time()

    def _group_within(self, wait_s: float) -> _RenewalGroup:
        apart_s = _GROUPS_APART_S / 2 ** max(0, len(self.by_lease).bit_length() - 10)
        now = trio.current_time()
        until = now + wait_s
        until -= until % (apart_s if wait_s > 4 * apart_s else _SHORT_WAITS_APART_S)
        if until <= now:
            return _RenewalGroup(is_due=True)
        if until not in self._groups:
            self._groups[until] = _RenewalGroup()
            self._nursery.start_soon(self._wake_at, until)
        return self._groups[until]

    async def _wake_at(self, moment: float) -> None:
        await trio.sleep_until(moment)
        group = self._groups.pop(moment)
        group.is_due = True
        for client in group.members.values():
            client.notify()

    def recalls_for(self, client: Client, stamp: int) -> Renewed:
        if client.lease.id not in self.by_lease:
            raise LeaseEnded("the client's lease has ended")
        client.has_news, give_back = False, client.wanted_since is not None
        if client.reset_stamp:
            return Renewed(stamp, everything=True, give_back=give_back)
        return Renewed(stamp, tuple(client.recalls), give_back=give_back)

    def ask_holder(self, lease: LeaseId) -> Client | None:
        """Return the client, unless it has given its delegations back or ended meanwhile."""
        client = self.by_lease.get(lease) if self.delegations.count(lease) else None
        if client:
            client.wanted_since = client.wanted_since or trio.current_time()
            client.has_news = True
            client.notify()
        return client

    def after_commit(
        self,
        tx: Transaction,
        replaced_volumes: list[int],
        staged: Collection[tuple[int, int]] = (),
    ) -> Recall | None:
        """`staged` are the directories of open rounds whose names have changed."""
        effects = tx.effects
        caller = self.by_lease.get(tx.caller.id) if tx.caller else None
        if (
            caller
            and caller.wanted_since is not None
            and not self.delegations.count(caller.lease.id)
        ):
            caller.wanted_since = None
            caller.notify()
        for volume in replaced_volumes:
            for client in self._caching(volume):
                self._reset(client, tx.stamp)
        affected: set[Client] = set()
        disclosed = set(effects.disclosed) if effects.recalled or staged else ()
        for volume, inode in effects.recalled_from_all:
            for client in self._caching(volume):
                self._recall(client, inode, tx.stamp)
                affected.add(client)
        for volume, inode in effects.recalled:
            for client in self._interested_in(volume, inode):
                if client is not caller or inode not in disclosed:
                    self._recall(client, inode, tx.stamp)
                    affected.add(client)
        for volume, inode in staged:
            for client in self._caching_staging.get(volume, ()):
                if inode in client.interests and not (client is caller and inode in disclosed):
                    self._recall(client, inode, tx.stamp)
                    affected.add(client)
        for volume in {volume for volume, _ in (*effects.recalled, *staged)} | {*replaced_volumes}:
            affected.update(self._resetting.get(volume, ()))
        if caller and effects.replayed:  # The first answer may never have been waited for.
            affected.update(self._owing.get(caller.lease.volume, ()))
        if caller and caller.lease.caches:
            self._note_interest(caller, effects.disclosed, tx.stamp)
        waits = [(client, client.cache_until) for client in affected]
        return Recall(tx.stamp, waits) if waits else None

    def _caching(self, volume: int) -> Iterable[Client]:
        return self._caches.get(volume, ())

    def _interested_in(self, volume: int, inode: int) -> Iterable[Client]:
        found = self._interested.get((volume, inode), ())
        return (found,) if isinstance(found, Client) else found

    def _note_interest(self, client: Client, inodes: list[int], stamp: int) -> None:
        for inode in inodes:
            if inode not in client.interests:
                key = (client.lease.volume, inode)
                found = self._interested.setdefault(key, client)
                if isinstance(found, dict):
                    found[client] = None
                elif found is not client:
                    self._interested[key] = {found: None, client: None}
            client.interests[inode] = stamp
        if len(client.interests) > _MAX_INTERESTS and not client.reset_stamp:
            self._reset(client, stamp)

    def _recall(self, client: Client, inode: int, stamp: int) -> None:
        if client.reset_stamp or len(client.recalls) >= _MAX_RECALLS:
            self._reset(client, stamp)
        else:
            client.recalls[inode] = stamp
            self._settle(client)

    def _reset(self, client: Client, stamp: int) -> None:
        client.reset_stamp = max(client.reset_stamp, stamp)
        self._settle(client)

    def _acknowledge(self, client: Client, stamp: int) -> None:
        client.acknowledged = max(client.acknowledged, stamp)
        if not client.owes_answer:
            return
        done = {inode: at for inode, at in client.recalls.items() if at <= stamp}
        for inode in done:
            del client.recalls[inode]
        if 0 < client.reset_stamp <= stamp:
            done, client.reset_stamp = dict.fromkeys(client.interests, client.reset_stamp), 0
        # What it was told at or after a recall, it may still have.
        self._forget(client, [i for i, at in done.items() if client.interests.get(i, at) < at])
        self._settle(client)

    def _forget(self, client: Client, inodes: list[int]) -> None:
        for inode in inodes:
            del client.interests[inode]
            key = (client.lease.volume, inode)
            found = self._interested[key]
            if isinstance(found, dict) and len(found) > 1:
                del found[client]
            else:
                del self._interested[key]

    def _settle(self, client: Client) -> None:
        volume = client.lease.volume
        for group, is_in in (
            (self._owing, client.owes_answer),
            (self._resetting, bool(client.reset_stamp)),
        ):
            if is_in:
                group.setdefault(volume, {})[client] = None
            elif volume in group:
                group[volume].pop(client, None)
        client.notify()
