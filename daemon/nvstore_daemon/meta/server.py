"""The metadata server: connects requests, the committer and what is known only in memory."""

import contextlib
import logging
import sqlite3
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import trio

from nvstore.base import sealing
from nvstore.base.address import Address
from nvstore.base.errors import Corrupt, Error, TryAgain
from nvstore.base.tasks import first_cause
from nvstore.extents.placement import RackLimits
from nvstore.metrics import traffic
from nvstore.protocol.checkpoints import AwaitDeliveries, Deliver, Join, Outcome, Vote, Watch
from nvstore.protocol.delegation import Delegate, Delegated
from nvstore.protocol.device_keys import UnlockDevice
from nvstore.protocol.extents import DeviceId, LeaseId
from nvstore.protocol.indexes import GetIndex, IndexReply
from nvstore.protocol.leases import Renew, Renewed, UpdateLease
from nvstore.protocol.locks import AwaitLock, AwaitQuestion, SetLock, TestLock
from nvstore.protocol.nodes import GetDeviceMap, Heartbeat
from nvstore.protocol.request import Access, Done, Effect, Request
from nvstore.protocol.tenants import CreateToken, Credit, Draw, GetUsage, RevokeToken
from nvstore.rpc.client import Endpoint
from nvstore.rpc.server import Call, Handler, Server
from nvstore_daemon.meta import audit, own_devices, tenants
from nvstore_daemon.meta.clients import LiveClients, Recall
from nvstore_daemon.meta.committer import Committer, Superseded
from nvstore_daemon.meta.config import MetaConfig
from nvstore_daemon.meta.coordinated_rounds import CoordinatedRounds
from nvstore_daemon.meta.db import events
from nvstore_daemon.meta.db.database import Database, DatabaseFailed
from nvstore_daemon.meta.db.health import DatabaseDamaged, describe_damage, is_damage
from nvstore_daemon.meta.db.leases import HEEDS_STAGING, LEASES
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.device_keys import DeviceKeys
from nvstore_daemon.meta.device_table import DeviceTable
from nvstore_daemon.meta.holders import Holders
from nvstore_daemon.meta.leadership import Candidate, Term
from nvstore_daemon.meta.liveness import Liveness
from nvstore_daemon.meta.lock_questions import LockQuestions
from nvstore_daemon.meta.lock_waits import LockWaits
from nvstore_daemon.meta.login.handlers import Logins
from nvstore_daemon.meta.members import Members
from nvstore_daemon.meta.observer import Observer
from nvstore_daemon.meta.operating import OperatorRequests
from nvstore_daemon.meta.ops import delegations, indexes, once, rounds, staging, tokens, usage
from nvstore_daemon.meta.ops.steps import Unfinished
from nvstore_daemon.meta.round_keeper import RoundKeeper
from nvstore_daemon.meta.routes import OPERATIONS, SLOW_READS
from nvstore_daemon.meta.shared_listener import SharedListener
from nvstore_daemon.meta.tenants import TenantTable
from nvstore_daemon.meta.upkeep.context import breathe
from nvstore_daemon.meta.upkeep.indexes import Indexes
from nvstore_daemon.meta.upkeep.loop import Upkeep

log = logging.getLogger(__name__)

_LATECOMER_PAUSES_S = (0.1, 0.1, 0.2, 0.4, 0.8, 1.4)
_RECONNECT_S = 0.5


