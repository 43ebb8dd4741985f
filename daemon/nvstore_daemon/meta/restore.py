"""Putting a backup in the place of the database, while no server runs."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from nvstore.base import backup_file
from nvstore.base.config import sync_directory
from nvstore.base.errors import AlreadyExists, Error
from nvstore.base.system import System
from nvstore.base.text import printable
from nvstore_daemon.meta.config import MetaConfig
from nvstore_daemon.meta.db import engines, migrations, schema
from nvstore_daemon.meta.db.database import Database, DatabaseFailed
from nvstore_daemon.meta.db.events import Nobody
from nvstore_daemon.meta.db.sqlite import SqliteDatabase, claim
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.leadership import require_no_leader
from nvstore_daemon.meta.ops import alarm

_SIDE_FILES = ("-wal", "-shm")
_SKIPPED_EPOCHS = 1024


def restore(config: MetaConfig, backup: Path, system: System, replace: bool) -> str | None:
    """Return where the database that was there has gone. If this fails, it is still there."""
    cluster_id = config.cluster.cluster_id
    try:
        if isinstance(config.database, Path):
            return _as_file(config.database.resolve(), backup, cluster_id, system, replace)
        with (
            contextlib.closing(engines.connect(config.database)) as db,
            tempfile.TemporaryDirectory(prefix="nvstore-restore-") as directory,
        ):
            require_no_leader(db)
            _unpack(backup, draft := Path(directory, "meta.db"), cluster_id, system)
            with contextlib.closing(SqliteDatabase(draft)) as source, migrations.transaction(db):
                return _as_schema(db, source, system, replace)
    except DatabaseFailed as error:
        raise Error(f"cannot restore to {config.database}: {error}") from None


def _as_file(
    path: Path, backup: Path, cluster_id: bytes, system: System, replace: bool
) -> str | None:
    draft = path.with_name(f"{path.name}-restoring")
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, claim(path))
        stack.callback(_remove, draft)
        _remove(draft)
        _unpack(backup, draft, cluster_id, system)
        existed = path.exists() and path.stat().st_size > 0
        if existed and not replace:
            raise AlreadyExists(f"{printable(path)} holds a database; pass --yes to replace it")
        if os.geteuid() == 0:  # The server runs as whoever owns its directory.
            for file in (draft, f"{path}-lock"):
                os.chown(file, path.parent.stat().st_uid, path.parent.stat().st_gid)
        aside = _set_aside(path, system)
        draft.rename(path)
        sync_directory(path.parent)
    return str(aside) if existed else None


def _as_schema(db: Database, source: Database, system: System, replace: bool) -> str | None:
    db.lock_schema()
    aside = None
    if db.tables():
        if not replace:
            raise AlreadyExists("PostgreSQL holds a database of nvstore; pass --yes to replace it")
        aside = f"schema nvstore_replaced_{_now(system).replace('-', '_')}"
        db.run(f"ALTER SCHEMA nvstore RENAME TO {aside.split()[1]}")
        db.lock_schema()
    engines.copy(source, db)
    return aside


def _unpack(backup: Path, draft: Path, cluster_id: bytes, system: System) -> None:
    draft.touch(0o600)
    with draft.open("wb") as file:
        backup_file.verify(backup, file)
        file.flush()
        os.fsync(file.fileno())
    with contextlib.closing(SqliteDatabase(draft)) as db, migrations.transaction(db):
        migrations.upgrade(db, cluster_id, one_way=True)
        # Clients order what they cache by stamps, which must rise above those of the lost time.
        migrations.next_epoch(db, _SKIPPED_EPOCHS + system.random_id() % _SKIPPED_EPOCHS)
        db.run("UPDATE leader SET beat = ?", migrations.VACANT)
        unfinished = "UPDATE backups SET last_stamp = (SELECT coalesce(max(stamp), 0) FROM extents)"
        db.run(f"{unfinished} WHERE last_stamp = ?", schema.LIVE)
        tx = Transaction(db, system, Nobody(), 0)
        db.run("UPDATE devices SET down_since_ns = ?", tx.now_ns)
        alarm.clear(tx)
        alarm.sound(tx, "the metadata was restored from a backup")
        tx.finish()


def _now(system: System) -> str:
    seconds, nanoseconds = divmod(system.now_ns(), 10**9)
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{nanoseconds // 10**6:03}"


def _set_aside(path: Path, system: System) -> Path:
    aside = path.with_name(f"{path.name}.replaced-{_now(system)}")
    # The database first: without its log it would open, and lack its last transactions.
    for suffix in ("", *_SIDE_FILES):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{path}{suffix}", f"{aside}{suffix}")
    sync_directory(path.parent)
    return aside


def _remove(draft: Path) -> None:
    for suffix in ("", "-lock", *_SIDE_FILES):
        Path(f"{draft}{suffix}").unlink(missing_ok=True)
