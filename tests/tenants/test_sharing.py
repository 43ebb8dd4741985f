"""Quotas, reservations, limits and expiry. Time is simulated, so rates are exact."""

import logging

import pytest
import trio

from nvstore.base.address import STORAGE_PORT, Address
from nvstore.base.errors import NoSpace, NotFound, QuotaExceeded
from nvstore.base.node_keys import derive
from nvstore.base.units import KIB, MIB
from nvstore.protocol.codec import encode
from nvstore.protocol.extents import Put
from nvstore.protocol.files import Create, GetAttr
from nvstore.protocol.frames import FrameKind, pack_frame
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.tenants import Draw, GetUsage, Share
from nvstore.protocol.volumes import (
    CreateSnapshot,
    CreateVolume,
    DeleteSnapshot,
    DeleteVolume,
    GetVolume,
    ListVolumes,
    UndeleteVolume,
    UpdateVolume,
)
from nvstore.rpc import handshake
from nvstore_daemon.meta.committer import Committer
from tests.healing.rig import fill
from tests.simulation.cluster import VOLUME
from tests.simulation.network import Host
from tests.simulation.runner import simulated


@simulated
async def test_a_quota_on_inodes_holds_until_files_are_deleted(sim):
    await sim.admin.call(UpdateVolume(VOLUME, max_inodes=4))
    await fill(sim, client := await sim.client(), 3, 10)
    with pytest.raises(QuotaExceeded, match="4 inodes"):
        await client.mkdir("more")
    await client.remove("f0")
    await client.mkdir("more")


@simulated(layout="1", disk_mib=32)
async def test_reserved_capacity_is_there_however_much_others_write(sim):
    await sim.create_volume("greedy", sim.layout)
    with pytest.raises(NoSpace, match="the pool can keep"):
        await sim.admin.call(UpdateVolume(VOLUME, reserved_bytes=100 * MIB))
    await sim.admin.call(UpdateVolume(VOLUME, reserved_bytes=50 * MIB))
    with pytest.raises(NoSpace, match="reserved for other volumes"):
        await fill(sim, await sim.client("greedy"), 100, MIB)
    assert (await sim.admin.call(GetVolume("greedy"))).used_bytes > 20 * MIB
    await fill(sim, await sim.client(), 49, MIB)


@simulated
async def test_a_limit_on_bandwidth_is_shared_by_all_clients_and_changes_online(sim):
    clients = [await sim.client() for _ in range(2)]
    for number, client in enumerate(clients):
        await client.write(f"f{number}", bytes(512 * KIB))
    moved = [0]

    async def work(number, client):
        while True:
            await (client.read(f"f{number}") if number else client.write("f0", bytes(512 * KIB)))
            moved[0] += 512 * KIB
            await trio.sleep(0.1)

    async with trio.open_nursery() as nursery:
        await sim.admin.call(UpdateVolume(VOLUME, bytes_per_s=MIB))
        for seat in enumerate(clients):
            nursery.start_soon(work, *seat)
        for limit in (MIB, 3 * MIB):
            await sim.admin.call(UpdateVolume(VOLUME, bytes_per_s=limit))
            await trio.sleep(3)
            moved[0] = 0
            await trio.sleep(10)
            assert moved[0] == pytest.approx(10 * limit, rel=0.1)
        nursery.cancel_scope.cancel()


@simulated
async def test_a_limit_on_operations_outlasts_a_restart(sim):
    await sim.admin.call(UpdateVolume(VOLUME, operations_per_s=20))
    await sim.restart("meta")
    client, started = await sim.client(), trio.current_time()
    for _ in range(100):
        await client.call(GetAttr(ROOT_INODE))
    assert trio.current_time() - started == pytest.approx(5, rel=0.1)


@simulated
async def test_no_draw_spends_a_limit_far_ahead(sim):
    await sim.admin.call(UpdateVolume(VOLUME, operations_per_s=100))
    greedy = await sim.client(token=await sim.new_token(read_only=True))
    for _ in range(50):
        await greedy.call(Draw(0, 1 << 31))
    with trio.fail_after(5):
        await (await sim.client()).mkdir("soon")


