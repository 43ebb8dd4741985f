import pytest
import trio

from nvstore.base.errors import AlreadyExists, Busy, Corrupt
from nvstore.base.units import MIB
from nvstore.protocol.nodes import Heartbeat
from nvstore.protocol.operating import ClearAlarm, Drain, ReadBackup, ReleaseBackups, TakeBackup
from nvstore.protocol.upkeep import Check
from nvstore_daemon.meta.config import MetaConfig, UpkeepConfig
from nvstore_daemon.meta.restore import restore
from tests.healing.rig import fill
from tests.postgres import sqlite_only
from tests.simulation.network import Fault
from tests.simulation.runner import simulated


async def back_up(sim, name="backup"):
    taken, content = await sim.operate(TakeBackup()), b""
    while chunk := (await sim.operate(ReadBackup(taken.id, len(content)))).data:
        content += chunk
    (path := sim.database.with_name(name)).write_bytes(content)
    return path


async def come_back_from(sim, backup):
    await sim.kill("meta")
    for file in sim.database.parent.glob("meta.db*"):
        file.unlink()
    restore(sim.config, backup, sim.system, replace=True)
    await sim.start("meta")


@simulated
async def test_a_backup_brings_back_files_that_were_since_deleted_and_compacted(sim):
    client = await sim.client(mount=True)
    files = await fill(sim, client, 4, MIB)
    await client.truncate("f0", 1000)
    files["f0"] = files["f0"][:1000]
    backup = await back_up(sim)
    await client.remove("f1")
    await client.truncate("f2", 1000)
    await client.write("late", bytes(MIB))
    await client.remove("late")
    await client.write("later", b"unknown to the backup")
    await trio.sleep(10)
    await sim.restart(*sim.nodes)
    await trio.sleep(5)
    assert (await sim.status()).held_bytes == 2 * 3 * MIB
    await come_back_from(sim, backup)
    assert await client.files() == files
    assert await sim.fsck() == []
    strays = sim.stored_keys()
    await trio.sleep(10)
    assert (await sim.status()).alarm and sim.stored_keys() == strays
    await sim.operate(ClearAlarm())
    await sim.operate(ReleaseBackups())
    await sim.await_collection()
    assert (await sim.status()).health == "ok"
    assert await client.files() == files


@pytest.mark.parametrize("layout", ["copies", "shards"])
@simulated(nodes=3, layout="2+1", repair_after_s=5)
async def test_a_backup_brings_back_files_whose_every_device_was_since_replaced(sim, layout):
    await sim.create_volume("shards", sim.layout)
    await sim.create_volume("copies", sim.layout.uncoded)
    files = await fill(sim, await sim.client(layout), 4, 300_000)
    backup = await back_up(sim)
    for node in sim.nodes:
        await sim.kill(node)
        await sim.add_node(f"new-{node}")
        await trio.sleep(6)
        await sim.await_health()
    await come_back_from(sim, backup)
    assert await (await sim.client(layout)).files() == files
    await sim.operate(ClearAlarm())
    await trio.sleep(10)
    assert await sim.fsck() == []
    assert (await sim.status()).degraded_extents == 0


@simulated
async def test_an_alarm_cleared_before_the_devices_have_reported_stays_cleared(sim):
    backup = await back_up(sim)
    await fill(sim, await sim.client(), 3)
    await trio.sleep(2)
    sim.network.meddlers.append(lambda message: 2.0 if message.request is Heartbeat else None)
    await come_back_from(sim, backup)
    await sim.operate(ClearAlarm())
    await trio.sleep(8)
    assert not (await sim.status()).alarm


@simulated(backup_hold_s=60)
async def test_deleted_data_goes_when_the_last_backup_that_names_it_runs_out(sim):
    await (client := await sim.client()).write("file", bytes(MIB))
    await back_up(sim)
    await trio.sleep(30)
    await back_up(sim)
    await client.remove("file")
    await trio.sleep(55)
    assert len(sim.stored_keys()) == 2
    await trio.sleep(10)
    assert not sim.stored_keys()


