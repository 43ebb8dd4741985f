"""Keeping recent backups on the devices of several nodes, so that no one disk is the cluster.

Each chosen device gets a whole backup: its pieces, each read back, and then its manifest. A backup
is never repaired or moved. When it has too few holders, the next one is taken early.

Invariant: a backup is deleted only once a newer one is stored, checked, and on enough nodes.
"""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import trio

from nvstore.base.cluster_file import Credentials
from nvstore.base.errors import Busy, CopyMissing, Corrupt, Error, TryAgain, WrongKey
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.operating import Backup
from nvstore_daemon.meta.backup import records
from nvstore_daemon.meta.backup.ledger import LedgerKeeper
from nvstore_daemon.meta.backup.record_store import RecordStore
from nvstore_daemon.meta.backup.records import BackupManifest, Name, RecordKind
from nvstore_daemon.meta.backup.taking import Taker, is_worth_keeping
from nvstore_daemon.meta.backup.yielding import Yielder
from nvstore_daemon.meta.db import backups
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import alarm
from nvstore_daemon.meta.upkeep.context import UpkeepContext, keep_doing

log = logging.getLogger(__name__)

KEPT_BACKUPS = 3

_AFTER_CHANGE = (20.0, 100)
_WHEN_URGENT = (3.0, 10)
_AFTER_FAILURE = (10.0, 2)
"""The least rest before the next backup: in seconds, and as a multiple of what the last took."""


@dataclass(frozen=True, slots=True)
class _Known:
    name: Name
    manifest: BackupManifest
    key: bytes
    """The newest cluster key that opens it."""


