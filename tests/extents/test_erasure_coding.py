import itertools

import pytest
import trio

from nvstore.base.errors import Corrupt, InvalidArgument, Unavailable
from nvstore.base.units import KIB, MIB
from nvstore.extents.get import fetch
from nvstore.protocol.extents import Extent, Get
from nvstore.protocol.files import Commit, GetMap
from nvstore.protocol.layout import Layout
from nvstore.protocol.operating import Drain, GetLoad
from tests.simulation.runner import simulated

coded = simulated(nodes=6, layout="4+2")


async def written(sim, client, size=MIB + 123, name="file"):
    await client.write(name, data := sim.random.randbytes(size))
    return data, (await client.stat(name)).inode


async def read_range(client, offset, size):
    handle = await client.open("file")
    into = memoryview(bytearray(size))
    return bytes(into[: await handle.read_into(offset, into)])


@coded
async def test_a_read_touches_only_the_shards_it_needs(sim):
    client = await sim.client()
    data, inode = await written(sim, client, MIB)
    nodes, gets = [node for node, _ in sim.copies_of(inode)], sim.network.record(Get)
    assert await read_range(client, 500 * KIB, 20 * KIB) == data[500 * KIB : 520 * KIB]
    assert sorted(get.server for get in gets) == sorted(nodes[1:3])


@coded
async def test_a_degraded_read_fetches_no_shard_twice(sim):
    data, inode = await written(sim, await sim.client(), MIB)
    await sim.kill(sim.copies_of(inode)[1][0])
    await trio.sleep(6)
    gets = sim.network.record(Get)
    assert await (await sim.client()).read("file") == data
    assert len(gets) == len({get.server for get in gets}) == 4


@coded
async def test_writes_go_on_with_two_nodes_down_and_are_coded_when_they_return(sim):
    client = await sim.client()
    await sim.kill("node1")
    first, _ = await written(sim, client, name="first")
    await sim.kill("node2")
    second, _ = await written(sim, client, name="second")
    shapes = "SELECT data_shards, count(*) FROM extents JOIN copies ON id = extent GROUP BY id"
    assert sorted(sim.query(shapes)) == [(1, 3), (4, 5)]
    await sim.start("node1", "node2")
    await sim.until(lambda: sim.query(shapes) == [(4, 6), (4, 6)])
    await sim.kill("node3", "node4")
    assert await client.files() == {"first": first, "second": second}


@coded
async def test_small_files_are_copies_until_they_are_packed_and_coded(sim):
    client = await sim.client(mount=True)
    files = {f"f{n}": sim.random.randbytes(10 * KIB) for n in range(40)}
    for name, data in files.items():
        await client.write(name, data)
    assert sim.count("copies") == 3 * len(files)
    await sim.until(lambda: sim.count("copies") == 6)
    await sim.await_collection()
    assert await client.files() == files
    await sim.kill("node1", "node2")
    assert await (await sim.client(mount=True)).files() == files


@coded
async def test_past_its_parity_only_the_affected_ranges_fail_until_the_nodes_return(sim):
    client = await sim.client(io_timeout_s=5)
    data, inode = await written(sim, client, MIB)
    nodes = [node for node, _ in sim.copies_of(inode)]
    await sim.kill(*nodes[:3])
    with pytest.raises(Unavailable):
        await read_range(client, 0, 100)
    await trio.sleep(10)
    with trio.fail_after(1), pytest.raises(Corrupt, match="has been down"):
        await read_range(client, 0, 100)
    assert await read_range(client, 768 * KIB, MIB) == data[768 * KIB :]
    await written(sim, client, name="other")
    assert [(x.path, x.start, x.end, x.may_return) for x in await sim.fsck()] == [
        (b"/file", 0, 768 * KIB, True)
    ]
    await sim.start(nodes[0])
    assert await client.read("file") == data


@coded
async def test_damage_in_every_shard_is_healed_if_it_is_in_different_blocks(sim):
    client = await sim.client()
    data, inode = await written(sim, client)
    for block, (node, key) in enumerate(sim.copies_of(inode)):
        sim.rot(node, key, block // 2)
    assert await client.read("file") == data
    await sim.scrub()
    assert await sim.scrub() == 0
    assert (await sim.status()).health == "ok"


@simulated(nodes=7, layout="4+2")
async def test_drain_during_a_delayed_commit_then_damage_and_every_subset_decodes(sim):
    client, data = await sim.client(), sim.random.randbytes(MIB + 5000)
    sent = sim.network.once(Commit, 3.0)
    writing = sim.background(client.write, "file", data)
    await sent.wait()
    holder = next(node for node, disk in sim.disks.items() if len(disk.durable) > 50)
    drained = (await sim.devices())[holder].id
    await sim.operate(Drain((drained,)))
    assert (await sim.operate(GetLoad((drained,)))).copies == 0
    await sim.kill(holder)
    await writing.get()
    inode = (await client.stat("file")).inode
    assert holder not in sim.nodes_of(inode)
    for shard in (2, 5):
        sim.rot(*sim.copies_of(inode)[shard], block=7)
        assert await sim.scrub() == 1
    (whole,) = (await client.call(GetMap(inode, 0, len(data)))).maps[0].extents
    assert len(whole.copies) == 6
    for subset in itertools.combinations(whole.copies, 4):
        extent = Extent(whole.id, whole.size_bytes, subset, whole.digest, 4, 2)
        await fetch(client.fs.devices, extent, 0, into := memoryview(bytearray(len(data))))
        assert into == data


@coded
async def test_a_layout_wider_than_the_cluster_is_refused(sim):
    with pytest.raises(InvalidArgument, match="needs 7 storage nodes, and the cluster has 6"):
        await sim.create_volume("wide", Layout.parse("4+3"))
    for layout in (Layout(2, 17, 1), Layout(2, 2, 5), Layout(2, 1, 1), Layout(2, 3, 0)):
        with pytest.raises(InvalidArgument, match="2 to 16 data shards"):
            await sim.create_volume("odd", layout)
