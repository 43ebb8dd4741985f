"""Rounds in which rank 0 holds the only lease, and lends keys to the others."""

import itertools
import re
from collections import Counter
from dataclasses import replace

import pytest
import trio

from nvstore.base.errors import AccessDenied, CheckpointAborted, Error, InvalidArgument
from nvstore.base.units import KIB, MIB
from nvstore.extents import dealing, devices
from nvstore.fs import coordinator
from nvstore.protocol import grants
from nvstore.protocol.checkpoints import Join, Member, RankRecord, Terms
from nvstore.protocol.coordinated import (
    AbortAsRank,
    GetBorrowedMap,
    ListRanks,
    RecordRanks,
    ReportRank,
    Roster,
)
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.operating import Drain, Retire
from nvstore.protocol.volumes import UpdateVolume
from nvstore_daemon.storage import monitoring
from tests import stored
from tests.simulation.cluster import VOLUME
from tests.simulation.jobs import Job
from tests.simulation.runner import simulated


def requests_to_meta(sim, hosts):
    seen = []

    def note(message):
        if message.server == "meta" and message.client in hosts and not message.is_reply:
            seen.append(message.request.__name__)

    sim.network.meddlers.append(note)
    return seen


async def await_the_end(sim):
    await sim.until(lambda: not sim.count("rounds WHERE ended_ns = 0"), 200)


async def require_whole(sim, job, attempt=None):
    """It is published and healthy, and nothing else is left on the devices."""
    await sim.await_collection()
    assert await job.published(await sim.client()) == job.files(attempt)
    assert await sim.fsck() == []


def monitor_node(job):
    return job.assignments[0].monitor[0].partition(":")[0]


async def the_other_ranks_never_reach_the_metadata_server(sim):
    job = await Job(sim, 5).launch()
    await job.plan()
    await job.write(0, 1, 2)
    await job.begin(3)
    await trio.sleep(15)  # Collection sees their keys again and again.
    await sim.restart(*sim.nodes)
    await trio.sleep(5)
    await job.write(3, 4)
    await job.commit()
    await job.vote()
    assert not any("meta" in sim.network.peers_of(host) for host in job.hosts[1:])
    assert sim.count("ranks") == 1
    shown = [(r.host, r.state, r.written_bytes) for r in (await job.show(job.client)).ranks]
    assert shown == [(host, "voted", len(job.state(n))) for n, host in enumerate(job.hosts)]
    await require_whole(sim, job)


test_copies_are_saved_by_one_client = simulated(the_other_ranks_never_reach_the_metadata_server)
test_shards_are_saved_by_one_client = simulated(nodes=4, layout="2+1")(
    the_other_ranks_never_reach_the_metadata_server
)


@simulated
async def test_a_coordinator_that_dies_at_any_message_leaves_one_whole_checkpoint(sim):
    job, observer, outcomes = await Job(sim, io_timeout_s=5).launch(), await sim.client(), []
    await job.save()
    good = job.attempt
    for last in itertools.count():
        messages, scope = itertools.count(), trio.CancelScope()

        def die(message, last=last, messages=messages, scope=scope):
            ours = (message.client, message.server) == (job.hosts[0], "meta")
            if ours and next(messages) == last:
                trio.lowlevel.current_trio_token().run_sync_soon(job.pull_the_plug, 0)
                scope.cancel()

        sim.network.meddlers.append(die)
        with scope:
            await job.save()
        sim.network.meddlers.remove(die)
        if not scope.cancel_called:
            break
        await job.kill()
        await await_the_end(sim)
        found = await job.published(observer)
        outcomes.append(found == job.files())
        good = job.attempt if outcomes[-1] else good
        assert found == job.files(good)
        await job.launch()
    assert outcomes.count(False) > 8
    assert outcomes[-1]
    await sim.until(lambda: sim.count("leases") == 3, 200)
    await require_whole(sim, job)


