"""`keep` and `overwrite` remove what they should, and never break a load in progress."""

import pytest
import trio

from nvstore.base.errors import Sealed
from nvstore.protocol.checkpoints import DeleteCheckpoint, PinCheckpoint
from nvstore.protocol.files import Rename
from nvstore.protocol.limits import ROOT_INODE
from tests.simulation.runner import simulated


async def save_two_files(client, name, data, **terms):
    rank = await client.join(name, 0, 1, **terms)
    for file in ("first", "second"):
        await client.write(file, data, at=rank.round.id)
    await client.vote(rank)
    return rank.round.id


@simulated
async def test_keep_spares_the_pinned_every_kth_and_all_that_is_no_checkpoint(sim):
    client = await sim.client()
    await client.mkdir("logs")
    for name in "zyxwvut":
        await client.save(name, b"state", keep=2, keep_every=4)
        if name == "y":
            await client.call(PinCheckpoint(ROOT_INODE, b"y", True))
    assert await client.checkpoints() == ["y", "w", "u", "t"]
    assert await client.names() == ["logs", "t", "u", "w", "y"]
    await sim.await_collection()
    assert sim.count("extents") == 4


@simulated
async def test_a_pinned_checkpoint_resists_every_kind_of_removal(sim):
    client = await sim.client()
    top = await client.save("step", b"pinned")
    await client.call(PinCheckpoint(ROOT_INODE, b"step", True))
    for removal in (
        lambda: client.remove("rank0", at=top),
        lambda: client.call(DeleteCheckpoint(ROOT_INODE, b"step")),
        lambda: client.save("step", b"other", overwrite=True),
    ):
        with pytest.raises(Sealed, match="pinned"):
            await removal()
    assert await client.read("step/rank0") == b"pinned"


@simulated
async def test_a_load_by_path_outlives_keep(sim):
    saver, loader = await sim.client(), await sim.client(mount=True)
    await save_two_files(saver, "old", b"old")
    handle = await loader.open("old/first")
    await save_two_files(saver, "new", b"new", keep=1)
    await trio.sleep(10)
    assert await saver.checkpoints() == ["new"]
    assert await loader.read("old/second") == b"old"
    await loader.fs.close(handle)
    await trio.sleep(3)
    assert await loader.names() == ["new"]


@pytest.mark.parametrize("mount", [False, True])
@simulated
async def test_a_load_outlives_overwrite(sim, mount):
    saver, loader = await sim.client(), await sim.client(mount=mount)
    top = await save_two_files(saver, "step", b"old")
    handle = await loader.open("step/first")
    await save_two_files(saver, "step", b"new", overwrite=True)
    await trio.sleep(10)
    assert await loader.contents(handle) == await loader.read("second", at=top) == b"old"
    assert await loader.read("step/first") == b"new"
    await loader.fs.close(handle)
    await sim.await_collection()
    assert sim.count("extents") == 2


async def expired_but_open(sim):
    client = await sim.client(mount=True)
    await client.save("old", b"old")
    handle = await client.open("old/rank0")
    await client.save("new", b"new", keep=1)
    assert await client.names() == ["new", "old"]
    return client, handle


@simulated
async def test_the_name_of_an_expired_checkpoint_is_free_for_a_new_one(sim):
    client, handle = await expired_but_open(sim)
    await client.save("old", b"again")
    assert await client.contents(handle) == b"old"
    await client.fs.close(handle)
    await sim.await_collection()
    assert await client.read("old/rank0") == b"again"


@simulated
async def test_an_expired_checkpoint_that_is_renamed_stays(sim):
    client, handle = await expired_but_open(sim)
    await client.fs.rename(Rename(ROOT_INODE, b"old", ROOT_INODE, b"best"))
    await client.fs.close(handle)
    await trio.sleep(5)
    assert await client.read("best/rank0") == b"old"