async def serve(
    config: MetaConfig,
    endpoint: Endpoint,
    *,
    task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run until cancelled. Reports the address once it serves or, on PostgreSQL, stands by."""
    candidate = Candidate(config.database, endpoint.cluster.cluster_id, endpoint.system)
    if isinstance(config.database, Path):
        try:
            async with candidate.lead() as term:
                listener = await endpoint.network.listen(config.listen)
                with contextlib.closing(listener):
                    await _serve_term(
                        config, endpoint, term, SharedListener(listener, endpoint), task_status
                    )
        except (DatabaseFailed, sqlite3.DatabaseError) as error:
            if is_damage(error):
                raise Corrupt(describe_damage(error)) from None
            raise Error(f"the metadata database cannot be written: {error}") from None
        return
    with contextlib.closing(await endpoint.network.listen(config.listen)) as listener:
        async with trio.open_nursery() as nursery:
            shared, last_cause = SharedListener(listener, endpoint), ""
            shared.turn_away(nursery)
            task_status.started(listener.address)
            while True:
                try:
                    async with candidate.lead() as term:
                        last_cause = ""
                        await _serve_term(config, endpoint, term, shared, trio.TASK_STATUS_IGNORED)
                except* (Superseded, DatabaseFailed) as group:
                    if (cause := str(first_cause(group))) != last_cause:
                        log.warning("standing by, for %s: %s", config.database, last_cause := cause)
                shared.turn_away(nursery)
                await trio.sleep(_RECONNECT_S)


async def _serve_term(
    config: MetaConfig,
    endpoint: Endpoint,
    term: Term,
    shared: SharedListener,
    task_status: trio.TaskStatus[Address],
) -> None:
    async with trio.open_nursery() as nursery:
        meta = _MetaServer(config, term.db, term.epoch, endpoint, nursery)
        await meta.start()
        handlers = meta.handlers()
        if not term.db.embedded:
            handlers = {kind: partial(_while_leading, term, one) for kind, one in handlers.items()}
        shared.open()
        server = Server(
            endpoint,
            handlers,
            passes=meta.tenants.passes,
            room=meta.await_room,
            members=meta.members,
        )
        nursery.start_soon(server.serve, shared)
        log.info("serving metadata on %s, epoch %d", shared.address, term.epoch)
        task_status.started(shared.address)


async def _while_leading(term: Term, handler: Handler, call: Call, request: object) -> object:
    try:
        reply = await handler(call, request)
    except Error:
        term.check()
        raise
    term.check()
    return reply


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
        self._endpoint = endpoint
        self.tenants = TenantTable(endpoint)
        self._clients = LiveClients(nursery)
        self._rounds = RoundKeeper(self._clients, endpoint.system, nursery)
        self._lock_waits = LockWaits()
        self._liveness = Liveness(self._clients)
        self._upkeep = Upkeep()
        self._committer = Committer(db, epoch, endpoint.system, self, self._after_commit)
        self._holders = self._committer.holders = Holders(self._clients)
        self._rounds.committer = self._committer
        self.await_room = self._committer.await_room
        self._lock_questions = LockQuestions(self._clients, self.tenants, self._committer)
        self._devices = DeviceTable(self._committer, endpoint.system)
        self._device_keys = DeviceKeys(endpoint, self._committer, epoch)
        self._observer = observer = Observer(db, endpoint.system, self, self._committer.health)
        self._operating = OperatorRequests(config, endpoint, self._committer, observer, nursery)
        self.members = Members(endpoint, self.tenants, self._devices, self._operating)
        self._logins = Logins(config.issuers, endpoint, self._committer, self._operating)
        self._indexes = Indexes(self._operating.context, endpoint, nursery)
        self._coordinated = CoordinatedRounds(
            self._clients,
            self.tenants,
            self._devices,
            self._committer,
            self._operating.context.daemons,
            endpoint.system,
            nursery,
        )

    async def start(self) -> None:
        committer = self._committer
        self._nursery.start_soon(committer.run)
        for lease in await committer.read(lambda tx: LEASES.all(tx.db)):
            self._clients.add(lease, inherited_stamp=committer.settled_stamp)
        await committer.read(lambda tx: tx.delegations.load(tx.db))
        for change in await committer.read(tenants.load):
            self.tenants.note(change)
        await self._rounds.inherit()
        await self._devices.refresh()
        self._nursery.start_soon(self._devices.run)
        self._nursery.start_soon(self._rounds.run)
        self._nursery.start_soon(self._liveness.run, committer)
        self._nursery.start_soon(self._upkeep.run, committer)
        self._nursery.start_soon(self._indexes.run)
        await self._operating.start()
        await self.members.start()

    def handlers(self) -> dict[type[Request[Any]], Handler]:
        handlers: dict[type[Request[Any]], Handler] = {
            kind: partial(self._perform, op) for kind, op in OPERATIONS.items()
        } | {
            **self._operating.handlers(),
            **self._logins.handlers(),
            **traffic.handlers(self._endpoint),
            Heartbeat: self._heartbeat,
            UnlockDevice: self._unlock_device,
            Renew: self._renew,
            Delegate: self._delegate,
            Join: self._join,
            Vote: self._vote,
            Deliver: self._vote,
            Watch: self._watch,
            AwaitDeliveries: self._await_deliveries,
            SetLock: self._set_lock,
            AwaitLock: self._await_lock,
            TestLock: self._test_lock,
            AwaitQuestion: self._lock_questions.await_question,
            GetDeviceMap: self._get_device_map,
            GetIndex: self._get_index,
            Draw: self._draw,
            CreateToken: self._create_token,
            RevokeToken: self._revoke_token,
            GetUsage: lambda _, asked: self._observer.read(partial(usage.get_usage, request=asked)),
        }
        handlers |= own_devices.handlers(self._committer, self._operating.handlers())
        handlers |= self._coordinated.handlers(handlers)
        handlers = self.members.guarding(handlers, self._perform)
        for kind in filter(audit.is_logged, handlers):
            handlers[kind] = partial(audit.logged, self._clients, handlers[kind])
        return handlers

    def is_connected(self, lease: LeaseId) -> bool:
        return self._clients.is_connected(lease)

    def hung_up_at(self, lease: LeaseId) -> float | None:
        client = self._clients.by_lease.get(lease)
        return client.peer.closed_at if client and client.peer else None

    def may_have_open(self, volume: int, inode: int) -> bool:
        return self._clients.may_have_open(volume, inode)

    def misses_a_member(self, volume: int, round_id: int) -> bool:
        return self._rounds.misses_a_member(volume, round_id)

    def recall_held_files(self, volume: int, round_id: int) -> bool:
        return self._rounds.recall_held_files(volume, round_id)

    def unreported_bytes(self) -> int:
        return self.tenants.unreported_bytes

    def rack_limits(self) -> RackLimits:
        return self._devices.rack_limits

    def credentials(self) -> Mapping[DeviceId, int]:
        return self._devices.credentials

    def upkeep_keys(self) -> tuple[LeaseId, int]:
        return self._operating.context.open_keys

    async def _perform(self, operation: once.Operation, call: Call, request: Request[Any]) -> Any:
        if call.peer.token and self._operating.tokens_wait:
            raise TryAgain("after a restore, tokens wait for `nvstore meta clear-alarm`")
        while True:
            started = trio.current_time()
            try:
                result = await self._perform_step(operation, call, request)
            except DatabaseDamaged as error:
                raise Corrupt(str(error)) from None
            if request.EFFECT is not Effect.NONE and request.ACCESS in (Access.WRITE, Access.ADMIN):
                self._operating.backups.changed = True
            if not isinstance(result, Unfinished):
                return result
            request = result.rest
            await breathe(started)

    async def _perform_step(
        self, operation: once.Operation, call: Call, request: Request[Any]
    ) -> Any:
        origin, volume = call.origin, 0
        if origin.lease:
            client = self._clients.heard(origin.lease, call.peer)
            volume = client.lease.volume
            counted = request.ACCESS is not Access.ANY and not isinstance(request, UpdateLease)
            if counted and (wait_s := self.tenants.count_operation(volume)):
                await trio.sleep(wait_s)
            client.refuse_if_given_up(origin)
            if client.lease.caches == HEEDS_STAGING:
                operation = partial(staging.marked, operation)
        token = self.tenants.token(call.peer.token)
        work = partial(
            once.perform,
            operation=operation,
            request=request,
            origin=origin,
            token=token,
            likely_volume=volume,
        )
        tenant = token.volume if token else volume
        if request.EFFECT is Effect.NONE:
            return await self._committer.read(work, type(request) not in SLOW_READS, tenant)
        result = await self._committer.write(work, tenant=tenant)
        if isinstance(result, Error):
            raise result
        return result

    async def _heartbeat(self, call: Call, request: Heartbeat) -> object:
        self._liveness.heard(request)
        try:
            return await self._orders_for(call, request)
        finally:
            self._liveness.answered(request)

    async def _orders_for(self, call: Call, request: Heartbeat) -> object:
        self._operating.context.heard(request)
        transact = partial(self._perform, OPERATIONS[Heartbeat], call, request)
        orders = await self._devices.orders_for(request, transact)
        self.tenants.forget_reported()
        await self._operating.drain_failing(request)
        if self._operating.checkup.forbids_deletion:
            orders = replace(orders, devices=tuple(replace(d, delete=()) for d in orders.devices))
        return replace(orders, wrapping=self._device_keys.wrapping())

    async def _unlock_device(self, call: Call, request: UnlockDevice) -> object:
        await self._devices.refresh()
        self.members.require_own(call, [request.device])
        return await self._device_keys.unlock(request, call.peer.credential)

    async def _get_device_map(self, call: Call, request: GetDeviceMap) -> object:
        client = self._clients.heard(call.origin.lease, call.peer) if call.origin.lease else None
        if request.known_version is None:
            found = await self._perform(OPERATIONS[GetDeviceMap], call, request)
        else:
            found = await self._devices.map_for(request.known_version)
        if client is None:
            return found
        return self.tenants.with_rights(client.lease, found, self._devices.credentials)

    async def _get_index(self, call: Call, request: GetIndex) -> IndexReply:
        return await self._indexes.get(await self._perform(indexes.view_of, call, request), request)

    async def _draw(self, call: Call, request: Draw) -> Credit:
        volume = self._clients.heard(call.origin.lease, call.peer).lease.volume
        return self.tenants.draw(volume, request)

    async def _create_token(self, call: Call, request: CreateToken) -> object:
        secret = sealing.unseal(self._endpoint.credentials.current().keys, request.sealed_secret)
        return await self._perform(partial(tokens.create, secret=secret), call, request)

    async def _revoke_token(self, call: Call, request: RevokeToken) -> object:
        done = await self._perform(OPERATIONS[RevokeToken], call, request)
        await self._operating.backups.ledger.record_revoked(request.id)
        return done

    async def _renew(self, call: Call, request: Renew) -> Renewed:
        client = self._clients.heard(call.origin.lease, call.peer)
        await self._clients.await_recalls(client, request)
        return self._clients.recalls_for(client, self._committer.settled_stamp)

    async def _delegate(self, call: Call, request: Delegate) -> Delegated:
        client = self._clients.heard(call.origin.lease, call.peer)
        shared = self._holders.is_shared(client.lease.volume, request.inode)
        operation = delegations.refuse if shared else delegations.delegate
        reply: Delegated = await self._perform(operation, call, request)
        return replace(reply, stale=bool(client.reset_stamp) or request.inode in client.recalls)

    async def _join(self, call: Call, request: Join) -> Outcome:
        client = self._clients.heard(call.origin.lease, call.peer)
        await self._rounds.before_join(client, request)
        outcome = await self._enter_round(call, request)
        return await self._rounds.admit(client, outcome, request)

    async def _enter_round(self, call: Call, request: Join) -> Any:
        patient = partial(rounds.join, expect_retry=True)
        for pause_s in _LATECOMER_PAUSES_S:
            with contextlib.suppress(rounds.Latecomer):
                return await self._perform(patient, call, request)
            await trio.sleep(pause_s)
        return await self._perform(rounds.join, call, request)

    async def _vote(self, call: Call, request: Vote | Deliver) -> object:
        client = self._clients.heard(call.origin.lease, call.peer)
        round_id = request.round if isinstance(request, Vote) else request.start
        await self._rounds.before_vote(client, round_id, len(request.ballots))
        return await self._perform(OPERATIONS[type(request)], call, request)

    async def _await_deliveries(self, call: Call, request: AwaitDeliveries) -> Done:
        client = self._clients.heard(call.origin.lease, call.peer)
        await self._rounds.await_deliveries(client, request.round)
        return Done()

    async def _watch(self, call: Call, request: Watch) -> Outcome:
        return await self._rounds.watch(self._clients.heard(call.origin.lease, call.peer), request)

    async def _set_lock(self, call: Call, request: SetLock) -> object:
        lease = self._clients.heard(call.origin.lease, call.peer).lease
        self._lock_waits.stop_waiting(lease.id, request.lock.owner)
        return await self._perform(OPERATIONS[SetLock], call, request)

    async def _test_lock(self, call: Call, request: TestLock) -> object:
        await self._lock_questions.ask_holders(call, request)
        return await self._perform(OPERATIONS[TestLock], call, request)

    async def _await_lock(self, call: Call, request: AwaitLock) -> Done:
        client = self._clients.heard(call.origin.lease, call.peer)
        token = self.tenants.token(call.peer.token)
        await self._lock_waits.wait(
            self._committer, client.lease.volume, call.origin, request, token
        )
        return Done()

    def _after_commit(self, tx: Transaction) -> Recall | None:
        replaced, staged = [], []
        for event in tx.effects.events:
            match event:
                case events.LeaseOpened(lease):
                    self._clients.add(lease)
                case events.LeaseClosed(lease_id):
                    self._clients.remove(lease_id)
                    self._lock_questions.forget(lease_id)
                case events.VolumeReplaced(volume):
                    replaced.append(volume)
                case events.LocksReleased():
                    self._lock_waits.note(event)
                case events.RoundChanged():
                    tx.effects.recalled.update(self._rounds.note(event))
                    self._coordinated.note(event)
                case events.StagingChanged():
                    self._rounds.note_change(event)
                    staged.append((event.volume, event.directory))
                case (
                    events.TokenChanged()
                    | events.LimitsChanged()
                    | events.LayoutChanged()
                    | events.Written()
                ):
                    self.tenants.note(event)
                case events.CredentialChanged(credential):
                    self.members.note(credential)
                case events.JobAdded():
                    self._upkeep.wake()
        return self._clients.after_commit(tx, replaced, staged)
