"""Taking backups of the database: on a schedule, and for a client to fetch."""

import calendar
import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import trio

from nvstore.base import backup_file
from nvstore.base.config import sync_directory
from nvstore.base.errors import Error, NotFound, from_os_error
from nvstore.base.units import MIB
from nvstore.protocol.operating import Backup
from nvstore_daemon.meta.db import backups
from nvstore_daemon.meta.db.engines import Location
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.observer import Observer
from nvstore_daemon.meta.ops import alarm
from nvstore_daemon.meta.upkeep.crew import Crew, keep_doing

log = logging.getLogger(__name__)

_NAME = "meta-%Y%m%d-%H%M%S.backup"
_KEPT_FILES = 3
"""However old they are."""
_CHUNK_BYTES = 2 * MIB
_FETCH_IDLE_S = 120.0
_RETRY_S = 60.0


@dataclass(slots=True)
class _Offer:
    file: BinaryIO
    read_at: float


class Backups:
    def __init__(self, crew: Crew, observer: Observer, database: Location) -> None:
        self.problem = ""
        self._crew = crew
        self._observer = observer
        self._database = database
        self._offers: dict[int, _Offer] = {}
        self._taking = trio.Lock()

    async def run(self) -> None:
        try:
            with contextlib.suppress(Error):
                async with self._taking:
                    await self._crew.committer.write(backups.forget_unfinished)
            await keep_doing(self._turn)
        finally:
            for offer in self._offers.values():
                offer.file.close()

    async def offer(self) -> Backup:
        async with self._taking:
            with self._scratch() as draft:
                backup = await self._take(draft)
                self._offers[backup.id] = _Offer(draft.open("rb"), trio.current_time())
                draft.unlink()
        return backup

    async def read(self, id: int, offset: int) -> bytes:
        if (offer := self._offers.get(id)) is None or offset < 0:
            raise NotFound("the server no longer has this backup; take another")
        offer.read_at = trio.current_time()
        run = self._crew.system.run_blocking
        if not (chunk := await run(os.pread, offer.file.fileno(), _CHUNK_BYTES, offset)):
            offer.read_at = float("-inf")
        return chunk

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        if isinstance(self._database, Path):  # Its disk has room for a database; /tmp may not.
            yield self._database.with_name(f"{self._database.name}-backup")
        else:
            with tempfile.TemporaryDirectory(prefix="nvstore-backup-") as directory:
                yield Path(directory, "backup")

    async def _take(self, path: Path) -> Backup:
        crew, run = self._crew, self._crew.system.run_blocking  # Its directory may hang.
        until_ns = crew.system.now_ns() + int(crew.config.backup_hold_s * 1e9)
        id = await crew.committer.write(partial(backups.begin, held_until_ns=until_ns))
        try:
            await run(_make_empty, path)
            await self._observer.copy_to(path)
            await crew.committer.write(partial(backups.finish, backup=id))
            await run(backup_file.seal, path)
        except BaseException as error:
            with contextlib.suppress(OSError):
                await run(path.unlink)
            if not isinstance(error, OSError):
                raise
            await crew.committer.write(partial(backups.forget, backup=id))
            raise error if isinstance(error, Error) else from_os_error(error, str(path)) from None
        return Backup(id, (await run(path.stat)).st_size, until_ns)

    async def _turn(self) -> float:
        for id, offer in list(self._offers.items()):
            if trio.current_time() - offer.read_at > _FETCH_IDLE_S:
                self._offers.pop(id).file.close()
        directory = self._crew.config.backup_directory
        # A database that has gone back must not push out the backups that could mend it.
        if directory is None or not await self._crew.committer.read(_is_worth_keeping):
            return 5.0
        try:
            await self._follow_schedule(directory)
        except OSError as error:
            self.problem = f"the scheduled metadata backup failed: {error}"
            log.error("%s", self.problem)
            return min(_RETRY_S, self._crew.config.backup_every_s)
        self.problem = ""
        return min(5.0, self._crew.config.backup_every_s / 4)

    async def _follow_schedule(self, directory: Path) -> None:
        config, run = self._crew.config, self._crew.system.run_blocking
        now_s, taken = self._crew.system.now_ns() // 10**9, await run(_scheduled, directory)
        if taken and any(abs(now_s - at_s) < config.backup_every_s for at_s, _ in taken):
            return
        draft = directory / ".meta-backup.new"
        async with self._taking:
            await self._take(draft)
        await run(draft.rename, directory / time.strftime(_NAME, time.gmtime(now_s)))
        await run(sync_directory, directory)
        for at_s, path in taken[_KEPT_FILES - 1 :]:
            if now_s - at_s > config.backup_hold_s:
                await run(path.unlink)


def _make_empty(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.touch(0o600)


def _is_worth_keeping(tx: Transaction) -> bool:
    return bool(tx.db.all("SELECT 1 FROM volumes LIMIT 1")) and not alarm.is_on(tx)


def _scheduled(directory: Path) -> list[tuple[int, Path]]:
    """Return the backups that the schedule took, newest first, each with its time."""
    found = []
    for path in directory.iterdir():
        with contextlib.suppress(ValueError):
            found.append((calendar.timegm(time.strptime(path.name, _NAME)), path))
    return sorted(found, reverse=True)
