import contextlib
import sqlite3
from collections import defaultdict

import trio

from nvstore.protocol.operating import ClearAlarm
from nvstore.protocol.upkeep import BACKUP_KEY_PREFIX
from nvstore_daemon.meta.backup.records import Name, RecordKind


def on_devices(sim, kind=RecordKind.MANIFEST):
    """The nodes that hold each record of this kind, oldest first."""
    found = defaultdict(list)
    for node in sim.disks:
        for name in (Name.of(k) for k in sim.entries(node) if k.startswith(BACKUP_KEY_PREFIX)):
            if name.kind == kind:
                found[name].append(node)
    return dict(sorted(found.items()))


async def await_backup(sim, within_s=60):
    """Return once the server has, by itself, stored a backup of all that was done so far."""
    since = trio.current_time()
    with trio.fail_after(within_s):
        while (age_s := (await sim.status()).backup_age_s) is None or (
            age_s + 0.1 > trio.current_time() - since
        ):
            await trio.sleep(4)


async def lose_database(sim):
    await sim.kill("meta")
    for file in sim.database.parent.glob("meta.db*"):
        file.unlink()


async def come_back(sim, clear=True):
    """Return all that the restore said."""
    done = await sim.restore_from_devices()
    await sim.start("meta")
    if clear:
        await sim.operate(ClearAlarm())
    return " ".join(done.notes)


def zero_a_page(database, table="inodes"):
    """Zero the table's last leaf. No server may have the database open."""
    with contextlib.closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        ((size,),) = db.execute("PRAGMA page_size")
        ((page,),) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [table])
    with open(database, "r+b") as file:
        while file.seek((page - 1) * size) and (header := file.read(12))[0] in (2, 5):
            page = int.from_bytes(header[8:])  # An interior page, and its last child.
        file.seek((page - 1) * size)
        file.write(bytes(size))
