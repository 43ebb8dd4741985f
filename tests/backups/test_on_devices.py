"""The backups that the server keeps on the devices, and restoring from them."""

import zlib
from dataclasses import replace

import pytest
import trio

from nvstore.base.errors import Busy, NoSpace, NotFound, Unavailable, WrongKey
from nvstore.base.units import MIB
from nvstore.protocol.extents import Put
from nvstore.protocol.operating import BackUpToDevices, ClearAlarm, ReleaseBackups
from nvstore.protocol.tenants import RevokeToken
from nvstore.protocol.volumes import UpdateVolume
from nvstore_daemon.meta.backup import records
from nvstore_daemon.meta.backup.records import RecordKind
from nvstore_daemon.meta.restore import restore
from tests.backups.rig import await_backup, come_back, lose_database, on_devices
from tests.healing.rig import fill
from tests.healing.test_backups import back_up, come_back_from
from tests.postgres import sqlite_only
from tests.simulation.network import Fault
from tests.simulation.runner import simulated

ON = {"backup_to_devices": True}


@simulated(nodes=5, **ON)
async def test_a_few_recent_backups_are_kept_each_on_three_nodes(sim):
    for _ in range(5):
        await sim.operate(BackUpToDevices())
    await sim.restart(*sim.nodes)  # Each reports all its keys, and deletes what is unknown.
    await trio.sleep(5)
    kept = on_devices(sim)
    assert [len(nodes) for nodes in kept.values()] == [3, 3, 3]
    assert {name.number for name in on_devices(sim, RecordKind.PIECE)} == {
        name.number for name in kept
    }
    assert len(on_devices(sim, RecordKind.LEDGER)) == 1


@simulated(backup_every_s=40, **ON)
async def test_an_idle_cluster_is_backed_up_only_as_often_as_it_must_be(sim):
    await await_backup(sim)
    await trio.sleep(30)
    assert 30 < (await sim.status()).backup_age_s < 40
    await trio.sleep(12)
    assert (await sim.status()).backup_age_s < 15


@simulated(nodes=4, layout="3", **ON)
async def test_a_restore_outlasts_two_lost_nodes_and_what_was_deleted_since(sim, monkeypatch):
    monkeypatch.setattr(records, "PIECE_BYTES", 100_000)
    files = await fill(sim, client := await sim.client(mount=True), 6)
    await await_backup(sim)
    await client.remove("f0")
    await trio.sleep(8)
    newest, holders = on_devices(sim).popitem()
    assert newest.part > 1
    await lose_database(sim)
    await sim.kill(*holders[:2])
    waiting = sim.background(client.files)
    said = await come_back(sim)
    assert f"no answer from {holders[0]}, {holders[1]}" in said and "lapsed" not in said
    assert await waiting.get() == files


@simulated(**ON)
async def test_a_damaged_piece_comes_from_another_node_and_a_lost_one_from_an_older_backup(sim):
    files = await fill(sim, client := await sim.client(), 2)
    await await_backup(sim)
    await client.write("late", b"x")
    await await_backup(sim)
    piece, holders = on_devices(sim, RecordKind.PIECE).popitem()
    await lose_database(sim)
    for node in holders[:2]:
        sim.rot(node, piece.key)
    await come_back(sim, clear=False)
    assert await client.files() == files | {"late": b"x"}
    await lose_database(sim)
    sim.rot(holders[2], piece.key)
    assert "cannot be used" in await come_back(sim)
    assert await client.files() == files


@simulated(**ON)
async def test_the_newest_backup_wins_after_one_was_restored_twice(sim):
    await await_backup(sim)
    backup = await back_up(sim)
    for turn in range(4):
        await come_back_from(sim, backup)
        await sim.operate(ClearAlarm())
        await (await sim.client()).write("turn", b"%d" % turn)
        await sim.operate(BackUpToDevices())
        await lose_database(sim)
        await come_back(sim)
        assert await (await sim.client()).read("turn") == b"%d" % turn


