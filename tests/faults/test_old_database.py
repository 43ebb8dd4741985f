"""A metadata database that has gone back in time, under clients that write on."""

import contextlib
import shutil
import sqlite3

import pytest
import trio

from nvstore.base.errors import Error
from nvstore.protocol import codec
from nvstore.protocol.extents import Put
from nvstore.protocol.frames import HEADER_BYTES, unpack_header
from nvstore.protocol.volumes import CreateVolume
from tests.postgres import sqlite_only
from tests.simulation.runner import simulated

pytestmark = sqlite_only

ALARM = "the deletion alarm is on"


def back_up(sim):
    backup = sim.database.with_name("backup.db")
    with contextlib.closing(sqlite3.connect(sim.database)) as db:
        db.execute("VACUUM INTO ?", [str(backup)])
    return backup


async def replace_database(sim, backup):
    await sim.kill("meta")
    for file in sim.database.parent.glob("meta.db*"):
        file.unlink()
    if backup:
        shutil.copy(backup, sim.database)
    await sim.start("meta")
    await sim.until(lambda: sim.count("cluster WHERE alarm <> ''"))
    await trio.sleep(4)
    sim.expected_faults = {ALARM}


def key_of(put):
    body = put.frame[HEADER_BYTES:][: unpack_header(put.frame[:HEADER_BYTES]).body_bytes]
    return codec.decode(Put, body).key


@simulated
async def test_after_an_old_backup_no_key_repeats_and_nothing_is_deleted(sim):
    client, puts = await sim.client(mount=True), sim.network.record(Put)
    await client.write("early", b"in the backup")
    backup = back_up(sim)
    await client.write("late", b"after the backup")
    await trio.sleep(2)
    before = sim.stored_keys()
    await replace_database(sim, backup)
    assert await client.lookup("late") is None
    await client.write("new", b"written on")
    assert await client.files() == {"early": b"in the backup", "new": b"written on"}
    await client.remove("early")
    await sim.restart("meta", *sim.disks)
    await trio.sleep(15)
    assert before < sim.stored_keys()
    assert len({key_of(put) for put in puts}) == len(puts) == 6
    assert "nothing is deleted" in (await sim.status()).problems[0]


@simulated
async def test_a_handle_from_the_lost_time_never_reaches_a_new_file(sim):
    client = await sim.client()
    backup = back_up(sim)
    await client.write("late", b"after the backup")
    stale = await client.open("late", writable=True)
    await trio.sleep(2)
    await replace_database(sim, backup)
    other = await sim.client()
    await other.write("new", b"somebody else's")
    with pytest.raises(Error):
        await stale.write(0, b"stray")
        await stale.sync()
    assert await other.files() == {"new": b"somebody else's"}


@simulated
async def test_an_empty_database_deletes_nothing_and_gives_old_clients_no_new_volume(sim):
    client = await sim.client()
    await client.write("file", b"precious")
    await trio.sleep(2)
    before = sim.stored_keys()
    await replace_database(sim, None)
    await sim.restart(*sim.disks)
    await sim.admin.call(CreateVolume("another", copies=2))
    await trio.sleep(10)
    assert sim.stored_keys() == before
    with pytest.raises(Error, match="volume has been deleted"):
        await client.create("stray")
