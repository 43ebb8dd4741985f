"""The six promises under random faults.

NVSTORE_SEEDS=1000 runs that many seeds, and `-k 'seed-17]'` then replays one. The first seeds are
shorter, which keeps the default suite quick.
"""

import os
import threading
from functools import partial

import pytest
import trio

from nvstore.base.checksum import block_checksums
from nvstore.extents import get
from nvstore.protocol.operating import BackUpToDevices, ClearAlarm
from nvstore_daemon.meta import clients
from nvstore_daemon.meta.db import leases, outcomes
from nvstore_daemon.meta.db.sqlite import SqliteDatabase
from nvstore_daemon.storage.index import Index
from tests.simulation.delegations import Races, Unpacking
from tests.simulation.jobs import CoordinatedTraining
from tests.simulation.nemesis import Nemesis
from tests.simulation.ranks import SmallFiles
from tests.simulation.runner import repeat_in_bursts, simulate
from tests.simulation.workloads import Files, Ledger, Training

SEEDS = int(os.environ.get("NVSTORE_SEEDS", 15))
SHAPES = (
    {"nodes": 3, "layout": "2"},
    {"nodes": 4, "layout": "2", "racks": 2},
    {"nodes": 4, "layout": "3"},
    {"nodes": 4, "layout": "2+1"},
    {"nodes": 6, "layout": "4+2", "racks": 3},
)


async def chaos(sim, length_s, favourite):
    mounts = [
        await sim.client(mount=True, writeback=way and not favourite) for way in (False, True)
    ]
    rests_s = {Files: 0.4, Ledger: 1.5, Training: 3}
    if not favourite:  # The hunts for a missing rule are quicker without it.
        rests_s |= {CoordinatedTraining: 3, SmallFiles: 3, Races: 2, Unpacking: 3}
    workloads = [kind(sim, mounts) for kind in rests_s]
    for workload in workloads:
        await workload.set_up()
    nemesis = Nemesis(sim, mounts, favourite)
    steps = zip([workload.step for workload in workloads], rests_s.values(), strict=True)
    faults = ((nemesis.outage, 6), (nemesis.outage, 12), (nemesis.damage, 8))
    await repeat_in_bursts(sim, length_s, *steps, *faults)
    await sim.restart("meta", *sim.nodes)
    for workload in workloads:
        await workload.verify()
    await nemesis.await_health()
    assert await sim.fsck() == []
    if sim.config.upkeep.backup_to_devices:
        await lose_the_database(sim, workloads)
    return nemesis.history, sim.query("SELECT * FROM copies"), trio.current_time()


async def lose_the_database(sim, workloads):
    await sim.operate(BackUpToDevices())
    await sim.kill("meta")
    await sim.restore_from_devices()
    await sim.start("meta")
    await sim.operate(ClearAlarm())
    for workload in workloads:
        await workload.verify()
    assert await sim.fsck() == []


def run(seed, favourite=""):
    shape = SHAPES[seed % len(SHAPES)] | {"backup_to_devices": seed % 3 == 2, "backup_every_s": 4}
    if not favourite:
        shape |= {"joined": (0, 6, 0, 2)[seed % 4], "encrypt": seed % 8 in (2, 5)}
    scenario = partial(chaos, length_s=min(5 + seed / 4, 20), favourite=favourite)
    return simulate(scenario, f"seed {seed}", repair_after_s=6, scrub_every_s=40, **shape)


@pytest.mark.parametrize("seed", range(SEEDS), ids="seed-{}".format)
def test_the_promises_hold(seed):
    run(seed)


def test_a_seed_replays_exactly_whatever_other_threads_do():
    done = threading.Event()

    async def tick():
        while not done.is_set():
            await trio.sleep(0.01)

    alone = run(0)
    threading.Thread(target=trio.run, args=(tick,)).start()
    try:
        assert alone == run(0) != run(len(SHAPES))
    finally:
        done.set()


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

    def run(db, sql, *parameters, run=SqliteDatabase.run):
        # A rollback brings the row back, and the clash would give the game away.
        sql = sql.replace("INSERT INTO outcomes", "REPLACE INTO outcomes")
        return run(db, sql, *parameters)

    patch.setattr(outcomes, "one", nothing_stored)
    patch.setattr(SqliteDatabase, "run", run)


def collect_reserved_keys(patch):
    patch.setattr(leases.Reservations, "is_open", lambda *_: False)


@pytest.mark.parametrize(
    ("remove_rule", "fault"),
    [
        (acknowledge_before_flushing, "blackout"),
        (trust_what_is_read, "rot"),
        (answer_before_recalling, "partition"),
        (forget_outcomes, "bad_network"),
        (collect_reserved_keys, "bad_network"),
    ],
)
def test_the_simulation_catches_a_missing_rule(remove_rule, fault, monkeypatch):
    """Mixed faults catch each too, but take several times as many seeds."""
    remove_rule(monkeypatch)
    with pytest.raises((AssertionError, OSError, ExceptionGroup)) as caught:
        for seed in range(0, 200, len(SHAPES)):
            run(seed, fault)
    print(f"seed {seed}: {caught.value!r:.300}")
    monkeypatch.undo()
    run(seed, fault)