@sqlite_only
@simulated(**ON)
async def test_a_server_with_an_empty_database_leaves_the_backups_alone(sim):
    files = await fill(sim, await sim.client(), 2)
    await await_backup(sim)
    await trio.sleep(3)
    before = on_devices(sim)
    await lose_database(sim)
    await sim.start("meta")
    await trio.sleep(3)
    await sim.create_volume("new", sim.layout)
    await trio.sleep(25)
    with pytest.raises(Busy, match="must not replace"):
        await sim.operate(BackUpToDevices())
    with pytest.raises(Busy, match="stop it first"):
        await sim.restore_from_devices()
    assert on_devices(sim) == before
    await sim.kill("meta")
    await come_back(sim)
    assert await (await sim.client()).files() == files


@simulated
async def test_a_restore_says_why_it_found_nothing(sim):
    await sim.kill("meta")
    with pytest.raises(NotFound, match="no backup on the 3 nodes"):
        await sim.restore_from_devices()
    await sim.kill(*sim.nodes)
    with pytest.raises(NotFound, match="no storage daemon has called"):
        await sim.restore_from_devices()


@simulated(nodes=4, **ON)
async def test_a_backup_that_loses_a_node_is_followed_by_another(sim):
    await await_backup(sim)
    (holders,) = on_devices(sim).values()
    await sim.kill(holders[0])
    await trio.sleep(12)
    assert on_devices(sim).popitem()[1] == [node for node in sim.nodes if node != holders[0]]


@simulated(**ON)
async def test_a_failing_backup_shows_and_costs_no_good_one(sim):
    await (client := await sim.client()).write("file", b"x")
    await await_backup(sim)
    await trio.sleep(3)
    before = on_devices(sim)
    await client.write("late", b"x")
    sim.network.meddlers.append(
        lambda sent: Fault.DROP if sent.request is Put and sent.server != "node1" else None
    )
    await trio.sleep(60)
    status = await sim.status()
    assert "backup to the devices failed" in status.problems[-1] and status.health == "degraded"
    assert on_devices(sim).items() >= before.items()
    sim.network.meddlers.clear()
    await await_backup(sim, 400)
    await trio.sleep(5)
    assert (await sim.status()).health == "ok"
    assert {n.number for n in on_devices(sim, RecordKind.PIECE)} == {
        n.number for n in on_devices(sim)
    }


@simulated(**ON)
async def test_nothing_of_a_backup_can_be_read_on_a_device_or_on_its_way(sim, monkeypatch):
    monkeypatch.setattr(zlib, "compress", lambda data, _, real=zlib.compress: real(data, 0))
    token = await sim.new_token()
    puts = sim.network.record(Put)
    await sim.operate(BackUpToDevices())
    seen = [put.frame for put in puts]
    seen += [b"".join(disk.durable.values()) for disk in sim.disks.values()]
    assert puts and not any(token.key in raw or b"CREATE TABLE" in raw for raw in seen)


@simulated(**ON)
async def test_data_that_only_these_backups_hold_gives_way_to_writes(sim):
    """Whatever older backup an operator has asked to hold its own data."""
    client, data = await sim.client(), sim.random.randbytes(4 * MIB)
    await client.write("kept", data)
    backup = await back_up(sim)
    await client.remove("kept")
    for turn in range(3):  # The pool holds 80 MiB of files.
        await client.write(f"f{turn}", data * 12)
        await sim.operate(BackUpToDevices())
        await client.remove(f"f{turn}")
        with trio.fail_after(4):  # Later, a new backup may have let it go by itself.
            while (await sim.status()).held_bytes < 2 * 52 * MIB:
                await trio.sleep(0.1)
    with pytest.raises(NoSpace):
        await client.write("too large", data * 24)
    await trio.sleep(5)
    assert len(on_devices(sim)) == 1
    await come_back_from(sim, backup)
    await sim.operate(ClearAlarm())
    assert await client.files() == {"kept": data}


