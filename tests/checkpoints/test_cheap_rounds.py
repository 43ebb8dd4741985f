"""What a round asks of the server: little for each rank, and nothing for each pair of them."""

from collections import Counter

import pytest
import trio

from nvstore.api.writing import NewFile
from nvstore.base.errors import AccessDenied, CheckpointAborted, QuotaExceeded
from nvstore.fs import lease
from nvstore.protocol import codec
from nvstore.protocol.checkpoints import Deliver, Join, Member, Progress, Terms
from nvstore.protocol.files import Rename, SetAttr
from nvstore.protocol.frames import HEADER_BYTES, FrameKind, unpack_header
from nvstore.protocol.leases import OpenLease, Renew, Renewed
from nvstore.protocol.limits import staging_name
from nvstore.protocol.operating import Drain
from nvstore.protocol.packs import PackedFile
from nvstore.protocol.volumes import CreateVolume
from nvstore_daemon.meta.committer import Committer
from tests.simulation.network import Fault
from tests.simulation.ranks import LibraryRank
from tests.simulation.runner import simulated


def count_requests(sim, client):
    counts = Counter()

    def note(message):
        asked = (message.client, message.server, message.is_reply) == (client.name, "meta", False)
        if asked and message.request.__name__ not in ("Renew", "GetDeviceMap"):
            counts[message.request.__name__] += 1

    sim.network.meddlers.append(note)
    return counts


def record_recalls(sim):
    recalled = []

    def note(message):
        if message.request is Renew and message.is_reply:
            recalled.extend(codec.decode(Renewed, message.frame[HEADER_BYTES:]).recalled)

    sim.network.meddlers.append(note)
    return recalled


async def library_ranks(sim, count, world_size=None, path="run/step", **terms):
    clients = [await sim.client() for _ in range(count)]
    return [
        await LibraryRank(client, path, number, world_size or count, **terms).join()
        for number, client in enumerate(clients)
    ]


async def together(*functions):
    async with trio.open_nursery() as nursery:
        for function in functions:
            nursery.start_soon(function)


async def published(sim, path="run/step"):
    client = await sim.client()
    return await client.files((await client.stat(path)).inode)


@simulated
async def test_a_library_rank_joins_delivers_and_watches(sim):
    clients = [await sim.client() for _ in range(2)]
    counts = count_requests(sim, clients[0])
    ranks = [await LibraryRank(c, "new/run/step", n, 2).join() for n, c in enumerate(clients)]
    files = {f"{number}{name}": name.encode() * 100 for number in range(2) for name in "abc"}
    for name, data in files.items():
        await ranks[int(name[0])].write(name, data)
    await together(*(rank.vote for rank in ranks))
    await trio.sleep(5)
    assert counts == {"Join": 1, "Deliver": 1, "Watch": 1}
    assert await published(sim, "new/run/step") == files
    await (await sim.client()).remove("0a", (await clients[0].stat("new/run/step")).inode)
    await sim.await_collection()


@simulated
async def test_joins_and_votes_that_come_thinly_share_transactions(sim, monkeypatch):
    clients = [await sim.client() for _ in range(24)]
    commits = []

    def transact(committer, batch, transact=Committer._transact):
        commits.append(any(work.writes for work in batch))
        transact(committer, batch)

    async def save(number):
        await trio.sleep(number * 0.003)
        rank = await LibraryRank(clients[number], "step", number, len(clients)).join()
        await rank.write(f"rank{number}", b"state")
        await trio.sleep(number * 0.003)
        await rank.vote()

    monkeypatch.setattr(Committer, "_transact", transact)
    await together(*(lambda number=number: save(number) for number in range(len(clients))))
    assert sum(commits) < len(clients)


@pytest.mark.parametrize("looker", ["rank", "mount", "rank of the last release"])
@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_whoever_looks_into_staging_waits_for_a_silent_holder(sim, looker, restart):
    holder, peer = await library_ranks(sim, 2, world_size=3)
    other = await sim.client(mount=looker == "mount")
    parent = (await other.stat("run")).inode
    await holder.write("kept", b"back")

    async def look():
        if looker == "rank":
            return await peer.files()
        if looker == "mount":
            top = await other.lookup(staging_name(holder.round).decode(), parent)
            return await other.files(top.inode)
        join = Join(parent, b"step", Terms("job", 3), (Member(2, 1),), 0o755, 0, 0)
        return await other.files((await other.call(join)).round)

    with sim.network.cut(holder.client.name):
        if restart:
            await sim.restart("meta")
        found = sim.background(look)
        await trio.sleep(3)
        assert not found.settled
    assert await found.get() == {"kept": b"back"}
    await holder.write("later", b"at once")
    assert await other.read("later", holder.round) == b"at once"


