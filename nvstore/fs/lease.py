"""The client's lease: requests that happen once, through outages, and the right to cache.

One renewal is always waiting at the server. While a mount uses its cache they follow each other
every half second, since each gives the right to cache for two. Any other client is quiet: it renews
twice a minute, and after losing the server it takes its time to return, so that tens of thousands
do not crowd out those who have work to do.

Invariants, each with what it prevents:

- The right to cache counts from when a renewal was sent, and starts only once that renewal's
  recalls have been applied. A reply that sat in a socket would otherwise outlast the server's wait.
- A recall is acknowledged only after the server has heard which of its inodes are open here.
  The server would otherwise free a removed file that a program is reading.
- A change that may have arrived is never sent again under another lease. Its outcome is kept under
  the first, so it would happen twice.
- Keys are reported closed in rising order, and never before the commit that names them. Collection
  would otherwise delete copies that are about to be committed.
"""

import contextlib
import errno
import itertools
import math
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import TypeVar

import trio

from nvstore.base.errors import Error, LeaseEnded, TryAgain, Unavailable, Unreachable, WrongKey
from nvstore.base.version import VERSION
from nvstore.extents.keys import KeyRange, Reservation
from nvstore.fs.holds import Holds
from nvstore.fs.logins import Renewer
from nvstore.fs.settings import Settings
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.leases import CloseLease, Granted, OpenLease, Renew, Renewed, UpdateLease
from nvstore.protocol.limits import CACHE_RIGHT_S, RENEW_INTERVAL_S
from nvstore.protocol.nodes import DeviceMap
from nvstore.protocol.request import Effect, Request
from nvstore.rpc.connections import Connections
from nvstore.rpc.patience import outage, persist, persist_if_alive

R = TypeVar("R")

_REMEDY = "; check that `nvstored meta` runs there"
_RETRY_S = 0.1
_CLOSE_S = 2.0
_RECONNECT_S = 10.0
"""The last sign of life can precede an outage by seconds, and the last failure can follow it."""
_SHORTEST_QUIET_S, _LONGEST_QUIET_S = 3.0, 30.0
_UNUSED_CACHE_S = 10.0
_KEYS_WAIT_TICKS = 60
"""In a round, thousands of clients close keys all the time. Only collection waits to hear of it."""
_LONGEST_RETURN_S = 10.0
_HOLDER_S = 20.0
"""Past the I/O timeout, how long a call waits for the lease of a delegation's holder to end."""


def cut_off() -> LeaseEnded:
    return LeaseEnded("the client was cut off for so long that its lease ended")


async def reach_server(connections: Connections, settings: Settings) -> None:
    """Return once the metadata server has accepted this client's key. It takes no lease."""
    await _first_contact(connections.meta.connect, connections, settings)


async def _first_contact(
    attempt: Callable[[], Awaitable[R]], connections: Connections, settings: Settings
) -> R:
    terms = (settings.connect_timeout_s, settings.io_timeout_s, _describe_server(connections))
    if renewer := _renewer_for(connections, settings):
        await renewer.before_connecting()
        with contextlib.suppress(WrongKey):
            return await persist_if_alive(connections.meta, attempt, *terms, _REMEDY)
        renewer.note_refusal()
        await renewer.before_connecting()
    return await persist_if_alive(connections.meta, attempt, *terms, _REMEDY)


def _renewer_for(connections: Connections, settings: Settings) -> Renewer | None:
    endpoint = connections.endpoint
    return Renewer(endpoint, settings.connect_timeout_s) if endpoint.cluster.login else None


def _describe_server(connections: Connections) -> str:
    return f"the metadata server at {', '.join(map(str, connections.endpoint.cluster.meta))}"


def quiet_renewal_s(io_timeout_s: float) -> float:
    return min(max(io_timeout_s / 4, _SHORTEST_QUIET_S), _LONGEST_QUIET_S)


def pause_before_returning_s(margin_s: float, luck: float, hurries: bool) -> float:
    """After a failed renewal. `luck` is from 0 to 1, and `margin_s` is left of the I/O timeout.

    Everyone hurries near the end of that, when a lease may be about to end.
    """
    longest_s = 0.0 if hurries else min(abs(margin_s) / 8, _LONGEST_RETURN_S)
    return _RETRY_S + luck * max(longest_s, 2 * _RETRY_S)