@simulated
async def test_a_rank_that_writes_after_the_abort_changes_nothing_and_leaves_nothing(sim):
    job = await Job(sim, 4).launch()
    await job.save()
    await job.plan()
    await job.write(0, 2)
    told, deaf = await job.begin(1), await job.begin(3)
    deaf.stop()
    job.client.fs.rounds.abort(job.coordinator.member, "gave up")
    await trio.sleep(3)
    with pytest.raises(CheckpointAborted, match=r"rank 0 on .* gave up"):
        await told.write([(0, b"late")])
    before = sim.stored_keys()
    await job.write(3)
    assert sim.stored_keys() > before
    stale = job.receipts[3]

    await job.plan()
    await job.write()
    own, job.receipts[3] = job.receipts[3], stale
    with pytest.raises(InvalidArgument, match="each of its own ranks"):
        await job.commit()
    job.receipts[3] = replace(own, file=stale.file)  # The server knows that its keys are closed.
    with pytest.raises(InvalidArgument, match="has not reserved"):
        await job.commit()
    job.client.fs.rounds.abort(job.coordinator.member, "gave up")
    await require_whole(sim, job, attempt=1)


@pytest.mark.parametrize("written", [False, True], ids=["before writing", "after writing"])
@pytest.mark.parametrize("fate", ["lost", "drained"])
@simulated(nodes=4)
async def test_a_device_that_goes_between_the_plan_and_the_commit_is_got_round(sim, fate, written):
    job = await Job(sim, token=await sim.new_token()).launch()
    await trio.sleep(2)
    await job.plan()
    await job.write(*([] if written else [0]))
    first = job.receipts[0].file.contents.extents[0].copies[0].device
    device = job.receipts[1].file.contents.runs[0].devices[0] if written else first
    node = next(one.node for one in (await sim.devices()).values() if one.id == device)
    if fate == "drained":
        await sim.operate(Drain((device,)))
    else:
        await sim.kill(node)
        del sim.disks[node]
        await trio.sleep(15)
        await sim.operate(Retire((device,)))
    if not written:
        await job.write(1, 2)
    await sim.restart("meta", down_s=2)
    await trio.sleep(10)
    await job.commit()
    assert device not in {holder for _, holder in stored.copies(sim.query)}
    await job.vote()
    assert not (await sim.status()).degraded_extents
    await require_whole(sim, job)


@simulated(nodes=4)
async def test_bytes_that_cannot_be_mended_are_not_published(sim):
    job = await Job(sim, io_timeout_s=5).launch()
    await job.plan()
    await job.write()
    gone = job.receipts[1].file.contents.runs[0].devices[:2]
    await sim.kill(*(node for node, one in (await sim.devices()).items() if one.id in gone))
    await trio.sleep(15)
    await sim.operate(Retire(gone))
    with pytest.raises(Error, match=f"device {gone[0]:016x}"):
        await job.commit()
    assert await job.published(job.client) is None


@simulated
async def test_shared_bytes_survive_the_removal_of_their_file_during_the_save(sim):
    job, old = await Job(sim).launch(), sim.random.randbytes(20 * KIB)
    await job.client.write("old", old)
    source = await job.client.stat("old")
    await job.plan()
    await job.coordinator.hold([source])
    await (await sim.client()).remove("old")
    await trio.sleep(30)
    await job.write(0, 2)
    own = await job.begin(1)
    await own.write([(0, b"new")])
    job.receipts[1] = await own.finish(b"rank1", 3 + 9 * KIB, [(KIB, 3, 9 * KIB)])
    await job.commit({1: source.inode})
    await job.vote()
    await sim.await_collection()
    assert not sim.count("holds")
    assert await job.client.read("latest/rank1") == b"new" + old[KIB : 10 * KIB]


