from nvstore.fs.verify import verify
from nvstore.protocol.limits import ROOT_INODE
from tests.simulation.runner import simulated


@simulated
async def test_verify_tells_a_damaged_copy_from_lost_bytes(sim):
    client, data = await sim.client(), sim.random.randbytes(20_000)
    rank = await client.join("step", 0, 1)
    await client.write("whole", b"whole", at=rank.round.id)
    await client.write("shard", data, at=await client.mkdir("deep", at=rank.round.id))
    await client.vote(rank)
    first, second = sim.nodes_of((await client.stat("step/deep/shard")).inode)

    found = await verify(client.fs, ROOT_INODE, b"step")
    assert (found.files, found.size_bytes, found.lost, found.degraded) == (2, 20_005, (), ())

    sim.damage(first, data[8192:])
    found = await verify(client.fs, ROOT_INODE, b"step")
    (line,) = found.degraded
    assert line.startswith("deep/shard: ") and first in line and not found.lost

    sim.damage(second, data[8192:])
    found = await verify(client.fs, ROOT_INODE, b"step")
    assert (len(found.lost), found.degraded) == (1, ())


@simulated
async def test_verify_does_not_call_a_file_lost_that_reads_whole(sim):
    client, data = await sim.client(), sim.random.randbytes(20_000)
    await client.save("step", data)
    first, second = sim.nodes_of((await client.stat("step/rank0")).inode)
    sim.damage(first, data[4096:])
    sim.damage(second, data[12288:])
    assert await client.read("step/rank0") == data
    found = await verify(client.fs, ROOT_INODE, b"step")
    assert (found.lost, len(found.degraded)) == ((), 1)
