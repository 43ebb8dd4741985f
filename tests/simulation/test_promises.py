"""The six promises under random faults.

NVSTORE_SEEDS=1000 runs that many seeds, and `-k 'seed-17]'` then replays one.
"""

import os
from random import Random

import pytest
import trio

from nvstore.base.checksum import block_checksums
from nvstore.extents import get
from nvstore_daemon.meta import clients
from nvstore_daemon.meta.db import leases
from nvstore_daemon.meta.ops import once
from nvstore_daemon.storage.index import Index
from tests.simulation.nemesis import Nemesis
from tests.simulation.runner import simulate
from tests.simulation.workloads import Files, Ledger, Training

SEEDS = int(os.environ.get("NVSTORE_SEEDS", 24))
LENGTH_S = 20
SHAPES = (
    {"nodes": 3, "layout": "2"},
    {"nodes": 4, "layout": "2", "racks": 2},
    {"nodes": 4, "layout": "3"},
    {"nodes": 4, "layout": "2+1"},
    {"nodes": 6, "layout": "4+2", "racks": 3},
)


async def chaos(sim):
    mounts = [await sim.client(mount=True) for _ in range(2)]
    workloads = [kind(sim, mounts) for kind in (Files, Ledger, Training)]
    for workload in workloads:
        await workload.set_up()
    nemesis, until = Nemesis(sim, mounts), trio.current_time() + LENGTH_S

    async def repeat(act, rest_s):
        random = Random(sim.random.random())
        while trio.current_time() < until:
            await trio.sleep(random.expovariate(1 / rest_s) * random.choice((0.05, 1)))
            await act()

    with trio.fail_after(1000):
        async with trio.open_nursery() as nursery:
            for workload, rest_s in zip(workloads, (0.4, 1.5, 3), strict=True):
                nursery.start_soon(repeat, workload.step, rest_s)
            for fault, rest_s in ((nemesis.outage, 6), (nemesis.outage, 12), (nemesis.damage, 8)):
                nursery.start_soon(repeat, fault, rest_s)
    await sim.restart("meta", *sim.nodes)
    for workload in workloads:
        await workload.verify()
    await nemesis.await_health()
    assert await sim.fsck() == []
    return nemesis.history, sim.query("SELECT * FROM copies"), trio.current_time()


def run(seed):
    shape = SHAPES[seed % len(SHAPES)]
    return simulate(chaos, f"seed {seed}", repair_after_s=6, scrub_every_s=40, **shape)


@pytest.mark.parametrize("seed", range(SEEDS), ids="seed-{}".format)
def test_the_promises_hold(seed):
    run(seed)


def test_a_seed_replays_exactly():
    assert run(1) == run(1) != run(1 + len(SHAPES))


def acknowledge_before_flushing(patch):
    def write(index, change, write=Index.write):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(index._disk, "flush", lambda: None)
            write(index, change)

    patch.setattr(Index, "write", write)


def trust_what_is_read(patch):
    class Anything:
        def __eq__(self, other):
            return True

    assert get.block_checksums is block_checksums
    patch.setattr(get, "block_checksums", lambda *_: Anything())


def answer_before_recalling(patch):
    patch.setattr(clients.Recall, "wait", lambda _: trio.lowlevel.checkpoint())


def forget_outcomes(patch):
    def nothing_stored(db, sql, lease, sequence):
        db.run("DELETE FROM outcomes WHERE lease = ? AND sequence = ?", lease, sequence)

    patch.setattr(once, "one", nothing_stored)


def collect_reserved_keys(patch):
    patch.setattr(leases.Reservations, "is_open", lambda *_: False)


@pytest.mark.parametrize(
    "remove_rule",
    [
        acknowledge_before_flushing,
        trust_what_is_read,
        answer_before_recalling,
        forget_outcomes,
        collect_reserved_keys,
    ],
)
def test_the_simulation_catches_a_missing_rule(remove_rule, monkeypatch):
    remove_rule(monkeypatch)
    with pytest.raises((AssertionError, OSError, ExceptionGroup)) as caught:
        for seed in range(60):
            run(seed)
    print(f"seed {seed}: {caught.value!r:.300}")
    monkeypatch.undo()
    run(seed)
