"""What a commit may name, and requests that happen once, as a client that breaks the rules."""

import stat

import pytest
import trio

from nvstore.base.errors import AlreadyExists, InvalidArgument, LeaseEnded, Misplaced
from nvstore.extents.put import store
from nvstore.protocol.extents import Extent, Put
from nvstore.protocol.files import Commit, Create, Rename
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.layout import Layout
from nvstore.protocol.leases import CloseLease, OpenLease
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.slices import Slice
from tests.simulation.cluster import VOLUME
from tests.simulation.runner import simulated


async def uncommitted(client, data=b"stored", copies=2):
    """Return a reservation, and a commit that has not been sent."""
    inode = (await client.create("file")).file.inode
    keys = client.fs.lease.keys.reserve()
    extent = await store(client.fs.devices, keys, [data], Layout(copies))
    return keys, Commit(inode, (extent,), (Slice(0, len(data), extent.id, 0),))


def creating(name):
    return Create(ROOT_INODE, name, stat.S_IFREG, 0, 0)


@simulated
async def test_age_alone_never_deletes_a_reserved_key(sim):
    client = await sim.client(io_timeout_s=5)
    _, commit = await uncommitted(client)
    await client.write("later", b"closes later keys")
    await sim.restart("meta", *sim.disks)
    await trio.sleep(30)
    await client.call(commit)
    assert await client.read("file") == b"stored"


@simulated
async def test_a_closed_key_is_collected_and_no_commit_may_name_it(sim):
    client = await sim.client()
    keys, commit = await uncommitted(client)
    keys.close()
    await sim.until(lambda: not sim.stored_keys())
    with pytest.raises(InvalidArgument, match="not reserved"):
        await client.call(commit)


@simulated
async def test_an_unused_extent_stays_while_a_commit_may_name_it_again(sim):
    client = await sim.client()
    keys, commit = await uncommitted(client)
    await client.call(commit)
    await client.truncate("file", 0)
    await trio.sleep(5)
    await client.call(commit)
    keys.close()
    await sim.await_collection()
    assert await client.read("file") == b"stored"


@simulated
async def test_a_commit_cannot_name_the_keys_of_another_lease(sim):
    _, commit = await uncommitted(await sim.client())
    with pytest.raises(InvalidArgument, match="not reserved"):
        await (await sim.client()).call(commit)


@simulated
async def test_what_a_dead_client_stored_is_collected_when_its_lease_ends(sim):
    client = await sim.client(io_timeout_s=5)
    _, commit = await uncommitted(client)
    await sim.kill(client.name)
    await sim.until(lambda: not sim.stored_keys())
    with pytest.raises(LeaseEnded):
        await sim.channel().call(commit, RequestOrigin(client.fs.lease.granted.lease, 99))


@simulated
async def test_a_write_that_reaches_its_device_late_is_collected(sim):
    client = await sim.client()
    sim.network.once(Put, 15.0)
    await client.write("file", b"moved on")
    await sim.until(lambda: len(sim.stored_keys()) == 3)
    await sim.await_collection()
    assert len(sim.stored_keys()) == 2


@simulated
async def test_a_commit_is_refused_unless_its_copies_are_on_enough_nodes(sim):
    client = await sim.client()
    _, commit = await uncommitted(client, copies=1)
    (one,) = commit.extents
    for copies in (one.copies, one.copies * 2):
        extent = Extent(one.id, one.size_bytes, copies, one.digest)
        with pytest.raises(Misplaced):
            await client.call(Commit(commit.inode, (extent,), commit.slices))


@simulated
async def test_a_file_is_committed_in_order_though_its_extents_are_stored_out_of_order(sim):
    client, other = await sim.client(), await sim.client()
    handle = await client.create("file")
    sim.network.once(Put, 3.0)
    await handle.write(0, b"first")
    await trio.sleep(1)
    await handle.write(0, b"last")
    await trio.sleep(1)
    assert await other.read("file") == b""
    await handle.sync()
    assert await other.read("file") == b"lastt"


@simulated
async def test_a_rename_and_a_truncate_come_after_buffered_writes(sim):
    client, other = await sim.client(), await sim.client()
    handle = await client.create("temporary")
    await handle.write(0, b"cut here")
    await client.truncate("temporary", 3)
    await handle.write(3, b", whole")
    await client.fs.rename(Rename(ROOT_INODE, b"temporary", ROOT_INODE, b"final"))
    await sim.kill(client.name)
    assert await other.files() == {"final": b"cut, whole"}


@simulated
async def test_one_failed_request_leaves_its_batch_standing(sim):
    client = await sim.client()
    calls = [sim.background(client.call, creating(b"%d" % (n // 2))) for n in range(40)]
    failures = 0
    for call in calls:
        try:
            await call.get()
        except AlreadyExists:
            failures += 1
    assert failures == len(await client.names()) == 20


@simulated
async def test_outcomes_are_pruned_below_the_watermark_and_those_requests_refused(sim):
    channel = sim.channel()
    lease = (await channel.call(OpenLease(VOLUME, "", "host", 1, "", 60))).lease
    for sequence in range(1, 201):
        await channel.call(creating(b"%d" % sequence), RequestOrigin(lease, sequence, sequence))
    assert sim.count(f"outcomes WHERE lease = {lease}") < 50
    await sim.restart("meta")
    await trio.sleep(0.1)
    with pytest.raises(InvalidArgument, match="answered before"):
        await channel.call(creating(b"again"), RequestOrigin(lease, 1, 1))
    await channel.call(CloseLease(), RequestOrigin(lease))
    assert not sim.count(f"outcomes WHERE lease = {lease}")


@simulated
async def test_no_inode_number_is_used_twice(sim):
    client = await sim.client()
    first = await client.mkdir("directory")
    await client.remove("directory", directory=True)
    await sim.await_collection()
    await sim.restart("meta")
    assert await client.mkdir("directory") > first