@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize("done", [False, True], ids=["writing", "waiting"])
@simulated
async def test_the_first_rank_to_die_is_blamed_though_the_launcher_kills_all(
    sim, victim, done, monkeypatch
):
    monkeypatch.setattr(coordinator, "_RANKS_FOR_A_MONITOR", 2)
    job = await Job(sim).launch()
    await job.plan()
    for rank in range(3):
        await (job.write(rank) if done or rank != victim else job.begin(rank))
    await trio.sleep(3)
    job.pull_the_plug(victim)
    await job.kill()
    await await_the_end(sim)
    await trio.sleep(1)
    await sim.restart("meta", *sim.nodes)  # The record no longer needs the monitors.
    record = await job.show(await sim.client())
    assert record.outcome.at_fault == (victim,)
    assert re.match(rf"rank {victim} on \S+ died", record.outcome.reason)
    assert [one.state == "failed" for one in record.ranks] == [n == victim for n in range(3)]


@simulated
async def test_a_host_that_falls_silent_is_blamed_for_the_coordinator_s_giving_up(sim):
    job = await Job(sim).launch()
    await job.plan()
    await job.write(0, 2)
    await job.begin(1)
    with sim.network.cut(job.hosts[1]):
        await trio.sleep(20)
        job.client.fs.rounds.abort(job.coordinator.member, "gave up")
        outcome = await job.coordinator.member.round.outcome.get()
    assert outcome.at_fault == (1,)
    assert outcome.reason.endswith(
        f"; then rank 0 on {sim.query('SELECT host FROM ranks')[0][0]} gave up"
    )


@simulated
async def test_a_straggler_is_shown_while_it_writes_and_named_at_the_deadline(sim):
    job = await Job(sim, 4).launch()
    await job.plan(timeout_s=15)
    await job.write(0, 2)
    await (await job.begin(1)).write([(0, bytes(KIB))])
    await trio.sleep(10)
    shown = [(one.rank, one.state, one.written_bytes) for one in (await job.show(job.client)).ranks]
    assert shown == [(0, "voted", 3 * KIB), (1, "writing", KIB), (2, "voted", 0)]
    outcome = await job.coordinator.member.round.outcome.get()
    assert outcome.reason.endswith("passed: rank 3 did not join; rank 1 did not finish")
    assert outcome.at_fault == (1, 3)


@simulated
async def test_ranks_that_all_fail_tell_the_server_once(sim):
    job = await Job(sim, 6).launch()
    await job.plan()
    asked = requests_to_meta(sim, job.hosts[1:])
    async with trio.open_nursery() as nursery:
        for own in [await job.begin(rank) for rank in range(1, 6)]:
            nursery.start_soon(own.fail, "failed: the pool is full")
    assert asked == ["AbortAsRank"]
    outcome = (await job.show(job.client)).outcome
    (rank,) = outcome.at_fault
    assert outcome.reason == f"rank {rank} on {job.hosts[rank]} failed: the pool is full"


@simulated(nodes=4)
async def test_a_monitor_that_is_cut_off_neither_ends_a_round_nor_hides_a_failure(sim):
    job = await Job(sim).launch()
    await job.plan()
    await job.begin(1)
    with sim.network.cut(monitor_node(job)):
        await trio.sleep(8)
        await job.write()
        await job.commit()
        await job.vote()
    await trio.sleep(3)
    await job.plan()
    with sim.network.cut(monitor_node(job)):
        await (await job.begin(2)).fail("failed")
        assert (await job.show(job.client)).outcome.at_fault == (2,)
    assert await job.published(job.client) == job.files(1)