class DeviceBackups:
    def __init__(self, context: UpkeepContext, taker: Taker, credentials: Credentials) -> None:
        self.changed = True
        """Set by whoever changes the metadata."""
        self._context = context
        self._taker = taker
        self._credentials = credentials
        self._record_store = RecordStore(context)
        self.ledger = LedgerKeeper(context, self._record_store, credentials)
        self._yielder = Yielder(context, self.ledger)
        self._opened: dict[Name, _Known | None] = {}
        self._whole: list[_Known] = []
        """Newest first."""
        self._holds: list[int] = []
        self._failed_numbers: set[int] = set()
        self._failure = ""
        self._outdated = False
        self._tried_at, self._cost_s = float("-inf"), 0.0
        self._working = trio.Lock()

    @property
    def newest_ns(self) -> int:
        return self._whole[0].manifest.taken_ns if self._whole else 0

    def problems(self) -> list[str]:
        found = [f"the metadata backup to the devices failed: {self._failure}"] * bool(
            self._failure
        )
        if count := self.ledger.unrecorded_tokens:
            found.append(f"no device has recorded yet that {count} of the tokens were revoked")
        return found

    def notes(self) -> list[str]:
        held = set(self._holds) - set(self.ledger.known.ended_holds)
        if self._whole and self._whole[0].manifest.hold not in held:
            return ["the newest backup on the devices no longer holds the data deleted since"]
        return []

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._yielder.run)
            await keep_doing(self._turn)

    async def take_now(self) -> Backup:
        async with self._working:
            if not await self._context.committer.read(is_worth_keeping):
                raise Busy(
                    "the cluster has no volume, or its deletion alarm is on; such a database must"
                    " not replace the backups on the devices, so back it up to a file"
                )
            return await self._take()

    async def recall_revocations(self) -> None:
        """Before tokens work again after a restore. Every device that is up has to answer."""
        for error in (await self._record_store.survey(0)).values():
            raise TryAgain(f"not every device has said which tokens were revoked: {error}")
        await self.ledger.gather()
        await self.ledger.revoke_again()

    async def _turn(self) -> float:
        context = self._context
        alarmed, worthwhile, self._holds = await context.committer.read(_look)
        if not (
            context.config.backup_to_devices or alarmed or self._holds or self.ledger.is_behind
        ):
            return 2.0
        async with self._working:
            await self._survey()
            await self.ledger.gather()
            await self.ledger.revoke_again()
            if alarmed:
                self._outdated = True
            elif worthwhile and self._record_store.all_have_reported:
                if (
                    context.config.backup_to_devices
                    and self._record_store.nodes_in_pool
                    and self._is_due()
                ):
                    await self._take()
                await self._discard_old()
        await self.ledger.sync()
        return 1.0

    async def _survey(self, max_age_s: float = 1.0) -> None:
        await self._record_store.survey(max_age_s)
        on_devices = self._record_store.on_devices
        names = [
            n for n in on_devices.names(RecordKind.MANIFEST) if on_devices.holders(n, *n.pieces)
        ]
        self._opened = {
            n: self._opened[n] if n in self._opened else await self._open(n) for n in names
        }
        self._whole = list(filter(None, self._opened.values()))

    async def _open(self, name: Name) -> _Known | None:
        try:
            opens = partial(records.open_manifest, keys=self._credentials.current().keys)
            content = await self._record_store.on_devices.read(name, opens)
        except (Corrupt, CopyMissing, WrongKey):
            return None
        for key in self._credentials.current().keys:
            try:
                return _Known(name, records.open_manifest(content, [key]), key)
            except WrongKey:
                continue
        return None

    def _is_due(self) -> bool:
        def has_rested(least_s: float, times: int) -> bool:
            return trio.current_time() - self._tried_at >= max(least_s, times * self._cost_s)

        if self._failure:
            return has_rested(*_AFTER_FAILURE)
        newest = self._whole[0] if self._whole else None
        if (
            newest is None
            or self._outdated
            or (self._yielder.is_tight and self._yielder.holds_data)
            or newest.manifest.hold in self.ledger.known.ended_holds
            or newest.key != self._credentials.current().key
            or self._record_store.could_spread_further(newest.name, *newest.name.pieces)
        ):
            return has_rested(*_WHEN_URGENT)
        age_s = abs(self._context.system.now_ns() - newest.manifest.taken_ns) / 1e9
        changed = (self.changed or self._yielder.holds_data) and age_s >= _AFTER_CHANGE[0]
        overdue = age_s >= self._context.config.backup_every_s and has_rested(_WHEN_URGENT[0], 1)
        return overdue or (changed and has_rested(*_AFTER_CHANGE))

    async def _take(self) -> Backup:
        started, self.changed = trio.current_time(), False
        try:
            async with self._taker.scratch() as draft:
                await self._survey(0)
                taken_ns = self._context.system.now_ns()
                backup = await self._taker.take(draft, yielding=True)
                self._yielder.unfinished = backup.id
                number = self._record_store.on_devices.new_number(taken_ns)
                try:
                    await self._store(draft, number, backup.id, taken_ns)
                except OSError:
                    self._failed_numbers.add(number)
                    await self._taker.abandon(backup.id)
                    raise
        except OSError as error:
            if str(error) != self._failure:
                log.error("the metadata backup to the devices failed: %s", error)
            self._failure = str(error)
            raise Error(self._failure, error.errno) from None
        finally:
            self._yielder.unfinished, self._tried_at = 0, trio.current_time()
            self._cost_s = self._tried_at - started
        self._failure, self._outdated = "", False
        self._holds = await self._context.committer.read(backups.yielding_holds)
        await self._survey()
        await self.ledger.end_holds(self._holds[:-KEPT_BACKUPS])
        self._holds = self._holds[-KEPT_BACKUPS:]
        return backup

    async def _store(self, path: Path, number: int, hold: int, taken_ns: int) -> None:
        store, system = self._record_store, self._context.system
        targets = await store.choose(number % (1 << 20))
        least = max(1, min(2, store.nodes_in_pool))
        secret = system.random_bytes(records.SECRET_BYTES)

        async def write(name: Name, content: bytes, targets: list[DeviceId]) -> list[DeviceId]:
            store.avoid(failures := await store.on_devices.write(name, content, targets))
            if len(left := [device for device in targets if device not in failures]) < least:
                raise next(
                    iter(failures.values()), Error("too few storage nodes are up to take it")
                )
            return left

        name = Name(RecordKind.PIECE, number)
        with path.open("rb") as file:
            while piece := await system.run_blocking(_next_piece, file, secret, name):
                targets = await write(name, piece, targets)
                name = name._replace(part=name.part + 1)
        if await self._context.committer.read(alarm.is_on):
            raise Busy("the deletion alarm is on")
        manifest = BackupManifest(hold, taken_ns, secret, store.nodes_up)
        sealed = records.seal_manifest(manifest, self._credentials.current().keys, system)
        await write(name._replace(kind=RecordKind.MANIFEST), sealed, targets)

    async def _discard_old(self) -> None:
        """One whose hold has ended is of no use beside a newer one."""
        kept = {one.name.number for one in self._whole if one.manifest.hold in self._holds}
        safe = (
            one.name.number
            for one in self._whole
            if not self._record_store.could_spread_further(one.name, *one.name.pieces)
        )
        # After a restore, the newest may be of a time that was given up.
        newest = 0 if self._outdated else next(safe, 0)

        def is_unwanted(name: Name) -> bool:
            replaced = name.number < newest and name.number not in kept
            return name.kind in (RecordKind.PIECE, RecordKind.MANIFEST) and (
                replaced or name.number in self._failed_numbers
            )

        await self._record_store.discard(is_unwanted)
        self._failed_numbers = {number for number in self._failed_numbers if number > newest}


def _look(tx: Transaction) -> tuple[bool, bool, list[int]]:
    return alarm.is_on(tx), is_worth_keeping(tx), backups.yielding_holds(tx)


def _next_piece(file: BinaryIO, secret: bytes, name: Name) -> bytes:
    data = file.read(records.PIECE_BYTES)
    return data and records.seal_piece(data, secret, name)
