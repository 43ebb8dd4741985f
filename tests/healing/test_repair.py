import pytest
import trio

from nvstore.base.errors import Busy, Corrupt
from nvstore.base.units import KIB, MIB
from nvstore.extents import get
from nvstore.protocol.layout import Layout
from nvstore.protocol.operating import SetMaintenance
from nvstore.protocol.upkeep import Rebuild
from tests.healing.rig import body_of, fill
from tests.simulation.network import Fault
from tests.simulation.runner import simulated


@simulated(repair_after_s=30)
async def test_a_node_that_returns_costs_nothing_and_one_that_does_not_is_rebuilt(sim):
    client, rebuilds = await sim.client(mount=True), sim.network.record(Rebuild)
    files = await fill(sim, client)
    await sim.restart("node1", down_s=25)
    await trio.sleep(40)
    assert not rebuilds
    held = sim.count("copies JOIN devices ON id = device WHERE node = 'node1'")
    await sim.kill("node1")
    await trio.sleep(10)
    status = await sim.status()
    assert (status.health, status.degraded_extents) == ("degraded", held)
    assert status.repair_bytes == held * 20 * KIB and status.repair_s > 0
    assert "node node1 is down; unless it returns, repair starts in 2" in status.problems[0]
    await sim.await_health()
    assert len(rebuilds) == held and {message.client for message in rebuilds} == {"meta"}
    await sim.kill("node2")
    assert await client.files() == files
    await sim.start("node1", "node2")
    await sim.await_collection()


@simulated(nodes=5, layout="3", repair_after_s=5)
async def test_the_most_endangered_extents_go_first(sim):
    await fill(sim, await sim.client(), 100, 100)
    lost = "JOIN devices ON id = device WHERE node IN ('node1', 'node2')"
    counts = dict(sim.query(f"SELECT extent, count(*) FROM copies {lost} GROUP BY extent"))
    last_copies = {extent for extent, count in counts.items() if count == 2}
    assert 10 < len(last_copies) < len(counts) - 10
    rebuilds = sim.network.record(Rebuild)
    await sim.restart("meta")  # So that it finds both nodes silent at one moment.
    await sim.kill("node1", "node2")
    await trio.sleep(6)
    await sim.await_health()
    order = [body_of(message).extent.id for message in rebuilds]
    assert last_copies <= set(order[: len(last_copies) + 6])


@simulated
async def test_a_failed_device_and_a_bad_checksum_wait_for_no_grace_period(sim):
    client = await sim.client()
    files = await fill(sim, client)
    inode = (await client.stat("f0")).inode
    before = sim.copies_of(inode)
    for block, (node, key) in enumerate(before):
        sim.rot(node, key, block)
    assert await client.files() == files
    await sim.until(lambda: not set(before) & set(sim.copies_of(inode)))
    assert sum(device.damaged_copies for device in (await sim.devices()).values()) == 2
    sim.disks["node3"].failing.add("flush")
    files |= await fill(sim, client, 5, prefix="g")
    await trio.sleep(2)
    await sim.await_health(10)
    assert (await sim.devices())["node3"].write_errors == 1
    await sim.kill("node1")
    assert await client.files() == files


@simulated(layout="3")
async def test_what_was_written_with_a_node_away_gets_its_third_copy(sim):
    await sim.kill("node3")
    await fill(sim, await sim.client(), 5)
    await trio.sleep(6)
    assert "add a device or a node" in (await sim.status()).problems[-1]
    await sim.start("node3")
    await sim.until(lambda: sim.count("copies") == 15)
    assert (await sim.status()).health == "ok"


@simulated(nodes=4, racks=2)
async def test_copies_made_while_a_rack_was_down_spread_when_it_is_back(sim):
    await sim.kill("node1", "node3")
    files = await fill(sim, client := await sim.client(), 8)
    await sim.start("node1", "node3")
    await sim.await_health()
    await sim.kill("node2", "node4")
    assert await client.files() == files


@simulated(nodes=4, repair_after_s=5)
async def test_an_open_file_follows_its_data_to_devices_that_it_never_knew(sim):
    client = await sim.client(mount=True, io_timeout_s=20)
    await client.write("file", data := sim.random.randbytes(5000))
    handle = await client.open("file")
    assert await client.contents(handle) == data
    for node in sim.nodes_of(handle.file.inode):
        await sim.kill(node)
        await trio.sleep(6)
        await sim.await_health()
    with trio.fail_after(1):
        assert await client.contents(handle) == data


