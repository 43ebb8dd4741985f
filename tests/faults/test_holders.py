"""A mount that is stopped, killed or cut off while it holds a directory."""

import pytest
import trio

from nvstore.base.errors import AlreadyExists, Error
from nvstore.fs.filesystem import open_filesystem
from nvstore.fs.settings import Settings
from nvstore.protocol.delegation import ApplyChanges, GiveBack
from nvstore.protocol.files import Rename
from nvstore.protocol.leases import EndDeadMount
from nvstore.protocol.watching import EvictClient
from nvstore.rpc.client import Endpoint
from tests.fs.test_delegation import holder, stored
from tests.simulation.client import Client
from tests.simulation.cluster import VOLUME
from tests.simulation.network import Fault, Host
from tests.simulation.runner import simulated


@pytest.mark.parametrize("restarts", [False, True])
@simulated
async def test_an_exclusive_create_waits_for_a_holder_that_is_cut_off(sim, restarts):
    mount, at = await holder(sim)
    other = await sim.client(mount=True)
    await mount.put("lock", b"mine", at)
    with sim.network.cut(mount.name):
        if restarts:
            await sim.restart("meta")
        attempt = sim.background(other.put, "lock", b"theirs", at)
        await trio.sleep(60)
        assert not attempt.settled
    with pytest.raises(AlreadyExists):
        await attempt.get()
    assert await other.read("d/lock") == b"mine"


@simulated
async def test_others_outwait_a_lease_and_its_holder_learns_what_it_lost(sim):
    mount, at = await holder(sim, io_timeout_s=10)
    other = await sim.client(mount=True, io_timeout_s=10)
    await mount.put("lock", b"mine", at)
    with sim.network.cut(mount.name):
        await other.put("lock", b"theirs", at)
    await trio.sleep(10)
    with pytest.raises(Error, match="were lost"):
        await mount.put("next", b"x", at)
    assert await mount.files(at) == {"lock": b"theirs"}


@simulated
async def test_a_holder_that_is_cut_off_soon_stops_answering_by_itself(sim):
    mount, at = await holder(sim)
    other = await sim.client(mount=True)
    await mount.put("first", b"x", at)
    with sim.network.cut(mount.name):
        await sim.admin.call(EvictClient(mount.fs.lease.granted.lease))
        await other.put("lock", b"theirs", at)
        attempt = sim.background(mount.put, "lock", b"mine", at)
        await trio.sleep(5)
        assert not attempt.settled
    with pytest.raises(Error):
        await attempt.get()


@pytest.mark.parametrize("writeback", [False, True])
@simulated
async def test_nobody_waits_for_a_holder_that_has_unmounted(sim, writeback):
    other = await sim.client()
    endpoint = Endpoint(sim.cluster, Host(sim.network, "leaving"), sim.system)
    settings = Settings(mount="point", writeback=writeback)
    async with open_filesystem(endpoint, VOLUME, settings) as filesystem:
        for number in range(20):
            await Client("leaving", filesystem).put(str(number), b"x")
        assert sim.count("delegations")

    with trio.fail_after(0.1):
        assert await other.read("19") == b"x"


@simulated
async def test_a_new_mount_frees_what_its_dead_predecessor_held(sim):
    mount = await sim.client(mount="point", writeback=True)
    await trio.sleep(0.1)
    await mount.put("synced", b"1")
    await mount.fs.sync_names()
    await mount.put("unsynced", b"2")
    await sim.kill(mount.name)
    reading = sim.background((await sim.client()).files)
    await trio.sleep(10)
    assert not reading.settled
    with trio.fail_after(3):
        await (await sim.client(mount="point")).call(EndDeadMount())
        assert await reading.get() == {"synced": b"1"}


@simulated
async def test_a_holder_that_renews_and_never_gives_back_loses_its_lease(sim, monkeypatch):
    mount, at = await holder(sim, io_timeout_s=5)
    await mount.put("file", b"x", at)
    monkeypatch.setattr(mount.fs.delegation._grants, "give_back", trio.sleep_forever)
    await mount.fs.sync_names()
    with trio.fail_after(40):
        assert await (await sim.client()).names(at) == ["file"]


@simulated
async def test_a_dead_holder_of_staging_does_not_keep_its_round_open(sim):
    mount, other = await sim.client(mount=True), await sim.client()
    rank = await mount.join("step", 0, 1)
    await mount.fs.stat(rank.round.id)  # As the kernel does on its way there.
    await mount.put("staged", b"x", rank.round.id)
    assert sim.count("delegations")
    await sim.kill(mount.name)
    with trio.fail_after(20):
        await other.save("step", b"y")


@pytest.mark.parametrize("reply", [False, True])
@pytest.mark.parametrize("kind", [ApplyChanges, GiveBack])
@simulated
async def test_a_lost_message_changes_nothing_twice(sim, kind, reply):
    mount, at = await holder(sim)
    lost = sim.network.once(kind, Fault.DROP, reply=reply)
    await mount.put("draft", b"x", at)
    await mount.fs.rename(Rename(at, b"draft", at, b"final"))
    assert not stored(sim, "final")
    assert await (await sim.client()).files(at) == {"final": b"x"}
    await mount.fs.sync_names()
    assert lost.is_set() and await mount.files(at) == {"final": b"x"}


@simulated
async def test_two_holders_that_want_each_others_directory_both_get_on(sim):
    first, at = await holder(sim)
    second = await sim.client(mount=True, writeback=True)
    there = await second.mkdir("e")
    await first.put("a", b"1", at)
    await second.put("b", b"2", there)
    with trio.fail_after(3):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(first.fs.rename, Rename(at, b"a", there, b"a"))
            nursery.start_soon(second.fs.rename, Rename(there, b"b", at, b"b"))
    assert (await first.files(at), await first.files(there)) == ({"b": b"2"}, {"a": b"1"})
