"""Reads that move to another copy, and writes that move to another device."""

import contextlib

import pytest
import trio

from nvstore.base.errors import Corrupt, Unavailable
from nvstore.protocol.extents import Get
from nvstore.protocol.files import Commit
from nvstore.protocol.volumes import CreateVolume
from tests.simulation.cluster import NODES
from tests.simulation.runner import simulated


@contextlib.asynccontextmanager
async def broken(sim, node, how):
    if how == "dead":
        await sim.kill(node)
    elif how == "failing":
        sim.disks[node].failing = {"read", "write", "flush"}
    with sim.network.cut(node) if how == "stopped" else contextlib.nullcontext():
        yield


async def write_files(sim, client, count=8):
    files = {f"file{number}": sim.random.randbytes(9000) for number in range(count)}
    for name, data in files.items():
        await client.write(name, data)
    return files


@pytest.mark.parametrize("how", ["dead", "stopped", "failing"])
@simulated
async def test_reads_move_to_another_copy(sim, how):
    files = await write_files(sim, await sim.client(), 16)
    reader = await sim.client()
    await reader.files()
    gets = sim.network.record(Get)
    async with broken(sim, "node1", how):
        assert await reader.files() == files
    assert how == "dead" or any(get.server == "node1" for get in gets)


@pytest.mark.parametrize("how", ["dead", "stopped", "failing"])
@simulated
async def test_writes_move_to_another_device_with_all_their_copies(sim, how):
    client = await sim.client()
    async with broken(sim, "node1", how):
        files = await write_files(sim, client)
        for name in files:
            assert sim.nodes_of((await client.stat(name)).inode) == ["node2", "node3"]
    await sim.restart("node2", "node3")
    assert await client.files() == files


@simulated
async def test_a_damaged_copy_is_reported_and_never_returned(sim):
    client, data = await sim.client(), sim.random.randbytes(9000)
    await client.write("file", data)
    first, second = sim.nodes_of((await client.stat("file")).inode)
    sim.damage(first, data[4096:])
    with sim.network.cut(second):
        read = sim.background(client.read, "file")
        await sim.until(lambda: sim.count("copies WHERE damaged = 1") == 1)
    assert await read.get() == data
    assert (await sim.status()).health == "degraded"
    sim.damage(second, data[4096:])
    with pytest.raises(Corrupt):
        await client.read("file")
    assert await (await client.open("file")).read(0, 4096) == data[:4096]


@simulated
async def test_a_read_waits_for_its_only_copies_to_come_back(sim):
    client = await sim.client(io_timeout_s=20)
    files = await write_files(sim, client, 1)
    await sim.kill(*NODES)
    read = sim.background(client.files)
    await trio.sleep(18)
    await sim.start(*NODES)
    assert await read.get() == files


@simulated
async def test_devices_that_failed_and_recovered_are_read_at_once(sim):
    client = await sim.client()
    files = await write_files(sim, client, 1)
    for disk in sim.disks.values():
        disk.failing = {"flush"}
    with trio.move_on_after(3):
        await (await sim.client(io_timeout_s=5)).write("other", b"fails every device")
    await client.fs.devices.refresh()
    assert {device.state for device in client.fs.devices.map.devices} == {"failed"}
    await sim.restart(*NODES)
    await trio.sleep(3)
    assert await client.read("file0") == files["file0"]


@simulated
async def test_a_commit_is_refused_if_its_device_failed_meanwhile_and_is_stored_again(sim):
    client, other = await sim.client(), await sim.client()
    commits = sim.network.record(Commit)
    with sim.network.cut("node3"):
        await trio.sleep(6)
        offered = sim.network.once(Commit, 4.0)
        write = sim.background(client.write, "file", b"moved")
        await offered.wait()
    sim.disks["node1"].failing = {"write", "flush"}
    await write_files(sim, other)
    await write.get()
    assert sum(commit.client == client.name for commit in commits) == 2
    assert sim.nodes_of((await client.stat("file")).inode) == ["node2", "node3"]


@simulated
async def test_three_copies_are_written_as_two_on_two_nodes_and_never_as_one(sim):
    await sim.admin.call(CreateVolume("triple", copies=3))
    client = await sim.client("triple", io_timeout_s=10)
    await sim.kill("node3")
    await client.write("file", b"twice")
    assert sim.nodes_of((await client.stat("file")).inode) == ["node1", "node2"]
    assert (await sim.status()).degraded_extents == 1
    await sim.kill("node2")
    with pytest.raises(Unavailable, match="needs 2 nodes"):
        await client.write("file", b"once!")
    assert await client.read("file") == b"twice"
    await sim.start("node2", "node3")
    await sim.await_collection()