@simulated(disk_mib=256, **ON)
async def test_it_gives_way_where_the_rest_of_the_pool_is_reserved(sim):
    await sim.create_volume("other", sim.layout)
    await trio.sleep(2)
    await sim.admin.call(UpdateVolume("other", reserved_bytes=300 * MIB))
    client = await sim.client()
    for _ in range(2):  # There is room for under 60 MiB.
        files = await fill(sim, client, 9, 4 * MIB)
        await sim.operate(BackUpToDevices())
        for name in files:
            await client.remove(name)
        await trio.sleep(4)


@simulated(**ON)
async def test_deleted_data_goes_by_itself_once_newer_backups_are_kept(sim):
    await (client := await sim.client()).write("file", bytes(MIB))
    await await_backup(sim)
    await client.remove("file")
    await trio.sleep(10)
    assert len(sim.stored_keys()) == 2
    await trio.sleep(65)
    assert not sim.stored_keys()


@pytest.mark.parametrize("how", ["released", "ran out"])
@simulated(backup_hold_s=60)
async def test_a_restore_says_that_a_hold_has_lapsed(sim, how):
    await sim.operate(BackUpToDevices())
    backup = await back_up(sim)
    await (sim.operate(ReleaseBackups()) if how == "released" else trio.sleep(61))
    assert "no longer holds" in "".join((await sim.status()).notes) or how == "ran out"
    await sim.kill("meta")
    assert "hold lapsed" in await come_back(sim, clear=False)
    await sim.kill("meta")
    said = restore(sim.config, backup, sim.system, replace=True).notes
    await sim.start("meta")
    await trio.sleep(3)
    if how == "released":
        assert "had been given up" in (await sim.status()).problems[-1]
    else:
        assert "hold lapsed" in said[0]
    await sim.operate(ClearAlarm())


@pytest.mark.parametrize("source", ["devices", "file"])
@simulated
async def test_a_restore_does_not_revive_a_revoked_token(sim, source):
    await (await sim.client()).write("file", b"x")
    kept, revoked, revoked_too = [await sim.new_token() for _ in range(3)]
    guest = await sim.client(token=kept)
    await sim.operate(BackUpToDevices())
    backup = await back_up(sim)
    await sim.admin.call(RevokeToken(revoked.token))
    await sim.restart("meta")  # The next ledger must take over what this one says.
    await sim.admin.call(RevokeToken(revoked_too.token))
    await sim.restart(*sim.nodes)
    if source == "devices":
        await lose_database(sim)
        reading = sim.background(guest.read, "file")
        assert f"{revoked.token:016x}" in await come_back(sim, clear=False)
    else:
        await come_back_from(sim, backup)
        reading = sim.background(guest.read, "file")
    with pytest.raises((WrongKey, Unavailable, PermissionError)):
        await sim.client(token=revoked, connect_timeout_s=1, io_timeout_s=1)
    assert not reading.settled
    await sim.operate(ClearAlarm())
    assert await reading.get() == b"x"
    assert sim.query("SELECT id FROM tokens") == [(kept.token,)]


@simulated
async def test_a_token_is_revoked_with_every_node_down_and_recorded_when_they_return(sim):
    token = await sim.new_token()
    await sim.operate(BackUpToDevices())
    await sim.kill(*sim.nodes)
    await sim.admin.call(RevokeToken(token.token))
    assert "were revoked" in (await sim.status()).problems[-1]
    await sim.start(*sim.nodes)
    await trio.sleep(10)
    await lose_database(sim)
    await come_back(sim)
    assert not sim.count("tokens")


@simulated(**ON)
async def test_backups_follow_a_change_of_the_cluster_key(sim, monkeypatch):
    files = await fill(sim, await sim.client(), 1)
    await await_backup(sim)
    old = sim.config.cluster
    both = replace(old, key=bytes(32), previous_key=old.key)
    monkeypatch.setattr("nvstore.base.cluster_file.Credentials.current", lambda _: both)
    await trio.sleep(6)
    both = replace(both, previous_key=b"")
    await lose_database(sim)
    await sim.restore_from_devices(both)
    await sim.start("meta")
    await sim.operate(ClearAlarm())
    assert await (await sim.client()).files() == files