@sqlite_only
@simulated
async def test_the_schedule_keeps_recent_backups_and_says_when_it_fails(sim, tmp_path):
    (directory := tmp_path / "backups").mkdir()
    (directory / "notes").write_text("not ours")
    upkeep = UpkeepConfig(backup_directory=directory, backup_every_s=10, backup_hold_s=45)
    sim.config = MetaConfig(sim.config.cluster, sim.config.listen, sim.database, upkeep)
    await sim.restart("meta")
    await trio.sleep(60)
    files = await fill(sim, await sim.client(), 2)
    await trio.sleep(60)
    taken = sorted(directory.glob("meta-*.backup"))
    assert 4 <= len(taken) <= 6 and (directory / "notes").exists()
    directory.rename(tmp_path / "gone")
    await trio.sleep(15)
    assert "backup failed" in (await sim.status()).problems[-1]
    await come_back_from(sim, tmp_path / "gone" / taken[-1].name)
    await sim.operate(ClearAlarm())
    assert await (await sim.client()).files() == files


@sqlite_only
@simulated
async def test_a_restore_that_is_refused_changes_nothing(sim):
    backup = await back_up(sim)
    files = await fill(sim, client := await sim.client(), 2)
    with pytest.raises(Busy, match="stop it first"):
        restore(sim.config, backup, sim.system, replace=True)
    await sim.kill("meta")
    with pytest.raises(AlreadyExists, match="--yes"):
        restore(sim.config, backup, sim.system, replace=False)
    whole = backup.read_bytes()
    for content in (b"", whole[:-1], whole[:9000] + b"x" + whole[9001:], sim.database.read_bytes()):
        backup.write_bytes(content)
        with pytest.raises(Corrupt):
            restore(sim.config, backup, sim.system, replace=True)
    await sim.start("meta")
    assert await client.files() == files
    assert not list(sim.database.parent.glob("*restoring*"))


async def _lose_the_device_that_a_backup_names(sim):
    """Only node2 has the file then, under a key that the restored database does not know."""
    files = await fill(sim, await sim.client(), 1)
    backup = await back_up(sim)
    await sim.add_node("node2")
    device = (await sim.devices())["node1"].id
    await sim.operate(Drain((device,)))
    await sim.until(lambda: not sim.count(f"copies WHERE device = {device}"))
    await sim.add_node("node3")
    await trio.sleep(3)
    await sim.kill("node1", "node2")
    await come_back_from(sim, backup)
    await trio.sleep(8)
    return files


@simulated(nodes=1, layout="1")
async def test_a_device_that_comes_up_while_the_alarm_is_being_cleared_is_searched_too(sim):
    files = await _lose_the_device_that_a_backup_names(sim)
    checks = sim.network.record(Check)
    sim.network.meddlers.append(lambda message: 1.0 if message.request is Check else None)
    await sim.add_node("node4")
    await sim.until(lambda: checks)
    await sim.add_node("node5")  # After repair's own search, the command has to make another.
    cleared = sim.background(sim.operate, ClearAlarm())
    await sim.until(lambda: any(check.server == "node5" for check in checks))
    await sim.start("node2")
    await cleared.get()
    await trio.sleep(10)
    assert await (await sim.client(io_timeout_s=5)).files() == files


@simulated(nodes=1, layout="1")
async def test_a_device_that_left_before_it_was_searched_sounds_the_alarm_again(sim):
    files = await _lose_the_device_that_a_backup_names(sim)
    sim.network.meddlers.append(lambda message: Fault.DROP if message.server == "node2" else None)
    await sim.start("node2")
    await trio.sleep(3)
    await sim.kill("node2")
    sim.network.meddlers.clear()
    await trio.sleep(6)
    await sim.operate(ClearAlarm())
    await sim.start("node2")
    await trio.sleep(10)
    assert await (await sim.client(io_timeout_s=5)).files() == files
    await sim.operate(ClearAlarm())
