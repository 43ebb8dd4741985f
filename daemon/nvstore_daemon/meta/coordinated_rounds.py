"""Serving the ranks that have no lease, and asking their monitors. See `protocol.coordinated`.

A round can be aborted in any transaction, and none can wait for monitors. So the ranks at fault
are named just afterwards, and whoever asks for the outcome waits for that.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from nvstore.base.errors import AccessDenied, Error, LeaseEnded
from nvstore.base.system import System
from nvstore.base.tasks import Promise, for_each
from nvstore.extents.devices import Devices
from nvstore.protocol.checkpoints import (
    Abort,
    CheckpointReport,
    Outcome,
    RankRecord,
    RoundState,
    ShowCheckpoint,
    Terms,
    Watch,
)
from nvstore.protocol.coordinated import (
    AbortAsRank,
    DrawBorrowed,
    GetBorrowedMap,
    ListRanks,
    StopRanks,
    monitor_of,
)
from nvstore.protocol.extents import DeviceId, LeaseId
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.nodes import DeviceMap
from nvstore.protocol.request import Request
from nvstore.protocol.tenants import Credit
from nvstore.rpc.server import Call, Handler
from nvstore_daemon.meta.clients import LiveClients
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.db.events import RoundChanged
from nvstore_daemon.meta.db.leases import LeaseRow
from nvstore_daemon.meta.device_table import DeviceTable
from nvstore_daemon.meta.ops import coordinated, once
from nvstore_daemon.meta.ops.coordinated import LostRank, MonitorFindings
from nvstore_daemon.meta.tenants import TenantTable

_MONITOR_WAIT_S = 3.0
_MAP_AGE_S = 10.0

_Handlers = Mapping[type[Request[Any]], Handler]


class CoordinatedRounds:
    def __init__(
        self,
        clients: LiveClients,
        tenants: TenantTable,
        table: DeviceTable,
        committer: Committer,
        daemons: Devices,
        system: System,
        nursery: trio.Nursery,
    ) -> None:
        self._clients = clients
        self._tenants = tenants
        self._table = table
        self._committer = committer
        self._daemons = daemons
        self._system = system
        self._nursery = nursery
        self._explaining: dict[tuple[int, int], Promise[Outcome]] = {}

    def handlers(self, usual: _Handlers) -> _Handlers:
        """Some take the place of the usual ones, and call them."""
        return {
            Watch: partial(self._with_blame, usual[Watch]),
            Abort: partial(self._with_blame, usual[Abort]),
            ShowCheckpoint: partial(self._show, usual[ShowCheckpoint]),
            AbortAsRank: self._abort_as_rank,
            GetBorrowedMap: self._get_map,
            DrawBorrowed: self._draw,
        }

    def note(self, event: RoundChanged) -> None:
        if _is_aborted(event.outcome):
            self._explain(event.volume, event.outcome.round)

    async def _with_blame(self, usual: Handler, call: Call, request: object) -> object:
        volume = self._lease(call, call.origin.lease).volume
        outcome = await usual(call, request)
        if isinstance(outcome, Outcome) and _is_aborted(outcome):
            return await self._explain(volume, outcome.round).get()
        return outcome

    async def _show(self, usual: Handler, call: Call, request: ShowCheckpoint) -> object:
        report = await usual(call, request)
        assert isinstance(report, CheckpointReport)
        record = report.round
        if not record or not record.terms.coordinated:
            return report
        key = (self._lease(call, call.origin.lease).volume, record.outcome.round)
        if _is_aborted(record.outcome):
            outcome = await self._explain(*key).get()
            complete = outcome == record.outcome and len(record.ranks) > 1
            return report if complete else await usual(call, request)
        if record.outcome.state == RoundState.OPEN:
            _, lease = await self._committer.read(lambda tx: coordinated.find_unrecorded(tx, *key))
            if lease is not None:
                findings = await self._ask(lease, key[1], record.terms)
                report = replace(report, round=coordinated.with_ranks(record, findings.records))
        return report

    async def _abort_as_rank(self, call: Call, request: AbortAsRank) -> object:
        lease = self._lease(call, request.lease)
        work = partial(
            once.perform,
            operation=coordinated.abort_as_rank,
            request=request,
            origin=RequestOrigin(lease.id),
            token=self._tenants.token(call.peer.token),
        )
        return await self._committer.write(work, tenant=lease.volume)

    async def _get_map(self, call: Call, request: GetBorrowedMap) -> DeviceMap:
        lease = self._lease(call, request.lease)
        found = await self._table.map_for(request.known_version)
        return self._tenants.with_rights(lease, found, self._table.credentials)

    async def _draw(self, call: Call, request: DrawBorrowed) -> Credit:
        return self._tenants.draw(self._lease(call, request.lease).volume, request.draw)

    def _lease(self, call: Call, id: int) -> LeaseRow:
        """Not `LiveClients.heard`: a borrower must not keep a dead coordinator's lease alive."""
        client = self._clients.by_lease.get(LeaseId(id))
        if client is None:
            whose = "client" if id == call.origin.lease else "coordinator"
            raise LeaseEnded(f"the {whose}'s lease has ended")
        if client.lease.token != call.peer.token:
            raise AccessDenied("the lease is another client's")
        return client.lease

    def _explain(self, volume: int, round_id: int) -> Promise[Outcome]:
        if (volume, round_id) not in self._explaining:
            self._explaining[volume, round_id] = Promise()
            self._nursery.start_soon(self._inquire, volume, round_id)
        return self._explaining[volume, round_id]

    async def _inquire(self, volume: int, round_id: int) -> None:
        key, promise = (volume, round_id), self._explaining[volume, round_id]
        try:
            current, lease = await self._committer.read(
                lambda tx: coordinated.find_unrecorded(tx, *key)
            )
            outcome = current.outcome()
            if lease is not None:
                findings = await self._ask(lease, round_id, current.agreed)
                outcome = await self._committer.write(
                    lambda tx: coordinated.explain_abort(tx, *key, findings)
                )
                stop = StopRanks(lease, round_id, outcome.reason)
                self._nursery.start_soon(self._call_all, current.agreed, stop)
            promise.resolve(outcome)
        except Error as error:
            promise.reject(error)
        finally:
            del self._explaining[key]

    async def _ask(self, lease: LeaseId, round_id: int, terms: Terms) -> MonitorFindings:
        replies = await self._call_all(terms, ListRanks(lease, round_id))
        records, losses, count = dict[int, RankRecord](), list[LostRank](), len(terms.monitors)
        for arrived_ns, reply in replies.values():
            for seen in reply.ranks:
                if (rank := seen.record.rank) < terms.world_size:
                    records[rank] = seen.record
                    if seen.lost_s is not None:
                        losses.append(
                            LostRank(arrived_ns - int(seen.lost_s * 1e9), rank, seen.hung_up)
                        )
        absent = [
            rank
            for rank in range(terms.world_size)
            if rank not in records and monitor_of(rank, terms.world_size, count) in replies
        ]
        return MonitorFindings([*records.values()], losses, absent)

    async def _call_all(self, terms: Terms, request: Request[Any]) -> dict[int, tuple[int, Any]]:
        """Return the replies that came soon, with their times, by the number of the monitor."""
        replies: dict[int, tuple[int, Any]] = {}

        async def call(numbered: tuple[int, DeviceId]) -> None:
            with contextlib.suppress(Error):
                reply = await self._daemons.call(numbered[1], request)
                replies[numbered[0]] = (self._system.now_ns(), reply)

        with trio.move_on_after(_MONITOR_WAIT_S), contextlib.suppress(Error):
            known = all(device in self._daemons.by_id for device in terms.monitors)
            await self._daemons.refresh(_MAP_AGE_S if known else 0)
            await for_each(call, enumerate(terms.monitors), len(terms.monitors))
        return replies


def _is_aborted(outcome: Outcome) -> bool:
    return outcome.coordinated and outcome.state == RoundState.ABORTED