@simulated
async def test_a_token_that_stalls_in_mid_frame_holds_up_no_other_client(sim):
    token = await sim.new_token()
    await trio.sleep(1.5)
    header = pack_frame(FrameKind.REQUEST, 1, encode(Put(1, b"", b"", 0, b"")), 4 * MIB, Put.CODE)
    for node in sim.nodes * 30:
        stream = await Host(sim.network, "bare").connect(Address(node, STORAGE_PORT))
        key = derive(token.key, sim.files.get("node1", token).credential)
        await handshake.introduce(stream, token, sim.system, key)
        await stream.send([header])
    with trio.fail_after(3):
        await (await sim.client()).write("file", bytes(MIB))


@simulated
async def test_a_flood_from_one_volume_does_not_keep_another_waiting(sim, monkeypatch):
    await sim.create_volume("quiet", sim.layout)
    busy, quiet, transact = await sim.client(), await sim.client("quiet"), Committer._next_batch
    served = []

    def record(committer):
        batch = transact(committer)
        served.extend(work.tenant for work in batch)
        return batch

    monkeypatch.setattr(Committer, "_next_batch", record)
    monkeypatch.setattr(Committer, "_can_run_now", lambda *_: False)
    monkeypatch.setattr("nvstore.base.system._BRIEF_S", -1)
    flood = [
        sim.background(busy.call, Create(ROOT_INODE, b"%d" % n, 0o100644, 0, 0))
        for n in range(2000)
    ]
    while not served.count(1):
        await trio.sleep(0.0005)
    await quiet.mkdir("one")
    for promise in flood:
        await promise.get()
    assert served.index(2) < 1000


@simulated
async def test_an_expired_volume_goes_only_once_nobody_uses_it(sim, caplog):
    caplog.set_level(logging.INFO)
    await sim.admin.call(CreateVolume("scratch", 2, expires_s=10.0))
    client = await sim.client("scratch", io_timeout_s=5)
    await trio.sleep(20)
    await client.write("file", b"still here")
    await sim.kill(client.name)
    await trio.sleep(20)
    with pytest.raises(NotFound):
        await sim.admin.call(GetVolume("scratch"))
    await sim.admin.call(CreateVolume("by-hand", 2))
    await sim.admin.call(DeleteVolume("by-hand"))
    listed = (await sim.admin.call(ListVolumes(deleted=True))).volumes
    kept_until_s = {volume.name: volume.purge_at_ns / 1e9 for volume in listed}
    assert kept_until_s["scratch"] == pytest.approx(kept_until_s["by-hand"], abs=20)
    await sim.admin.call(UndeleteVolume("scratch"))
    await trio.sleep(3)
    assert await (await sim.client("scratch")).read("file") == b"still here"
    assert "deleting volume 'scratch', which has expired" in caplog.text
    assert "audit: UndeleteVolume(name='scratch') by client1 (process" in caplog.text


@simulated
async def test_usage_by_directory_owner_and_snapshot(sim):
    client = await sim.client()
    deep = await client.mkdir("deep", await client.mkdir("big"))
    await client.call(Create(deep, b"model", 0o100644, 1000, 0))
    await client.write("model", bytes(9000), at=deep)
    await client.write("loose", bytes(500))
    for name in ("first", "second"):
        await sim.admin.call(CreateSnapshot(VOLUME, name))
        await client.write("model", bytes(1000), 2000, at=deep)
    await client.truncate("loose", 200)
    found = await sim.operate(GetUsage(VOLUME))
    assert found.directories == (Share(b"big", 9000, 3), Share(b".", 200, 1))
    assert found.owners == (Share(b"1000", 9000, 1), Share(b"0", 200, 4))
    assert [share.size_bytes for share in found.snapshots] == [1000, 1000]
    assert found.snapshot_bytes == 2300
    await sim.admin.call(DeleteSnapshot(VOLUME, "first"))
    found = await sim.operate(GetUsage(VOLUME, b"/big"))
    assert (found.directories, found.snapshot_bytes) == ((Share(b"deep", 9000, 2),), 1300)
