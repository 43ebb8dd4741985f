"""A job that crashes and restarts under one attempt, on a bad network, while daemons restart."""

import contextlib

import pytest
import trio

from nvstore.base.errors import Error
from tests.simulation.cluster import NODES
from tests.simulation.network import Fault
from tests.simulation.runner import simulated

WORLD_SIZE = 3


async def rank_of_job(sim, client, rank, start, reported):
    await trio.sleep(sim.random.uniform(0, 1))
    with contextlib.suppress(Error):
        await client.save("step", b"%d" % start, rank, WORLD_SIZE, overwrite=True, timeout_s=8)
        reported.append(start)


@pytest.mark.parametrize("run", range(2))
@simulated
async def test_what_is_published_is_one_whole_start_and_never_older_than_was_reported(sim, run):
    random, observer = sim.random, await sim.client(mount=True)
    odds = {None: 90, Fault.DROP: 2, Fault.REPEAT: 4, 0.3: 4}
    sim.network.meddlers.append(lambda _: random.choices([*odds], [*odds.values()])[0])
    reported, seen = [], set()
    for start in range(1, 16):
        clients = [await sim.client(io_timeout_s=10) for _ in range(WORLD_SIZE)]
        for rank, client in enumerate(clients):
            client.fs.nursery.start_soon(rank_of_job, sim, client, rank, start, reported)
        await trio.sleep(random.choice([0.4, 0.8, 1.2, 6, 6]))
        if random.random() < 0.3:
            await sim.restart(random.choice(["meta", "meta", *NODES]))
        await sim.kill(*(client.name for client in clients))
        top = await observer.lookup("step")
        if reported or top:
            files = await observer.files(top.inode)
            assert files == {f"rank{rank}": files["rank0"] for rank in range(WORLD_SIZE)}
            assert int(files["rank0"]) >= max(reported, default=0)
            seen.add(files["rank0"])
    assert 0 < len(seen) < 15
