"""A block volume under random faults, while its writers die, are taken over and import images."""

import contextlib
from collections import defaultdict
from functools import partial
from random import Random

import pytest
import trio

from nvstore.base.errors import TryAgain
from nvstore.base.units import MIB
from nvstore.fs.disk import attach
from nvstore.protocol.volumes import CreateSnapshot, CreateVolume, DeleteSnapshot
from tests.block.test_faults import read
from tests.simulation.nemesis import Nemesis
from tests.simulation.runner import repeat_in_bursts, simulate
from tests.simulation.test_promises import SEEDS, SHAPES
from tests.simulation.workloads import require_same

SECTOR = 512
SECTORS = 600
START = 4 * MIB - SECTORS // 2 * SECTOR
"""The part in use lies across two windows of the map."""
ZEROS = bytes(SECTOR)


class Guest:
    """As on a drive, a power cut leaves in each sector what was flushed, or a later write."""

    def __init__(self, sim):
        self.sim, self.random = sim, Random(sim.random.random())
        self.model, self.earlier, self.snapshots = [ZEROS] * SECTORS, defaultdict(list), {}
        self.clients = []
        """The writer, for the nemesis to cut off."""

    async def take_over(self):
        client = await self.sim.client("vm", mount=True, connect_timeout_s=100)
        self.disk = await attach(client.fs, True, True, client.name)
        self.clients[:] = [client]

    async def step(self):
        rare = [self._discard, self._flush, self._snapshot, self._fail_over, self._import]
        await self.random.choice([self._write] * 8 + [self._read] * 4 + rare * 2)()

    async def verify(self):
        await self._fail_over()
        for label, expected in self.snapshots.items():
            client = await self.sim.client(f"vm@{label}")
            require_same(await _sectors(await attach(client.fs, False, False, "")), expected, label)

    def _range(self):
        first = self.random.randrange(SECTORS)
        return first, min(SECTORS - first, self.random.choice((1, 8, 8, 20, 200)))

    def _apply(self, first, sectors):
        for number, sector in enumerate(sectors, first):
            self.earlier[number].append(self.model[number])
            self.model[number] = sector

    async def _write(self):
        for _ in range(self.random.choice((1, 10))):
            first, count = self._range()
            self._apply(first, new := [self.random.randbytes(SECTOR) for _ in range(count)])
            await self.disk.write(START + first * SECTOR, b"".join(new))

    async def _read(self):
        first, count = self._range()
        found = await _sectors(self.disk, first, count)
        require_same(found, self.model[first : first + count], "what the writer reads")

    async def _discard(self):
        first, count = self._range()
        await self.disk.discard(START + first * SECTOR, count * SECTOR)
        self._apply(first, [ZEROS] * count)
        for number in range(first, first + count):
            del self.earlier[number]

    async def _flush(self):
        await self.disk.flush()
        self.earlier.clear()

    async def _snapshot(self):
        await self._flush()
        await self.sim.admin.call(CreateSnapshot("vm", label := f"s{self.random.getrandbits(32)}"))
        self.snapshots[label] = list(self.model)
        if len(self.snapshots) > 2:
            del self.snapshots[oldest := next(iter(self.snapshots))]
            await self.sim.admin.call(DeleteSnapshot("vm", oldest))

    async def _fail_over(self):
        """The old writer is dead, or goes on trying to commit."""
        (old,), dies = self.clients, self.random.random() < 0.5
        if self.random.random() < 0.5:
            await self._flush()
        if dies:
            await self.sim.kill(old.name)
        await self.take_over()
        found = await _sectors(self.disk)
        for number, sector in enumerate(found):
            assert sector in (self.model[number], *self.earlier[number]), f"sector {number}"
        self.model = found
        self.earlier.clear()
        if not dies:
            await trio.sleep(self.random.choice((0.1, 2)))
            await self.sim.kill(old.name)
        require_same(await _sectors(self.disk), self.model, "the disk after a takeover")

    async def _import(self):
        """Its writer may die at any point. The disk is then the old one or the image, whole."""
        await self._flush()
        (client,), image, done = self.clients, [ZEROS] * SECTORS, False
        patience_s = self.random.choice((1000, self.random.random() / 20))
        with trio.move_on_after(patience_s), contextlib.suppress(TryAgain):  # Too many dead images.
            handle = await self.disk.begin_image()
            for first, count in [self._range() for _ in range(8)]:
                image[first : first + count] = new = [self.random.randbytes(SECTOR)] * count
                await handle.write(START + first * SECTOR, b"".join(new))
            await self.disk.replace_with(handle)
            client.fs.release(handle)
            done = True
        if not done:
            await self.sim.kill(client.name)
            await self.take_over()
        found = await _sectors(self.disk)
        if done or found != self.model:
            require_same(found, image, "the disk after an import")
        self.model = found


async def _sectors(disk, first=0, count=SECTORS):
    data = await read(disk, START + first * SECTOR, count * SECTOR)
    return [data[at : at + SECTOR] for at in range(0, len(data), SECTOR)]


async def chaos(sim, length_s):
    shards = (sim.layout.data_shards, sim.layout.parity_shards)
    await sim.admin.call(CreateVolume("vm", sim.layout.copies, 8 * MIB, 0, 0, *shards, block=True))
    await (guest := Guest(sim)).take_over()
    nemesis = Nemesis(sim, guest.clients)
    faults = ((nemesis.outage, 8), (nemesis.damage, 8))
    await repeat_in_bursts(sim, length_s, (guest.step, 0.2), *faults)
    await sim.restart("meta", *sim.nodes)
    await guest.verify()
    await nemesis.await_health()
    assert await sim.fsck() == []


@pytest.mark.parametrize("seed", range(max(3, SEEDS // 50)), ids="seed-{}".format)
def test_a_disk_keeps_what_was_flushed_and_an_import_is_whole(seed):
    shape = SHAPES[(seed * 2) % len(SHAPES)]
    simulate(partial(chaos, length_s=20), f"seed {seed}", repair_after_s=6, **shape)
