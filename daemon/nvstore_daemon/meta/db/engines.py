"""Opening a database of either kind, and carrying one into the other."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from nvstore.base.errors import Error
from nvstore.base.text import printable
from nvstore_daemon.meta.db import migrations
from nvstore_daemon.meta.db.database import Database, DatabaseFailed, marks
from nvstore_daemon.meta.db.sqlite import SqliteDatabase


@dataclass(frozen=True, slots=True)
class Postgres:
    name: str
    url: str = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Postgres":
        from nvstore_daemon.meta.db import postgres  # Slow to import, and often not needed.

        return cls(postgres.describe(url), url)

    def __str__(self) -> str:
        return self.name


Location = Path | Postgres


def connect(location: Location) -> Database:
    if isinstance(location, Path):
        return SqliteDatabase(location)
    from nvstore_daemon.meta.db.postgres import PostgresDatabase

    return PostgresDatabase(location.url)


def write_sqlite(source: Database, path: Path) -> None:
    """Write the state that `source`'s transaction sees to a new SQLite file."""
    if isinstance(source, SqliteDatabase):
        source.copy_to(path)
        return
    try:
        with contextlib.closing(SqliteDatabase(path)) as target:
            target.all("PRAGMA journal_mode = DELETE")
            target.begin(write=True)
            copy(source, target)
            target.commit()
    except DatabaseFailed as error:
        raise Error(f"cannot copy the database to {printable(path)}: {error}") from None
    finally:
        Path(f"{path}-lock").unlink(missing_ok=True)


def copy(source: Database, target: Database) -> None:
    """Fill an empty database. Both are in transactions."""
    migrations.create_like(source, target)
    for table in source.tables():
        for rows in source.pages(table):
            target.run_many(f"INSERT INTO {table} VALUES ({marks(len(rows[0]))})", rows)
