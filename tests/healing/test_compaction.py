from random import Random

import pytest
import trio

from nvstore.base.errors import NoSpace
from nvstore.base.units import KIB, MIB
from nvstore.protocol.extents import Get, GetMany
from nvstore.protocol.files import CopyRange
from nvstore.protocol.slices import APPEND
from nvstore.protocol.upkeep import Repack
from nvstore.protocol.volumes import (
    CloneVolume,
    CreateSnapshot,
    DeleteSnapshot,
    DeleteVolume,
    RestoreSnapshot,
)
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.db import slices, transaction
from nvstore_daemon.meta.ops import repointing
from nvstore_daemon.meta.upkeep import jobs
from tests.simulation.cluster import VOLUME
from tests.simulation.network import Fault
from tests.simulation.runner import simulated

BLOCK = 4 * KIB


async def scatter(sim, client, model, count, name="file", size=BLOCK):
    handle = await (client.open(name, True) if await client.lookup(name) else client.create(name))
    try:
        for _ in range(count):
            offset, data = (
                sim.random.randrange(len(model) // size) * size,
                sim.random.randbytes(size),
            )
            await handle.write(offset, data)
            model[offset : offset + size] = data
        await handle.sync()
    finally:
        client.fs.release(handle)


@simulated
async def test_a_log_of_many_small_appends_becomes_one_slice_and_keeps_its_times(sim):
    client, lines = await sim.client(mount=True), [b"line %d\n" % n for n in range(100)]
    for line in lines:
        await client.write("log", line, APPEND)
    handle, before = await client.open("log"), await client.stat("log")
    assert await client.contents(handle) == b"".join(lines)
    await sim.await_collection()
    assert (sim.count("slices"), sim.count("extents")) == (1, 1)
    assert await client.stat("log") == before
    assert await client.contents(handle) == b"".join(lines)


@simulated
async def test_a_sparse_extent_gives_back_what_no_file_snapshot_or_clone_uses(sim):
    client = await sim.client()
    await client.write("file", data := sim.random.randbytes(2 * MIB))
    await client.write("part", b"")
    source, part = (await client.stat("file")).inode, (await client.stat("part")).inode
    await client.call(CopyRange(source, MIB, part, 0, 100 * KIB))
    await client.truncate("file", 300 * KIB)
    await sim.admin.call(CreateSnapshot(VOLUME, "old"))
    await sim.admin.call(CloneVolume(VOLUME, "old", "clone"))
    await client.truncate("file", 50 * KIB)
    await sim.await_collection()
    assert sim.query("SELECT size_bytes FROM extents") == [(400 * KIB,)]
    for view, size in ((VOLUME, 50 * KIB), (f"{VOLUME}@old", 300 * KIB), ("clone", 300 * KIB)):
        expected = {"file": data[:size], "part": data[MIB:][: 100 * KIB]}
        assert await (await sim.client(view)).files() == expected


@simulated
async def test_defragmenting_under_a_snapshot_stores_nothing_twice(sim):
    client, model = await sim.client(), bytearray(sim.random.randbytes(MIB))
    await client.write("file", base := bytes(model))
    await sim.admin.call(CreateSnapshot(VOLUME, "base"))
    await scatter(sim, client, model, 200)
    rows = sim.count("slices")
    await sim.await_collection()
    changed = sum(model[at : at + BLOCK] != base[at : at + BLOCK] for at in range(0, MIB, BLOCK))
    assert sim.query("SELECT sum(size_bytes) FROM extents") == [(MIB + changed * BLOCK,)]
    assert sim.count("slices") < 0.8 * rows
    assert await client.read("file") == model
    assert await (await sim.client(f"{VOLUME}@base")).read("file") == base


@simulated(layout="3")
async def test_compaction_waits_rather_than_cost_a_copy(sim):
    client, repacks = await sim.client(), sim.network.record(Repack)
    await client.write("file", sim.random.randbytes(MIB))
    await sim.kill("node3")
    await client.truncate("file", 1000)
    await trio.sleep(20)
    assert sim.count("copies") == 3 and len(repacks) <= 3
    await sim.start("node3")
    await sim.until(lambda: sim.query("SELECT size_bytes FROM extents") == [(1000,)])


@simulated
async def test_an_extent_that_cannot_be_read_is_tried_again_soon_and_then_seldom(sim):
    client, tries = await sim.client(), sim.network.record(Repack)
    await client.write("file", sim.random.randbytes(2 * MIB))
    await client.truncate("file", 100 * KIB)
    sim.network.meddlers.append(lambda sent: Fault.DROP if sent.request in (Get, GetMany) else None)

    await trio.sleep(30)
    assert len(tries) == 2
    await trio.sleep(200)
    assert len(tries) == 5


@pytest.fixture
def paused_upkeep(monkeypatch):
    """Every step of upkeep is tiny, and waits a random time, so that anything can come between."""
    write, random = Committer.write, Random(0)

    async def write_later(committer, operation, short=True, tenant=0):
        if not short:
            await trio.sleep(random.choice((0, 0, 0.05, 1.5)))
        return await write(committer, operation, short, tenant)

    monkeypatch.setattr(Committer, "write", write_later)
    monkeypatch.setattr(transaction, "STEP_ROWS", 64)
    monkeypatch.setattr(slices, "STEP_SLICES", 8)
    monkeypatch.setattr(repointing, "_STEP_ROWS", 64)
    monkeypatch.setattr(jobs, "_STEP_ROWS", 16)


@pytest.mark.parametrize("seed", range(4))
@simulated
async def test_writes_snapshots_clones_and_deletions_with_upkeep_paused_at_every_step(
    sim, paused_upkeep, seed
):
    random, repacks = sim.random, sim.network.record(Repack)
    models, clients = {VOLUME: bytearray(64 * KIB)}, {VOLUME: await sim.client(mount=True)}
    await clients[VOLUME].write("file", bytes(64 * KIB))

    async def ready(name):
        await sim.until(
            lambda: sim.count(f"volumes WHERE name = '{name}' AND state = 'ready'"), 300
        )

    for turn in range(50):
        view = random.choice(list(models))
        name, _, snapshot = view.partition("@")
        match random.randrange(8), bool(snapshot):
            case (0 | 1 | 2 | 3, False) if len(models[name]) >= KIB:
                await scatter(sim, clients[name], models[name], 40, size=KIB)
            case (4, False):
                size = random.randrange(32 * KIB, 64 * KIB)
                await clients[name].truncate("file", size)
                models[name] = models[name][:size].ljust(size, b"\0")
            case (5 | 6, False):
                await sim.admin.call(CreateSnapshot(name, f"s{turn}"))
                models[f"{name}@s{turn}"] = bytes(models[name])
            case (7, False) if len(clients) > 1:
                await sim.kill(clients.pop(name).name)
                await trio.sleep(0.1)
                await sim.admin.call(DeleteVolume(name, 0))
                models = {v: model for v, model in models.items() if v.partition("@")[0] != name}
            case (0 | 1 | 2, True):
                await sim.admin.call(CloneVolume(name, snapshot, clone := f"c{turn}"))
                await ready(clone)
                models[clone], clients[clone] = bytearray(models[view]), await sim.client(clone)
            case (3 | 4, True):
                await sim.admin.call(RestoreSnapshot(name, snapshot))
                await ready(name)
                models[name] = bytearray(models[view])
            case (5, True):
                await sim.admin.call(DeleteSnapshot(name, snapshot))
                del models[view]
        await trio.sleep(random.choice((0, 0, 2, 4)))
        if name in clients:
            assert await clients[name].read("file") == models[name]
    await sim.until(lambda: not sim.count("jobs"), 600)
    await sim.await_collection()
    assert repacks
    for view, model in models.items():
        assert await (await sim.client(view)).read("file") == model
    assert await sim.fsck() == []


@simulated
async def test_rows_are_not_joined_behind_the_back_of_a_clone(sim, monkeypatch):
    client, model = await sim.client(), bytearray(256 * KIB)
    await scatter(sim, client, model, 600, size=KIB)
    await sim.admin.call(CreateSnapshot(VOLUME, "base"))
    step = jobs._advance

    def advance_until_midway(tx, job):
        if not (job.position and job.stage == 2 and not repacked.is_set()):
            step(tx, job)

    repacked = trio.Event()
    monkeypatch.setattr(jobs, "_STEP_ROWS", 16)
    monkeypatch.setattr(jobs, "_advance", advance_until_midway)
    await sim.admin.call(CloneVolume(VOLUME, "base", "clone"))
    (old,) = sim.query("SELECT id FROM extents")
    await sim.until(lambda: old not in sim.query("SELECT id FROM extents"))
    repacked.set()
    await sim.until(lambda: not sim.count("jobs"))
    assert (await (await sim.client("clone")).read("file")).ljust(len(model), b"\0") == model


@simulated(disk_mib=32)
async def test_a_cluster_filled_by_small_writes_under_snapshots_gives_it_all_back(sim):
    client, model, snapshots = await sim.client(), bytearray(6 * MIB), {}
    await client.write("file", bytes(model))
    with pytest.raises(NoSpace):
        for turn in range(200):
            await scatter(sim, client, model, 400)
            await sim.admin.call(CreateSnapshot(VOLUME, f"s{turn}"))
            snapshots[f"s{turn}"] = bytes(model)
    kept = list(snapshots)[3]
    for name in sorted(snapshots.keys() - {kept}):
        await sim.admin.call(DeleteSnapshot(VOLUME, name))
    await sim.await_collection()
    assert sim.used_bytes() < 2 * 1.4 * 2 * len(model)
    assert await (await sim.client(f"{VOLUME}@{kept}")).read("file") == snapshots[kept]
    assert await client.read("file") == list(snapshots.values())[-1]
    await sim.admin.call(DeleteSnapshot(VOLUME, kept))
    await client.remove("file")
    await trio.sleep(4)
    await sim.await_collection()
    tables = ("slices", "extents", "copies", "repacks", "fragments", "condemned")
    assert [sim.count(table) for table in tables] == [0] * 6
    assert not sim.stored_keys()
    await client.write("again", bytes(30 * MIB))
