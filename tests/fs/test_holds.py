"""A file stays whole while anybody has it open, though opening it tells nobody."""

import pytest
import trio

from nvstore.protocol.leases import UpdateLease
from tests.simulation.runner import simulated


@pytest.mark.parametrize("mount", [False, True])
@simulated
async def test_a_removed_file_is_readable_until_it_is_closed(sim, mount):
    reader, remover = await sim.client(mount=mount), await sim.client()
    await remover.write("file", b"still here")
    handle = await reader.open("file")
    await remover.remove("file")
    await trio.sleep(10)
    assert await reader.contents(handle) == b"still here"
    reader.fs.release(handle)
    await sim.await_collection()
    assert not sim.stored_keys()


@pytest.mark.parametrize("mount", [False, True])
@simulated
async def test_a_restarted_server_frees_nothing_before_clients_can_report(sim, mount):
    reader, remover = await sim.client(mount=mount), await sim.client()
    await remover.write("file", b"still here")
    handle = await reader.open("file")
    with sim.network.cut(reader.name):
        sim.background(remover.remove, "file")
        await sim.until(lambda: sim.count("orphans"))
        await sim.restart("meta", down_s=5)
        await trio.sleep(0.5)
    await trio.sleep(10)
    assert await reader.contents(handle) == b"still here"


@simulated
async def test_a_report_that_got_no_answer_is_made_again(sim):
    reader, remover = await sim.client(), await sim.client()
    await remover.write("file", b"still here")
    handle = await reader.open("file")
    await reader.fs.lease.report()
    reader.fs.release(handle)
    sim.network.once(UpdateLease, 0.1, reply=True)
    with trio.move_on_after(0.05):
        await reader.fs.lease.report()
    handle = await reader.open("file")
    await remover.remove("file")
    await trio.sleep(10)
    assert await reader.contents(handle) == b"still here"
