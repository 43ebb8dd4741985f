"""An attachment in the simulation: outages, takeovers, a full pool, and a model."""

import pytest
import trio

from nvstore.base.errors import Busy, Error, LeaseEnded, NoSpace
from nvstore.base.tasks import Promise
from nvstore.base.units import GIB, KIB, MIB
from nvstore.fs.disk import attach
from nvstore.protocol.blocks import DISK_INODE, Discard
from nvstore.protocol.extents import Get
from nvstore.protocol.files import GetMap
from nvstore.protocol.volumes import CreateSnapshot, CreateVolume
from tests.simulation.cluster import NODES
from tests.simulation.runner import simulated


async def create(sim):
    await sim.admin.call(CreateVolume("vm", copies=2, size_bytes=GIB, block=True))


async def attached(sim, name="vm", force=False, **settings):
    client = await sim.client(name, mount=True, **settings)
    return client, await attach(client.fs, "@" not in name, force, client.name)


def start_read(disk, offset, length):
    promise = Promise()
    disk.start_read(
        offset,
        length,
        lambda _, data: (
            promise.reject(data) if isinstance(data, Error) else promise.resolve(bytes(data))
        ),
        None,
    )
    return promise


async def read(disk, offset, length):
    return await start_read(disk, offset, length).get()


async def assert_fails_for_good(disk, kind):
    assert not disk.try_write(0, b"x")
    for _ in range(2):
        for call in (disk.flush, lambda: disk.write(0, b"x"), lambda: disk.discard(0, 1)):
            with pytest.raises(kind):
                await call()
        with pytest.raises(kind):
            await read(disk, 0, 1)
        await trio.sleep(5)


@pytest.mark.parametrize("seed", range(2))
@simulated
async def test_writes_discards_and_snapshots_match_a_model_through_restarts(sim, seed):
    await create(sim)
    _, disk = await attached(sim)
    random, model, snapshots, offset = sim.random, bytearray(9 * MIB), {}, 0
    for step in range(500):
        length = random.choice([1, 512, 4096, 4096, 4096, 9000, 70_000])
        if random.random() < 0.7:  # Else it goes on from the last, which starts readahead.
            offset = random.choice([0, 4 * MIB - 100_000]) + random.randrange(400) * 512
        choice = random.random()
        if choice < 0.45:
            model[offset : offset + length] = data = random.randbytes(length)
            await disk.write(offset, data)
        elif choice < 0.5:
            model[offset : offset + length] = bytes(length)
            await disk.discard(offset, length)
        elif choice < 0.51:
            await disk.flush()
            await sim.admin.call(CreateSnapshot("vm", f"s{step}"))
            snapshots[f"vm@s{step}"] = bytes(model)
        elif choice < 0.52:
            await sim.restart(random.choice(["meta", *NODES]), down_s=random.random() * 3)
        else:
            assert await read(disk, offset, length) == model[offset : offset + length], step
        offset += length
    await disk.detach()
    await sim.restart("meta", *NODES)
    for name, expected in (snapshots | {"vm": model}).items():
        assert await read((await attached(sim, name))[1], 0, len(model)) == expected, name


@simulated
async def test_a_map_too_large_to_keep_is_read_in_small_ranges_and_in_batches(sim):
    await create(sim)
    client, disk = await attached(sim)
    client.fs.files[DISK_INODE].reader.map_capacity = 100
    data = {sim.random.randrange(40) * 4 * MIB + n * 100: b"%4d" % n for n in range(1000)}
    for offset, piece in data.items():
        await disk.write(offset, piece)
        if sim.random.random() < 0.1:
            assert await read(disk, offset, 4) == piece
    asked = sim.network.record(GetMap)
    for offset, piece in data.items():
        assert await read(disk, offset, 5) == piece + b"\0"
    assert 100 < len(asked) <= len(data)
    singly = sim.network.record(Get)
    for window in range(0, 160 * MIB, 4 * MIB):
        found = await read(disk, window, 100_000)
        own = {at - window: piece for at, piece in data.items() if 0 <= at - window < 4 * MIB}
        assert {at: found[at : at + 4] for at in own} == own
    assert len(singly) < len(data) // 2


