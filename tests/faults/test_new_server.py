import trio

from tests.simulation.runner import simulated


@simulated
async def test_a_new_server_waits_out_the_caches_before_it_says_published(sim):
    mount, rank = await sim.client(mount=True), await sim.client()
    await trio.sleep(1)
    assert await mount.lookup("step") is None
    with sim.network.cut(mount.name):
        saved = sim.background(rank.save, "step", b"state")
        await sim.until(lambda: sim.count("checkpoints WHERE phase = 'published'"))
        await sim.restart("meta")
        await saved.get()
        found = sim.background(mount.lookup, "step")
        await trio.sleep(0.01)
    assert await found.get() is not None