@simulated
async def test_a_dead_holder_ends_the_wait_with_its_round(sim):
    holder, peer = await library_ranks(sim, 2)
    await holder.write("kept", b"back")
    await sim.kill(holder.client.name)
    assert await peer.files() == {}
    with pytest.raises(CheckpointAborted, match=r"rank 0 .* died"):
        await peer.vote()


@pytest.mark.parametrize("size", [10, 300_000])
@simulated
async def test_of_two_files_of_one_name_the_later_stays_whoever_votes_last(sim, size):
    first, second = await library_ranks(sim, 2)
    await first.write("shared", b"placeholder")
    await second.write("shared", final := bytes(size))
    voted = sim.background(second.vote)
    await trio.sleep(1)
    await first.vote()
    await voted.get()
    assert await published(sim) == {"shared": final}
    await sim.await_collection()


@pytest.mark.parametrize("dated", ["earlier", "later"])
@simulated
async def test_a_time_that_a_file_is_given_does_not_decide_which_stays(sim, dated):
    ranks = await library_ranks(sim, 2)
    for rank, (which, time_ns) in zip(ranks, [("earlier", 1 << 62), ("later", 1)], strict=True):
        file = NewFile("shared", which.encode(), times_ns=(time_ns, time_ns))
        await rank.write_many([file if which == dated else (file.path, file.buffer)])
    await together(*(rank.vote for rank in ranks))
    assert await published(sim) == {"shared": b"later"}


@pytest.mark.parametrize("fault", ["reply lost", "repeated", "server restarts", "device drains"])
@simulated(nodes=4)
async def test_a_delivery_survives(sim, fault):
    (rank,) = await library_ranks(sim, 1)
    await rank.write("state", b"state")
    fate = {"reply lost": Fault.DROP, "repeated": Fault.REPEAT}.get(fault, 2.0)
    sent, sends = sim.network.once(Deliver, fate, reply=fate is Fault.DROP), []
    sim.network.meddlers.insert(0, lambda message: sends.append(message))
    voted = sim.background(rank.vote)
    await sent.wait()
    if fault == "server restarts":
        await sim.restart("meta", down_s=1)
    if fault == "device drains":
        frame = next(one.frame for one in sends if one.request is Deliver)
        device = codec.decode(Deliver, frame[HEADER_BYTES:]).extents[0].copies[0].device
        await sim.admin.call(Drain(devices=(device,)))
    await voted.get()
    assert await published(sim) == {"state": b"state"}
    await sim.await_collection()


@simulated
async def test_a_refused_file_aborts_the_round_in_the_name_of_the_rank_that_wrote_it(sim):
    await sim.admin.call(CreateVolume("small", 2, 100_000))
    client = await sim.client("small")
    ranks = [await LibraryRank(client, "step", number, 2).join() for number in range(2)]
    await ranks[0].write("fits", bytes(60_000))
    await ranks[1].write("does not", bytes(60_000))
    for vote in [sim.background(rank.vote) for rank in ranks]:
        with pytest.raises(CheckpointAborted, match=r"rank 1 .* 'does not': .* quota"):
            await vote.get()
    with pytest.raises(QuotaExceeded):
        await ranks[1].write("more", b"")


@simulated
async def test_a_token_s_user_joins_and_delivers_only_where_it_may_write(sim):
    admin = await sim.client()
    await admin.call(SetAttr(await admin.mkdir("open"), mode=0o777))
    await admin.mkdir("closed")
    user = await sim.client(token=await sim.new_token(uid=1000, gids=(1000,)))
    for path in ("step", "closed/step", "closed/new/step"):
        with pytest.raises(AccessDenied):
            await LibraryRank(user, path, 0, 1).join()
    theirs = await admin.join("step", 0, 1)
    with pytest.raises(AccessDenied):
        empty = PackedFile(b"planted", 0, 0, 0)
        await user.call(Deliver(theirs.round.id, 0, 0, 0, (), (empty,), (), 0))
    rank = await LibraryRank(user, "open/new/step", 0, 1).join()
    await rank.write("in/state", b"state")
    await rank.vote()
    for path in ("open/new", "open/new/step/in", "open/new/step/in/state"):
        assert (await admin.stat(path)).uid == 1000


