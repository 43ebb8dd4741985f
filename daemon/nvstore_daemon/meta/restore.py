"""Putting a backup in the place of the database, while no server runs."""

import contextlib
import os
import time
from pathlib import Path

from nvstore.base import backup_file
from nvstore.base.config import sync_directory
from nvstore.base.errors import AlreadyExists
from nvstore.base.system import System
from nvstore.base.text import printable
from nvstore_daemon.meta.config import MetaConfig
from nvstore_daemon.meta.db import schema
from nvstore_daemon.meta.db.database import Database
from nvstore_daemon.meta.db.events import Nobody
from nvstore_daemon.meta.db.sqlite import SqliteDatabase, claim
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import alarm

_SIDE_FILES = ("-wal", "-shm")
_SKIPPED_EPOCHS = 1024


def restore(config: MetaConfig, backup: Path, system: System, replace: bool) -> Path | None:
    """Return where the database that was there has gone. If this fails, it is still there."""
    path = config.database.resolve()
    draft = path.with_name(f"{path.name}-restoring")
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, claim(path))
        stack.callback(_remove, draft)
        _remove(draft)
        draft.touch(0o600)
        with draft.open("wb") as file:
            backup_file.verify(backup, file)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.closing(SqliteDatabase(draft)) as db:
            _prepare(db, config.cluster.cluster_id, system)
        existed = path.exists() and path.stat().st_size > 0
        if existed and not replace:
            raise AlreadyExists(f"{printable(path)} holds a database; pass --yes to replace it")
        aside = _set_aside(path, system)
        draft.rename(path)
        sync_directory(path.parent)
    return aside if existed else None


def _prepare(db: Database, cluster_id: bytes, system: System) -> None:
    schema.take_over(db, cluster_id)
    db.begin(write=True)
    # Clients order what they cache by stamps, which must go on rising from those of the lost time.
    db.run("UPDATE cluster SET epoch = epoch + ?", _SKIPPED_EPOCHS + system.random_id() % 1024)
    unfinished = "UPDATE backups SET last_stamp = (SELECT coalesce(max(stamp), 0) FROM extents)"
    db.run(f"{unfinished} WHERE last_stamp = ?", schema.LIVE)
    tx = Transaction(db, system, Nobody(), 0)
    db.run("UPDATE devices SET down_since_ns = ?", tx.now_ns)
    alarm.clear(tx)
    alarm.sound(tx, "the metadata was restored from a backup")
    tx.finish()
    db.commit()


def _set_aside(path: Path, system: System) -> Path:
    seconds, nanoseconds = divmod(system.now_ns(), 10**9)
    when = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
    aside = path.with_name(f"{path.name}.replaced-{when}-{nanoseconds // 10**6:03}")
    # The database first: without its log it would open, and lack its last transactions.
    for suffix in ("", *_SIDE_FILES):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{path}{suffix}", f"{aside}{suffix}")
    sync_directory(path.parent)
    return aside


def _remove(draft: Path) -> None:
    for suffix in ("", "-lock", *_SIDE_FILES):
        Path(f"{draft}{suffix}").unlink(missing_ok=True)