@simulated
async def test_random_writes_share_an_extent_and_overlapping_flushes_a_commit(sim):
    await create(sim)
    _, disk = await attached(sim)
    for block in sim.random.sample(range(0, 100_000, 2), 500):
        await disk.write(block * 4 * KIB, b"x" * 4 * KIB)
        assert await read(disk, (block + 1) * 4 * KIB, 512) == bytes(512)
    await disk.flush()
    before, flushes = sim.count("extents"), []
    for number in range(32):
        await disk.write(GIB // 2 + number * MIB, b"y")
        flushes.append(sim.background(disk.flush))
        await trio.lowlevel.checkpoint()
    for flush in flushes:
        await flush.get()
    assert before <= 3
    assert sim.count("extents") - before == 2
    assert sim.count("slices") == 532


@simulated
async def test_sustained_overwrites_settle_in_space_and_rows(sim):
    def stored_bytes():
        return sim.query("SELECT sum(size_bytes) FROM extents")[0][0]

    await create(sim)
    _, disk = await attached(sim)
    model = bytearray(8 * MIB)
    await disk.write(0, bytes(model))
    for _ in range(32):
        for _ in range(256):
            offset = sim.random.randrange(0, len(model), 4 * KIB)
            model[offset : offset + 4 * KIB] = data = sim.random.randbytes(4 * KIB)
            await disk.write(offset, data)
        await disk.flush()
        await trio.sleep(1)
        assert stored_bytes() < 2.5 * len(model)
        assert await read(disk, offset, 4 * KIB) == data
    await sim.until(lambda: stored_bytes() < 1.5 * len(model) and sim.count("slices") < 10)
    assert await read(disk, 0, len(model)) == model


@simulated
async def test_a_large_discard_and_a_long_map_go_in_steps(sim):
    await create(sim)
    client, disk = await attached(sim)
    for number in range(5000):
        await disk.write(number * 2, b"x")
    await disk.flush()
    spans = await disk.allocation(0, GIB, 100_000)
    assert 4000 < len(spans) < 10_000
    assert [(span.length, span.stored) for span in spans[:3]] == [(1, True), (1, False), (1, True)]
    assert 0 < (await client.call(Discard(0, GIB))).end < 10_000
    for number in range(5000):
        await disk.write(number * 2, b"x")
    await disk.discard(0, GIB)
    assert sim.count("slices") == 0
    await sim.await_collection()
    assert not sim.stored_keys()


@simulated
async def test_no_write_of_the_old_holder_is_applied_after_a_takeover(sim):
    await create(sim)
    old_client, old = await attached(sim)
    await old.write(0, b"flushed")
    await old.flush()
    with pytest.raises(Busy, match=old_client.name):
        await attached(sim)
    with sim.network.cut(old_client.name, "meta"):
        await old.write(0, b"stored, and waiting to commit")
        waiting = [sim.background(old.flush), sim.background(old.discard, MIB, MIB)]
        await trio.sleep(1)
        _, new = await attached(sim, force=True)
        await new.write(MIB, b"new")
        await new.flush()
    for call in waiting:
        with pytest.raises(LeaseEnded, match="taken over"):
            await call.get()
    await assert_fails_for_good(old, LeaseEnded)
    with pytest.raises(Error, match="taken over"):  # Nor under the lease that it has by now.
        await old_client.call(Discard(0, GIB))
    assert (await read(new, 0, 8), await read(new, MIB, 3)) == (b"flushed\0", b"new")


@pytest.mark.parametrize("dirty", [False, True])
@simulated
async def test_a_short_outage_is_a_pause_and_a_long_one_ends_the_attachment(sim, dirty):
    await create(sim)
    client, disk = await attached(sim, io_timeout_s=20)
    with sim.network.cut(client.name, "meta"):
        await disk.write(0, b"paused")
        flush = sim.background(disk.flush)
        await trio.sleep(18)
    await flush.get()
    with sim.network.cut(client.name, "meta"):
        await disk.write(0, b"lost" * dirty)
        await trio.sleep(60)
    await trio.sleep(10)
    await assert_fails_for_good(disk, Error)
    assert await read((await attached(sim))[1], 0, 6) == b"paused"


@simulated
async def test_a_full_pool_fails_the_writer_and_keeps_what_was_flushed(sim):
    await create(sim)
    client, disk = await attached(sim)
    flushed = 0
    with pytest.raises(NoSpace):
        for flushed in range(100):
            await disk.write(flushed * 2 * MIB, bytes([flushed + 1]) * 2 * MIB)
            await disk.flush()
    await assert_fails_for_good(disk, NoSpace)
    late = await client.fs.open(await client.fs.stat(DISK_INODE), writable=True)
    with pytest.raises(NoSpace):
        await late.write(0, b"x")
    _, again = await attached(sim, force=True)
    assert flushed > 30
    for number in range(flushed):
        assert await read(again, number * 2 * MIB, 1) == bytes([number + 1])
    await again.discard(0, GIB)
    await again.write(0, b"room again")
    await again.flush()


@simulated
async def test_small_reads_go_round_a_damaged_copy_and_a_silent_node(sim):
    await create(sim)
    client, disk = await attached(sim)
    data = sim.random.randbytes(256 * KIB)
    await disk.write(0, data)
    await disk.flush()
    offsets = range(len(data) - 4 * KIB, 0, -12 * KIB)

    async def read_all():
        reads = [start_read(disk, offset, 4 * KIB) for offset in offsets]
        assert [await one.get() for one in reads] == [data[at : at + 4 * KIB] for at in offsets]

    await read_all()
    for node in sim.nodes_of(DISK_INODE):
        with sim.network.cut(client.name, node):
            with trio.fail_after(2):  # Of simulated time. A dead connection takes 5 s to notice.
                await read_all()
        await trio.sleep(70)
    for node, offset in zip(sim.nodes_of(DISK_INODE), offsets, strict=False):
        sim.damage(node, data[offset:])
    await read_all()
