"""The metadata server: connects requests, the committer and what is known only in memory."""

import contextlib
import logging
from functools import partial
from typing import Any

import trio

from nvstore.base.address import Address
from nvstore.base.errors import Error
from nvstore.protocol.checkpoints import Join, Outcome, Watch
from nvstore.protocol.extents import LeaseId
from nvstore.protocol.leases import Renew, Renewed
from nvstore.protocol.locks import AwaitLock, SetLock
from nvstore.protocol.nodes import Heartbeat
from nvstore.protocol.request import Done, Effect, Request
from nvstore.rpc.client import Endpoint
from nvstore.rpc.server import Call, Handler, Server
from nvstore_daemon.meta.clients import Clients, Recall
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.config import MetaConfig
from nvstore_daemon.meta.db import events, schema
from nvstore_daemon.meta.db.database import Database
from nvstore_daemon.meta.db.leases import LEASES
from nvstore_daemon.meta.db.sqlite import SqliteDatabase
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.liveness import Liveness
from nvstore_daemon.meta.lock_waits import LockWaits
from nvstore_daemon.meta.observer import Observer
from nvstore_daemon.meta.operating import Operating
from nvstore_daemon.meta.ops import once, rounds
from nvstore_daemon.meta.round_keeper import RoundKeeper, load_open_rounds
from nvstore_daemon.meta.routes import OPERATIONS, SLOW_READS
from nvstore_daemon.meta.upkeep.loop import Upkeep

log = logging.getLogger(__name__)

_LATECOMER_WAIT_S = 3.0


async def serve(
    config: MetaConfig,
    endpoint: Endpoint,
    *,
    task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run until cancelled. Reports the address once it listens."""
    with contextlib.closing(SqliteDatabase(config.database)) as db:
        listener = await endpoint.network.listen(config.listen)
        with contextlib.closing(listener):
            epoch = schema.take_over(db, endpoint.cluster.cluster_id)
            async with trio.open_nursery() as nursery:
                meta = _MetaServer(config, db, epoch, endpoint, nursery)
                await meta.start()
                nursery.start_soon(Server(endpoint, meta.handlers()).serve, listener)
                log.info("serving metadata on %s, epoch %d", listener.address, epoch)
                task_status.started(listener.address)


class _MetaServer:
    def __init__(
        self,
        config: MetaConfig,
        db: Database,
        epoch: int,
        endpoint: Endpoint,
        nursery: trio.Nursery,
    ) -> None:
        self._nursery = nursery
        self._clients = Clients()
        self._rounds = RoundKeeper(self._clients, endpoint.system, nursery)
        self._lock_waits = LockWaits()
        self._liveness = Liveness(self._clients)
        self._upkeep = Upkeep()
        self._committer = Committer(db, epoch, endpoint.system, self, self._after_commit)
        self._rounds.committer = self._committer
        observer = Observer(db, endpoint.system, self)
        self._operating = Operating(config, endpoint, self._committer, observer, nursery)

    async def start(self) -> None:
        committer = self._committer
        self._nursery.start_soon(committer.run)
        for lease in await committer.read(lambda tx: LEASES.select(tx.db, "TRUE")):
            self._clients.add(lease, inherited_stamp=committer.settled_stamp)
        for event in await committer.read(load_open_rounds):
            self._rounds.note(event)
        self._nursery.start_soon(self._rounds.run)
        self._nursery.start_soon(self._liveness.run, committer)
        self._nursery.start_soon(self._upkeep.run, committer)
        self._nursery.start_soon(self._operating.run)

    def handlers(self) -> dict[type[Request[Any]], Handler]:
        return {kind: partial(self._perform, op) for kind, op in OPERATIONS.items()} | {
            **self._operating.handlers(),
            Heartbeat: self._heartbeat,
            Renew: self._renew,
            Join: self._join,
            Watch: self._watch,
            SetLock: self._set_lock,
            AwaitLock: self._await_lock,
        }

    def is_connected(self, lease: LeaseId) -> bool:
        return self._clients.is_connected(lease)

    def has_hung_up(self, lease: LeaseId) -> bool:
        client = self._clients.by_lease.get(lease)
        return client is not None and client.peer is not None and not client.connected

    def may_have_open(self, volume: int, inode: int) -> bool:
        return self._clients.may_have_open(volume, inode)

    def misses_a_member(self, volume: int, round_id: int) -> bool:
        return self._rounds.misses_a_member(volume, round_id)

    def upkeep_keys(self) -> tuple[LeaseId, int]:
        return self._operating.crew.open_keys

    async def _perform(self, operation: once.Operation, call: Call, request: Request[Any]) -> Any:
        if call.origin.lease:
            self._clients.heard(call.origin.lease, call.peer).refuse_if_given_up(call.origin)
        work = partial(once.perform, operation=operation, request=request, origin=call.origin)
        if request.EFFECT is Effect.NONE:
            return await self._committer.read(work, short=type(request) not in SLOW_READS)
        result = await self._committer.write(work)
        if isinstance(result, Error):
            raise result
        return result

    async def _heartbeat(self, call: Call, request: Heartbeat) -> object:
        self._liveness.heard(request)
        self._operating.crew.heard(request)
        return await self._perform(OPERATIONS[Heartbeat], call, request)

    async def _renew(self, call: Call, request: Renew) -> Renewed:
        client = self._clients.heard(call.origin.lease, call.peer)
        await self._clients.await_recalls(client, request.acknowledged)
        return self._clients.recalls_for(client, self._committer.settled_stamp)

    async def _join(self, call: Call, request: Join) -> object:
        patient = partial(rounds.join, expect_retry=True)
        give_up_at = trio.current_time() + _LATECOMER_WAIT_S
        while trio.current_time() < give_up_at:
            with contextlib.suppress(rounds.Latecomer):
                return await self._perform(patient, call, request)
            await trio.sleep(0.1)
        return await self._perform(rounds.join, call, request)

    async def _watch(self, call: Call, request: Watch) -> Outcome:
        return await self._rounds.watch(self._clients.heard(call.origin.lease, call.peer), request)

    async def _set_lock(self, call: Call, request: SetLock) -> object:
        self._lock_waits.stop_waiting(LeaseId(call.origin.lease), request.lock.owner)
        return await self._perform(OPERATIONS[SetLock], call, request)

    async def _await_lock(self, call: Call, request: AwaitLock) -> Done:
        client = self._clients.heard(call.origin.lease, call.peer)
        await self._lock_waits.wait(self._committer, client.lease.volume, call.origin, request)
        return Done()

    def _after_commit(self, tx: Transaction) -> Recall | None:
        replaced = []
        for event in tx.effects.events:
            match event:
                case events.LeaseOpened(lease):
                    self._clients.add(lease)
                case events.LeaseClosed(lease_id):
                    self._clients.remove(lease_id)
                case events.VolumeReplaced(volume):
                    replaced.append(volume)
                case events.LocksReleased():
                    self._lock_waits.note(event)
                case events.RoundChanged():
                    self._rounds.note(event)
                case events.JobAdded():
                    self._upkeep.wake()
        return self._clients.after_commit(tx, replaced)