class Lease:
    """If the server ends the lease, `on_ended` is called and a new one takes its place."""

    def __init__(self, connections: Connections, settings: Settings, nursery: trio.Nursery) -> None:
        self.io_timeout_s = settings.io_timeout_s
        self.holds = Holds()
        self.cache_until = float("-inf")
        self.on_recall: Callable[[Renewed], None] = lambda _: None
        self.finish_recall: Callable[[], Awaitable[None]] | None = None
        """Awaited before a recall is acknowledged. It must not wait for the server."""
        self.on_give_back: Callable[[], None] = lambda: None
        self.on_ended: Callable[[], None] = lambda: None
        self.is_in_round: Callable[[], bool] = lambda: False
        self.granted: Granted
        self.keys: KeyRange
        self._settings = settings
        self._server = _describe_server(connections)
        self._system = connections.endpoint.system
        self._nursery = nursery
        self._connections, self._channel = connections, connections.meta
        self._renewer = _renewer_for(connections, settings)
        self._next_sequence = 1
        self._unanswered: dict[int, None] = {}
        self._replacing = trio.Lock()
        self._reporting = trio.Lock()
        self._ended = self._closed = False
        self._reported_keys = 0
        self._quiet_s = quiet_renewal_s(self.io_timeout_s)
        self._cache_used_at = trio.current_time() if settings.mount else -math.inf
        self._quiet: trio.CancelScope | None = None

    def may_cache(self) -> bool:
        """Whether the cache may be trusted now. Asking is what keeps the right to it alive."""
        self._cache_used_at = now = trio.current_time()
        if self._quiet is not None:
            self._quiet.cancel()
        return now < self.cache_until

    def is_current(self, lease: int) -> bool:
        return lease == self.granted.lease and not self._ended

    async def open(self, volume: str = "", snapshot: str = "") -> None:
        self._terms = OpenLease(
            volume,
            snapshot,
            socket.gethostname(),
            os.getpid(),
            VERSION,
            self.io_timeout_s,
            caches=bool(self._settings.mount),
            mount=self._settings.mount,
            heeds_staging=bool(self._settings.mount),
        )
        await _first_contact(self._acquire, self._connections, self._settings)
        self._terms = replace(
            self._terms, volume_id=self.granted.volume, generation=self.granted.generation
        )
        self._nursery.start_soon(self._keep_renewing)
        self._nursery.start_soon(self._keep_reporting)
        if self._renewer:
            self._nursery.start_soon(self._renewer.run)

    async def close(self) -> None:
        """A lease that cannot be closed now ends by itself later."""
        self._closed = True
        with trio.move_on_after(_CLOSE_S), contextlib.suppress(Error):
            await self._channel.call(CloseLease(), RequestOrigin(self.granted.lease))

    async def call(self, request: Request[R], only_under: int = 0) -> R:
        """Return the reply or raise the server's error, waiting out outages.

        A request that makes sense under one lease alone names it in `only_under`.
        """
        once = request.EFFECT is Effect.ONCE
        sequence = self._next_sequence if once else 0
        self._next_sequence += once
        sent_under: list[int] = []
        held_up_at = -math.inf

        async def attempt() -> R:
            nonlocal held_up_at
            if self._ended:
                await self._replace()
            lease = self.granted.lease
            if only_under not in (0, lease):
                raise cut_off()
            if once and sent_under and sent_under[0] != lease:
                raise LeaseEnded("the client's lease ended, and the change may not have been made")
            sent_under.append(lease)
            origin = RequestOrigin(
                lease, sequence, next(iter(self._unanswered), self._next_sequence)
            )
            try:
                reply = await self._channel.call(request, origin)
            except LeaseEnded:
                self._note_end(lease)
                sent_under.pop()
                raise TryAgain("the client's lease has ended") from None
            except TryAgain as error:
                if error.errno == errno.EBUSY:
                    held_up_at = trio.current_time()
                raise
            if isinstance(reply, DeviceMap) and reply.layout:  # The volume's has been changed.
                self.granted = replace(self.granted, **asdict(reply.layout))
            return reply

        if once:
            self._unanswered[sequence] = None
        try:
            return await persist(attempt, self.io_timeout_s, self._server, _REMEDY)
        except Unavailable:
            if trio.current_time() - held_up_at > CACHE_RIGHT_S:
                raise
            return await persist(attempt, _HOLDER_S, self._server, _REMEDY)
        finally:
            self._unanswered.pop(sequence, None)

    async def call_closing(self, keys: Reservation, request_for: Callable[[int], Request[R]]) -> R:
        """Commit a reservation's keys with a request that also closes them, which saves a report.

        `request_for` is given the serial number below which all keys are then closed.
        """
        async with self._reporting:  # No report may close them before the commit.
            keys.close()
            own, closed_below = self.keys, self.keys.closed_below
            reply = await self.call(request_for(closed_below), only_under=keys.lease)
            if own is self.keys:
                self._reported_keys = closed_below
            return reply

    async def wait(self, request: Request[R]) -> R:
        """Make a request that the server may hold for any time, so long as it stays alive."""
        failed_at = float("inf")
        while True:
            lease = self.granted.lease
            try:
                return await self._channel.call(request, RequestOrigin(lease))
            except (Unreachable, TryAgain, LeaseEnded) as error:
                failed_at = min(failed_at, trio.current_time())
                silent_s = trio.current_time() - max(failed_at, self._channel.heard_at)
                if silent_s > self.io_timeout_s + _RECONNECT_S:
                    raise outage(self._server, self.io_timeout_s, f"{error}{_REMEDY}") from None
            await trio.sleep(_RETRY_S)

    async def report(self) -> None:
        """Tell the server which files are open and which keys are closed, if that has changed."""
        async with self._reporting:
            while True:
                keys = self.keys
                try:
                    await self._report_some(keys)
                except LeaseEnded:
                    if keys is self.keys:
                        raise
                else:
                    if not self.holds.backlog:
                        return

    async def _report_some(self, keys: KeyRange) -> None:
        closed_below = keys.closed_below
        assert closed_below >= self._reported_keys
        with self.holds.changes() as (opened, closed):
            if opened or closed or closed_below != self._reported_keys:
                # Sent under a later lease, this would close that lease's keys.
                await self.call(UpdateLease(opened, closed, closed_below), only_under=keys.lease)
        if keys is self.keys:
            self._reported_keys = closed_below

    async def _acquire(self) -> None:
        self.granted = await self._channel.call(self._terms)
        self.keys, self._reported_keys = KeyRange(self.granted.lease), 0
        self._ended = False

    def _note_end(self, lease: int) -> None:
        if lease == self.granted.lease and not self._ended:
            self._ended, self.cache_until = True, float("-inf")
            self.holds.forget_reports()
            if not self._closed:
                self.on_ended()

    async def _replace(self) -> None:
        async with self._replacing:
            if self._closed:
                raise LeaseEnded("the connection to the cluster has been closed")
            if self._ended:
                self._terms = replace(self._terms, replaces=self.granted.lease)
                await persist(self._acquire, self.io_timeout_s, self._server, _REMEDY)

    async def _keep_renewing(self) -> None:
        acknowledged = 0
        while not self._closed:
            lease, sent_at = self.granted.lease, trio.current_time()
            try:
                if self._ended:
                    await self._replace()
                    acknowledged = 0
                    continue
                request = Renew(acknowledged, self._next_wait_s())
                if (renewed := await self._renew(request, lease)) is None:
                    continue
                if lease != self.granted.lease or self._ended:
                    acknowledged = 0
                    continue
                self.on_recall(renewed)
                if renewed.give_back:
                    self.on_give_back()
                if not request.quiet_s:
                    self.cache_until = sent_at + CACHE_RIGHT_S
                if self.finish_recall is not None:
                    await self.finish_recall()
                if self.holds.unreported_among(renewed):
                    await self.report()  # The acknowledgement lets the server free these.
                acknowledged = renewed.stamp
            except LeaseEnded:
                self._note_end(lease)
                await trio.lowlevel.checkpoint()
            except Error as error:
                if self._renewer and isinstance(error, WrongKey):
                    self._renewer.note_refusal()
                await trio.sleep(self._pause_after_failure_s())

    def _next_wait_s(self) -> float:
        now = trio.current_time()
        if now - self._cache_used_at > _UNUSED_CACHE_S:
            return self._quiet_s
        return RENEW_INTERVAL_S if now < self.cache_until else 0.0

    async def _renew(self, request: Renew, lease: int) -> Renewed | None:
        """Return None if it was quiet, and the cache is wanted again."""
        with trio.CancelScope() as scope:
            self._quiet = scope if request.quiet_s else None
            return await self._channel.call(request, RequestOrigin(lease))
        return None

    def _pause_after_failure_s(self) -> float:
        """The server refuses some acts while a mount or a holder is connected, so those hurry."""
        margin_s = self._channel.heard_at + self.io_timeout_s - trio.current_time()
        hurries = bool(self._settings.mount or self.holds)
        return pause_before_returning_s(margin_s, self._system.random_id() % 1024 / 1024, hurries)

    async def _keep_reporting(self) -> None:
        ticks = itertools.count(1)
        while not self._closed:
            await trio.sleep(RENEW_INTERVAL_S)
            if self.holds.has_news or not (self.is_in_round() and next(ticks) % _KEYS_WAIT_TICKS):
                with contextlib.suppress(Error):
                    await self.report()
