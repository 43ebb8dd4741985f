"""A client that is cut off while it holds data that it has acknowledged."""

import pytest
import trio

from nvstore.base.errors import CheckpointAborted, Error
from nvstore.protocol.limits import DEFAULT_IO_TIMEOUT_S
from nvstore.protocol.slices import APPEND
from tests.simulation.cluster import NODES
from tests.simulation.runner import simulated

TIMEOUT_S = 20


async def holding_unwritten_data(client):
    handle = await client.create("file")
    await handle.write(0, b"synced ")
    await handle.sync()
    await handle.write(APPEND, b"pending")
    return handle


@pytest.mark.parametrize(
    ("other_ends", "outage_s", "timeout_s"),
    [([], 0.9 * DEFAULT_IO_TIMEOUT_S, DEFAULT_IO_TIMEOUT_S), (["meta"], 19.5, TIMEOUT_S)],
)
@simulated
async def test_an_outage_within_the_timeout_is_a_pause(sim, other_ends, outage_s, timeout_s):
    client, other = await sim.client(mount=True, io_timeout_s=timeout_s), await sim.client()
    handle = await holding_unwritten_data(client)
    with sim.network.cut(client.name, *other_ends):
        sync = sim.background(handle.sync)
        with trio.move_on_after(outage_s):
            await other.write("other", b"goes on")
            await trio.sleep_forever()
        assert not sync.settled
    await sync.get()
    assert await other.files() == {"file": b"synced pending", "other": b"goes on"}


@pytest.mark.parametrize("other_ends", [[], ["meta"], NODES], ids=["all", "meta", "storage"])
@simulated
async def test_a_long_outage_fails_the_open_handles_for_good(sim, other_ends):
    client, other = await sim.client(mount=True, io_timeout_s=TIMEOUT_S), await sim.client()
    handle = await holding_unwritten_data(client)
    second = await client.open("file", writable=True)
    with sim.network.cut(client.name, *other_ends):
        await other.write("other", b"goes on")
        await trio.sleep(3 * TIMEOUT_S)
    await trio.sleep(5)
    for failed in (handle, second, handle):
        with pytest.raises(Error):
            await failed.sync()
        with pytest.raises(Error):
            await failed.write(0, b"later")
    await client.write("file", b"anew", APPEND)
    assert await other.files() == {"file": b"synced anew", "other": b"goes on"}
    await sim.await_collection()


@simulated
async def test_a_rank_whose_bytes_were_dropped_cannot_vote_though_it_ignored_the_error(sim):
    client = await sim.client(mount=True, io_timeout_s=5)
    rank = await client.join("step", 0, 1)
    handle = await client.create("shard", at=rank.round.id)
    with sim.network.cut(client.name, *NODES):
        await handle.write(0, b"dropped")
        client.fs.release(handle)
        await trio.sleep(15)
    with pytest.raises(CheckpointAborted, match=r"rank 0 .* could not store its files"):
        await client.vote(rank)
    assert await client.names() == []