@simulated
async def test_a_token_s_ranks_outlast_their_grant_and_keep_to_the_volume_s_limit(sim, monkeypatch):
    monkeypatch.setattr(grants, "LIFE_S", 100)
    monkeypatch.setattr(devices, "_BORROWED_GRANT_S", 15)
    await sim.admin.call(UpdateVolume(VOLUME, bytes_per_s=MIB))
    job = await Job(sim, 4, token=await sim.new_token()).launch()
    await trio.sleep(2)
    job.extent_bytes = MIB
    await job.plan()
    await job.write(0, 2)
    await job.begin(1)
    asked = requests_to_meta(sim, job.hosts[1:])
    await trio.sleep(grants.LIFE_S + 5)
    started = trio.current_time()
    await job.write(1, 3)
    assert trio.current_time() - started > 4  # Together they write 5 MiB.
    await job.commit()
    await job.vote()
    assert set(asked) == {"GetBorrowedMap", "DrawBorrowed"}
    assert await job.published(job.client) == job.files()


@simulated
async def test_another_token_can_do_nothing_in_the_coordinator_s_name(sim):
    job, stranger = await Job(sim, token=await sim.new_token()).launch(), await sim.new_token()
    await trio.sleep(2)
    await job.plan()
    lease, round_id = job.assignments[0].loan.lease, job.assignments[0].round
    for request in (GetBorrowedMap(lease, 0), AbortAsRank(lease, round_id, 1, "host", "failed")):
        with pytest.raises(AccessDenied):
            await sim.channel(stranger).call(request)
    record, grant = RankRecord(1, "host", "failed", 0, 0, 0), job.client.fs.devices.map.grant
    for request in (ReportRank(lease, round_id, record, True, grant), ListRanks(lease, round_id)):
        with pytest.raises(AccessDenied):
            await sim.channel(stranger, monitor_node(job)).call(request)
    other = await sim.client(token=stranger)
    with pytest.raises(InvalidArgument, match="does not coordinate"):
        await other.call(RecordRanks(round_id, Roster((), b"")))
    with pytest.raises(InvalidArgument, match="disagree"):
        await other.call(Join(ROOT_INODE, b"latest", Terms("1", 3), (Member(1, 1),), 0o755, 0, 0))


@simulated(nodes=8)
async def test_ranks_of_a_large_job_get_parts_of_the_map_and_the_rest_if_they_need_it(
    sim, monkeypatch
):
    monkeypatch.setattr(dealing, "_MOST_IN_A_WHOLE_MAP", 0)
    monkeypatch.setattr(dealing, "_DEVICES_IN_A_HAND", 0)
    monkeypatch.setattr(dealing, "_LEAST_LANES_IN_A_HAND", 1)
    await trio.sleep(1)  # Until the map has the last device.
    job = await Job(sim, 17).launch()
    asked = requests_to_meta(sim, job.hosts[1:])
    await job.save()
    runs = [run for receipt in job.receipts for run in receipt.file.contents.runs]
    assert {len(set(run.devices)) for run in runs} == {2}
    uses = Counter(device for run in runs for device in set(run.devices))
    assert (len(uses), asked) == (8, [])

    await job.plan()
    known = (await job.begin(1))._borrower.devices.map.devices
    await sim.kill(known[0].node)
    await job.write(1)
    assert set(asked) == {"GetBorrowedMap"}
    await job.write(0, *range(2, 17))
    await job.commit()
    await job.vote()
    assert await job.published(job.client) == job.files()


@simulated
async def test_a_monitor_forgets_the_oldest_rounds_and_refuses_nonsense(sim, monkeypatch):
    monkeypatch.setattr(monitoring, "MAX_RANKS", 10)
    monitor, record = sim.channel(node="node1"), RankRecord(0, "host", "writing", 0, 0, 0)
    for round_id, rank in itertools.product(range(5), range(3)):
        await monitor.call(ReportRank(1, round_id, replace(record, rank=rank), False))
    kept = [len((await monitor.call(ListRanks(1, number))).ranks) for number in range(5)]
    assert kept == [0, 0, 0, 3, 3]
    for change in ({"rank": -1}, {"state": "asleep"}, {"written_bytes": -1}, {"ended_ns": 1 << 63}):
        with pytest.raises(InvalidArgument):
            await monitor.call(ReportRank(1, 1, replace(record, **change), False))
