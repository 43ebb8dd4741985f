"""The database as one SQLite file."""

import fcntl
import os
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path

from nvstore.base.config import sync_directory
from nvstore.base.errors import BadConfig, Busy
from nvstore.base.text import printable
from nvstore_daemon.meta.db.database import DatabaseFailed, Row

_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "temp_store = MEMORY",
    "cache_size = -65536",
    "journal_size_limit = 67108864",
)


class SqliteDatabase:
    """Used by one thread at a time."""

    embedded = True

    def __init__(self, path: Path) -> None:
        self._lock = _claim(path)
        try:
            self._connection = sqlite3.connect(
                path, isolation_level=None, check_same_thread=False, cached_statements=1024
            )
            for pragma in _PRAGMAS:
                self._connection.execute(f"PRAGMA {pragma}")
        except sqlite3.Error as error:
            os.close(self._lock)
            raise BadConfig(f"cannot use {printable(path)} as the database: {error}") from None
        self._cursor = self._connection.cursor()
        sync_directory(path.parent)

    def begin(self, write: bool) -> None:
        self.run("BEGIN IMMEDIATE" if write else "BEGIN")

    def commit(self) -> None:
        self.run("COMMIT")

    def rollback(self) -> None:
        if self._connection.in_transaction:
            self.run("ROLLBACK")

    def lock_epoch(self) -> int:
        epoch: int = self.all("SELECT epoch FROM cluster")[0][0]  # BEGIN IMMEDIATE took the lock.
        return epoch

    def has_table(self, name: str) -> bool:
        return bool(self.all("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def define(self, statement: str) -> None:
        self.run(statement.format(bytes="BLOB", clustered="WITHOUT ROWID"))

    def run(self, sql: str, *parameters: object) -> int:
        try:
            return self._cursor.execute(sql, parameters).rowcount
        except sqlite3.OperationalError as error:
            raise DatabaseFailed(str(error)) from error

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        try:
            self._cursor.executemany(sql, rows)
        except sqlite3.OperationalError as error:
            raise DatabaseFailed(str(error)) from error

    def all(self, sql: str, *parameters: object) -> list[Row]:
        try:
            return self._cursor.execute(sql, parameters).fetchall()
        except sqlite3.OperationalError as error:
            raise DatabaseFailed(str(error)) from error

    def close(self) -> None:
        self._connection.close()
        os.close(self._lock)


def _claim(path: Path) -> int:
    """Create the file privately, and refuse a second server."""
    try:
        if not path.exists():
            path.touch(0o600)
        # On a file of its own: closing any descriptor of the database drops SQLite's locks.
        lock = os.open(f"{path.resolve()}-lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise BadConfig(f"cannot open the database {printable(path)}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise Busy(f"another metadata server is using {printable(path)}; stop it first") from None
    return lock