@simulated(nodes=4, layout="2+1", repair_after_s=5)
async def test_a_wrongly_decoded_shard_never_gets_fresh_checksums(sim, monkeypatch):
    client = await sim.client()
    await client.write("file", sim.random.randbytes(MIB))
    before = sim.copies_of((await client.stat("file")).inode)
    monkeypatch.setattr(get.coding, "derive", lambda *_: None)
    await sim.kill(before[0][0])
    await trio.sleep(15)
    assert sim.copies_of((await client.stat("file")).inode) == before
    assert "not what was first written" in (await sim.status()).problems[-1]


@simulated(layout="1")
async def test_a_suspect_copy_stays_while_nothing_can_replace_it(sim):
    client = await sim.client()
    await client.write("file", data := sim.random.randbytes(40 * KIB))
    ((node, key),) = sim.copies_of((await client.stat("file")).inode)
    sim.rot(node, key, 3)
    assert await sim.scrub() == 1
    assert [(x.start, x.end, x.may_return) for x in await sim.fsck()] == [(12288, 16384, False)]
    with pytest.raises(Corrupt):
        await client.read("file")
    await client.write("file", data[12288:16384], 12288)
    assert await client.read("file") == data
    await sim.await_health()
    assert await sim.fsck() == [] and await client.read("file") == data


@simulated(scrub_every_s=100, scrub_bytes_per_s=MIB)
async def test_the_background_scrub_finds_what_nobody_reads(sim):
    client = await sim.client()
    await client.write("file", sim.random.randbytes(MIB))
    inode = (await client.stat("file")).inode
    node, key = sim.copies_of(inode)[0]
    sim.rot(node, key, -1)
    await trio.sleep(80)
    assert (node, key) in sim.copies_of(inode)
    await sim.until(lambda: (node, key) not in sim.copies_of(inode), 60)


@simulated
async def test_a_scrub_mends_the_index_log_and_the_superblocks_before_a_start_needs_them(sim):
    await sim.create_volume("single", Layout(1))
    files = await fill(sim, client := await sim.client("single"))
    await trio.sleep(3)
    disk = sim.disks["node1"]
    for block, content in list(disk.durable.items()):
        if not any(content[:64] in data for data in files.values()):
            disk.overwrite(block)
    assert await sim.scrub() == 0
    await sim.restart("node1")
    assert await client.files() == files


@simulated(repair_after_s=5)
async def test_maintenance_stops_writes_holds_off_repair_and_never_hides_data(sim):
    client, rebuilds = await sim.client(), sim.network.record(Rebuild)
    files = await fill(sim, client)
    await sim.operate(SetMaintenance("node1", True))
    on_node1 = "copies JOIN devices ON id = device WHERE node = 'node1'"
    held = sim.count(on_node1)
    files |= await fill(sim, client, prefix="g")
    await sim.add_node("node4")
    with pytest.raises(Busy, match=r"'train:/f.*more files could not be read"):
        await sim.operate(SetMaintenance("node2", True))
    assert (await sim.devices())["node2"].takes_copies
    await sim.kill("node1")
    await trio.sleep(60)
    assert (sim.count(on_node1), rebuilds) == (held, [])
    assert await client.files() == files
    await sim.operate(SetMaintenance("node1", False))
    await sim.await_health()
    assert sim.count(on_node1) == 0


@simulated(repair_after_s=1, repair_bytes_per_s=MIB)
async def test_repair_keeps_to_its_rate_only_while_clients_are_at_work(sim):
    client = await sim.client()
    await fill(sim, client, 150, 100)
    await sim.kill("node1")
    rebuilds = sim.network.record(Rebuild)
    while not rebuilds:
        await client.write("busy", b"x")
        await trio.sleep(0.2)
    for _ in range(20):
        await client.write("busy", b"x")
        await trio.sleep(0.2)
    assert len(rebuilds) < 2 * 4 * 6  # Each counts as 256 KiB, and goes to one of two devices.
    await sim.await_health(7)


@simulated(nodes=4, repair_after_s=5)
async def test_repair_goes_around_a_target_whose_heartbeats_hide_that_it_is_of_no_use(sim):
    await fill(sim, await sim.client(), 30, 100)
    sim.network.meddlers.append(
        lambda message: (
            Fault.DROP if (message.request, message.server) == (Rebuild, "node4") else None
        )
    )
    await sim.kill("node1")
    await trio.sleep(10)
    await sim.await_health()


@simulated(nodes=4)
async def test_copies_that_a_relabelled_node_leaves_in_one_rack_spread_without_a_scrub(sim):
    files = await fill(sim, client := await sim.client(), 30, 100)
    await trio.sleep(2)
    sim.racks = dict(zip(sim.nodes, "aabb", strict=True))
    await sim.restart(*sim.nodes)
    await trio.sleep(10)
    await sim.kill("node1", "node2")
    assert await client.files() == files
