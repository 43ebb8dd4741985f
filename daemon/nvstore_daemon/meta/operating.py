"""Runs the upkeep that directs storage daemons, and answers an operator's requests about it."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import trio

from nvstore.base.errors import Busy, DeviceFailed, Error, Unreachable
from nvstore.base.tasks import Promise
from nvstore.protocol import operating as requests
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.nodes import Device, DeviceMode, GetStatus, Heartbeat, Status
from nvstore.protocol.operating import Losses
from nvstore.protocol.request import Done, Request
from nvstore.rpc.client import Endpoint
from nvstore.rpc.server import Call, Handler
from nvstore_daemon.meta.backup.files import FileBackups
from nvstore_daemon.meta.backup.keeper import DeviceBackups
from nvstore_daemon.meta.backup.taking import Taker
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.config import MetaConfig
from nvstore_daemon.meta.db import backups, consistency, single_copies
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.observer import Observer
from nvstore_daemon.meta.ops import alarm, cluster, losses, status
from nvstore_daemon.meta.upkeep import forgetting, scrub
from nvstore_daemon.meta.upkeep.adoption import Adopter
from nvstore_daemon.meta.upkeep.checkup import Checkup
from nvstore_daemon.meta.upkeep.compaction import Compactor
from nvstore_daemon.meta.upkeep.context import UpkeepContext
from nvstore_daemon.meta.upkeep.conversion import Converter
from nvstore_daemon.meta.upkeep.diagnosis import Diagnosis
from nvstore_daemon.meta.upkeep.rebalance import Rebalancer
from nvstore_daemon.meta.upkeep.repair import Repairer

log = logging.getLogger(__name__)

R = TypeVar("R")

_SILENT_DEVICE_S = 30.0


class OperatorRequests:
    def __init__(
        self,
        config: MetaConfig,
        endpoint: Endpoint,
        committer: Committer,
        observer: Observer,
        nursery: trio.Nursery,
    ) -> None:
        self.context = UpkeepContext(config.upkeep, endpoint, committer, nursery)
        self._cluster_id = endpoint.cluster.cluster_id
        self._committer = committer
        self._observer = observer
        self._adopter = Adopter(self.context)
        self._repairer = Repairer(self.context, self._adopter)
        self._converter = Converter(self.context, observer, self._repairer)
        self._diagnosis = Diagnosis(self.context, observer)
        self.checkup = Checkup(self.context, config.database, committer.health)
        self._taker = Taker(self.context, observer, self.checkup, config.database)
        self._files = FileBackups(self.context, self._taker)
        self.backups = DeviceBackups(self.context, self._taker, endpoint.credentials)
        self.tokens_wait = False
        """After a restore, until it is known which of them were revoked since the backup."""
        self._restored_hold = 0
        self._draining: set[DeviceId] = set()
        self._nursery = nursery
        self._one_at_a_time = trio.Lock()
        """Else two nodes could each be let go because the other has a copy."""

    async def start(self) -> None:
        """Before any request is answered."""
        if await self._committer.read(alarm.cause_of) == alarm.RESTORED:
            self.tokens_wait = True
            self._restored_hold = await self._committer.read(backups.latest)
        self._nursery.start_soon(self._run)

    async def drain_failing(self, heartbeat: Heartbeat) -> None:
        """Once a term for each device, so that an operator can overrule it."""
        failing = {
            report.id for report in heartbeat.devices if report.drive and report.drive.failing
        }
        if ids := sorted(failing - self._draining):
            await self._committer.write(partial(_drain_failing, ids=ids))
            self._draining.update(ids)

    async def _run(self) -> None:
        rebalancer = Rebalancer(self.context, self._observer, self._repairer)
        tidying = (
            Compactor(self.context, self._observer),
            self._converter,
            scrub.Scrubber(self.context),
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._taker.start)
            for part in (
                self._repairer,
                rebalancer,
                *tidying,
                self.checkup,
                self._files,
                self.backups,
            ):
                nursery.start_soon(part.run)
            nursery.start_soon(forgetting.run, self.context)

    def handlers(self) -> dict[type[Request[Any]], Handler]:
        return {
            GetStatus: self._get_status,
            requests.SetMaintenance: partial(self._to_the_end, self._set_maintenance),
            requests.FindPauses: self._find_pauses,
            requests.GetLoad: self._get_load,
            requests.Retire: partial(self._to_the_end, self._retire),
            requests.ScrubStep: self._scrub_step,
            requests.AwaitRepair: self._await_repair,
            requests.FindLosses: self._find_losses,
            requests.CheckMetadata: self._check_metadata,
            requests.TakeBackup: partial(self._to_the_end, lambda _: self._files.offer()),
            requests.BackUpToDevices: partial(self._to_the_end, lambda _: self.backups.take_now()),
            requests.ReadBackup: self._read_backup,
            requests.ReleaseBackups: self._release_backups,
            requests.ClearAlarm: self._clear_alarm,
        }

    async def _get_status(self, call: Call, request: GetStatus) -> Status:
        try:
            found = await self._observer.read(partial(self._read_status, self._repairer.state))
        except Error as error:  # It is most needed when the database is in trouble.
            found = status.unknown(self._cluster_id, str(error))
        database, urgent = await self.checkup.report()
        others = [*filter(None, [self._files.problem]), *self.backups.problems()]
        if self.tokens_wait and self._restored_hold in self.backups.ledger.known.ended_holds:
            others.append(
                "the hold of the restored backup had been given up, so data that was deleted or"
                " moved since may be gone; `nvstore fsck` names the files"
            )
        problems = tuple(dict.fromkeys([*urgent, *found.problems, *others]))
        health = "degraded" if problems and found.health == "ok" else found.health
        newest_ns = max(self._files.newest_ns, self.backups.newest_ns)
        age_s = max(0, self.context.system.now_ns() - newest_ns) / 1e9
        return replace(
            found,
            health=health if database == "ok" else "unavailable",
            problems=problems,
            notes=(*found.notes, *self.backups.notes()),
            backup_age_s=age_s if newest_ns else None,
            database=database,
        )

    def _read_status(self, repair: status.RepairState, tx: Transaction) -> Status:
        found = status.get_status(tx, repair)
        return replace(found, notes=(*found.notes, *self._converter.notes(tx)))

    async def _check_metadata(self, call: Call, request: requests.CheckMetadata) -> requests.Faults:
        await self.checkup.check()
        return await self._observer.read(consistency.check)

    async def _to_the_end(self, act: Callable[[Any], Awaitable[R]], _: Call, request: Any) -> R:
        """What takes several transactions must not stop halfway because its caller has gone."""
        outcome = Promise[R]()

        async def run() -> None:
            try:
                async with self._one_at_a_time:
                    outcome.resolve(await act(request))
            except Error as error:
                outcome.reject(error)
            except Exception as error:
                log.exception("%s failed", type(request).__name__)
                outcome.reject(Error(f"internal error in the server: {error!r:.200}"))

        self._nursery.start_soon(run)
        return await outcome.get()

    async def _set_maintenance(self, request: requests.SetMaintenance) -> Done:
        node, write = request.node, self._committer.write
        own = await self._committer.read(partial(cluster.devices_of, node=node))
        # First no more may be committed to it, and only then is it worth looking.
        await write(partial(cluster.set_maintenance, node=node, on=request.on))
        try:
            paused = await self._paused_without(node, own) if request.on else ()
            if unasked := ", ".join(name for name in paused if name not in request.pause):
                raise Busy(
                    f"without node '{node}', volumes with one copy would pause: {unasked};"
                    " agree to that, or drain it"
                )
        except Error:
            if not any(device.mode == DeviceMode.MAINTENANCE for device in own):
                await write(partial(cluster.set_maintenance, node=node, on=False))
            raise
        return Done()

    async def _find_pauses(self, call: Call, request: requests.FindPauses) -> requests.Pauses:
        own = await self._committer.read(partial(cluster.devices_of, node=request.node))
        await self._committer.read(partial(cluster.require_writable_without, node=request.node))
        return requests.Pauses(await self._paused_without(request.node, own))

    async def _paused_without(self, node: str, own: Sequence[Device]) -> tuple[str, ...]:
        """Only a volume that was made with one copy may pause. Others were promised more."""
        if not (ids := [device.id for device in own if device.is_up]):
            return ()
        read = self._observer.read
        if last := await read(partial(losses.unreadable, without=ids, least_copies=2)):
            raise Busy(
                f"without node '{node}', {await self._diagnosis.summary(last, ids)} could not be"
                " read; wait until the other nodes are back in service, or drain it"
            )
        users = await read(lambda tx: single_copies.users(tx.db, ids))
        for volume in users:
            if volume.layout.survives:
                raise Busy(
                    f"without node '{node}', some of volume '{volume.name}' could not be read;"
                    f" wait until it has been converted to {volume.layout}"
                )
        return tuple(volume.name for volume in users)

    async def _retire(self, request: requests.Retire) -> Losses:
        read, write = self._committer.read, self._committer.write
        if request.node:
            own = await read(partial(cluster.devices_of, node=request.node))
        else:
            own = await read(partial(cluster.require_devices, ids=request.devices))
        ids = [device.id for device in own if device.mode != DeviceMode.REMOVED]
        await write(partial(cluster.set_mode, ids=ids, mode=DeviceMode.DRAINING))
        if (last := await self._last_copies(ids)) and not request.lost:
            for device in own:
                await write(partial(cluster.set_mode, ids=[device.id], mode=device.mode))
            raise Busy(
                f"it holds the last of {await self._diagnosis.summary(last, ids)}; drain it first"
                " or, if that data is gone for good, pass --lost"
            )
        await write(partial(cluster.retire, ids=ids, node=request.node))
        return await self._diagnosis.name_files(last, ids)

    async def _get_load(self, call: Call, request: requests.GetLoad) -> requests.Load:
        load = await self._observer.read(partial(status.load_of, ids=request.devices))
        return requests.Load(*load, self._repairer.state.obstacle)

    async def _scrub_step(self, call: Call, request: requests.ScrubStep) -> requests.Scrubbed:
        """A device that has only just died is waited for until the losses would show it."""
        find = partial(cluster.require_devices, ids=[request.device])
        give_up_at = trio.current_time() + _SILENT_DEVICE_S
        while True:
            (device,) = await self._committer.read(find)
            try:
                return await scrub.step(self.context, device.id, request.after, request.read)
            except Unreachable as error:  # Passed on, it would seem to be about this server.
                if not device.is_up:
                    raise DeviceFailed(str(error)) from None
                if trio.current_time() > give_up_at:
                    raise Error(
                        f"the metadata server hears from, but cannot reach, {error}"
                    ) from None
            await trio.sleep(0.25)

    async def _await_repair(self, call: Call, request: requests.AwaitRepair) -> Done:
        await self._repairer.settle()
        return Done()

    async def _find_losses(self, call: Call, request: requests.FindLosses) -> Losses:
        await self._adopter.catch_up()
        return await self._diagnosis.name_files(await self._observer.read(losses.unreadable), ())

    async def _read_backup(self, call: Call, request: requests.ReadBackup) -> requests.Chunk:
        return requests.Chunk(await self._files.read(request.id, request.offset))

    async def _release_backups(self, call: Call, request: requests.ReleaseBackups) -> Done:
        await self.backups.ledger.end_holds(await self._committer.read(backups.holds))
        return Done()

    async def _clear_alarm(self, call: Call, request: requests.ClearAlarm) -> Done:
        await self.checkup.dismiss()
        await self.backups.recall_revocations()
        await self._adopter.clear_alarm()
        await self.backups.recall_revocations()  # From devices that came up meanwhile.
        self.tokens_wait = False
        return Done()

    async def _last_copies(self, ids: Sequence[DeviceId]) -> list[ExtentRow]:
        return await self._observer.read(partial(losses.unreadable, without=ids)) if ids else []


def _drain_failing(tx: Transaction, ids: Sequence[DeviceId]) -> None:
    in_pool = [device.id for device in cluster.require_devices(tx, ids) if device.is_in_pool]
    cluster.set_mode(tx, in_pool, DeviceMode.DRAINING)