@simulated
async def test_a_mount_speaks_once_for_all_of_its_ranks(sim):
    mount = await sim.client(mount=True)

    async def save(name, number):
        await trio.sleep(number * 0.01)
        member = await mount.join(name, number, 8, attempt=name)
        top = await mount.lookup(staging_name(member.round.id).decode())
        await trio.sleep(number * 0.1)
        await mount.write(f"rank{number}", b"state", at=top.inode)
        await mount.vote(member)

    await together(*(lambda number=number: save("first", number) for number in range(8)))
    await trio.sleep(1)
    counts = count_requests(sim, mount)
    await together(*(lambda number=number: save("second", number) for number in range(8)))
    del counts["Progress"]
    once = dict.fromkeys(("Join", "Watch", "Vote", "Delegate", "GiveBack"), 1)
    assert counts == once | {"Lookup": 2, "ApplyChanges": 8}


@simulated
async def test_a_name_in_staging_recalls_nobody_and_is_seen_at_once(sim):
    mounts = [await sim.client(mount=True) for _ in range(3)]
    members = [await mount.join("step", number, 3) for number, mount in enumerate(mounts)]
    top, name = members[0].round.id, staging_name(members[0].round.id).decode()
    inner = await mounts[0].mkdir("inner", top)
    for mount in mounts:
        assert (await mount.lookup(name)).inode == top
        assert (await mount.lookup("inner", top)).size == 0
        assert await mount.names(inner) == []
    recalled = record_recalls(sim)
    for writer, reader in zip(mounts, mounts[1:] + mounts[:1], strict=True):
        for at in (top, inner):
            assert await reader.lookup(writer.name, at) is None
            await writer.write("temporary", b"state", at=at)
            assert await reader.lookup("temporary", at)
            await writer.fs.rename(Rename(at, b"temporary", at, writer.name.encode()))
            assert await reader.lookup("temporary", at) is None
            assert (await reader.lookup(writer.name, at)).size == 5
    await mounts[0].mkdir("empty", inner)
    assert top not in recalled
    assert recalled.count(inner) == 2  # From each of the others, when its maker is delegated it.
    counts = count_requests(sim, mounts[1])
    assert await mounts[1].lookup(name) and not counts
    await mounts[0].call(SetAttr(inner, mode=0o700))
    assert (await mounts[1].fs.metadata.attr(inner)).mode & 0o777 == 0o700
    await mounts[0].mkdir("last", inner)

    await together(*(lambda m=m, r=r: m.vote(r) for m, r in zip(mounts, members, strict=True)))
    for mount in mounts:
        assert await mount.lookup(name) is None
        for inode, path, counted in ((top, "step", (4, 3)), (inner, "step/inner", (5, 4))):
            cached = await mount.fs.metadata.attr(inode)
            assert (cached.size, cached.links) == counted
            assert cached == await mount.stat(path)
    assert await mounts[1].lookup("inner", top)
    counts.clear()
    assert await mounts[1].lookup("inner", top) and not counts


@simulated
async def test_a_mount_of_the_last_release_is_still_recalled_for_each_name(sim, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lease, "OpenLease", lambda *a, heeds_staging, **k: OpenLease(*a, **k))
        old = await sim.client(mount=True)
    new = await sim.client(mount=True)
    top = (await new.join("step", 0, 2)).round.id
    for name in "abc":
        assert await old.lookup(name, top) is None
        assert old.fs.metadata.known_child(top, name.encode()) == 0
        await new.write(name, b"state", at=top)
        assert await old.lookup(name, top)


@simulated
async def test_a_rank_of_a_huge_round_reports_seldom_and_waits_in_silence(sim):
    (rank,) = await library_ranks(sim, 1, world_size=24576, timeout_s=300)
    reports, signs = sim.network.record(Progress), []

    def note(sender, receiver, data):
        if (sender, receiver, len(data)) == ("meta", rank.client.name, HEADER_BYTES):
            signs.append(unpack_header(data).kind == FrameKind.WORKING)

    sim.network.taps.append(note)
    for second in range(100):
        await rank.write(f"part{second}", b"state")
        await trio.sleep(1)
    assert (len(reports), sum(signs)) == (1, 0)
    with pytest.raises(CheckpointAborted, match="ranks 1-24575 did not join") as aborted:
        await rank.vote()
    assert aborted.value.ranks == tuple(range(1, 1025))
