"""Which copy a read goes to."""

import pytest
import trio

from nvstore.protocol.extents import Get
from tests.simulation.runner import simulated


@simulated(nodes=4, racks=2)
async def test_reads_stay_in_the_readers_rack(sim):
    writer = await sim.client()
    files = {f"f{n}": sim.random.randbytes(5000) for n in range(12)}
    for name, data in files.items():
        await writer.write(name, data)
    gets = sim.network.record(Get)
    assert await (await sim.client(rack="rack1")).files() == files
    assert {sim.racks[get.server] for get in gets} == {"rack1"}


@pytest.mark.parametrize("volume", ["copies", "shards"])
@simulated(nodes=3, layout="2+1")
async def test_a_slow_node_delays_one_read_a_little_and_the_next_not_at_all(sim, volume):
    await sim.create_volume("shards", sim.layout)
    await sim.create_volume("copies", sim.layout.uncoded)
    client, data = await sim.client(volume), sim.random.randbytes(400_000)
    await client.write("file", data)
    gets = sim.network.record(Get)
    await client.read("file")
    slow = gets[0].server
    sim.network.meddlers.append(lambda message: 3.0 if message.server == slow else None)
    for limit_s in (0.3, 0.03):
        with trio.fail_after(limit_s):
            assert await client.read("file") == data
