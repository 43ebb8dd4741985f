"""What a mount does under a delegation, and what everybody else sees of it."""

import contextlib
import errno
import stat
from dataclasses import replace
from random import Random

import pytest
import trio

from nvstore.base.errors import Error, InvalidArgument, NotFound, QuotaExceeded
from nvstore.base.units import KIB, MIB
from nvstore.protocol import acls
from nvstore.protocol.delegation import ApplyChanges, Change, ChangeKind, Delegate
from nvstore.protocol.files import (
    NOW_NS,
    Commit,
    Create,
    GetAttr,
    Link,
    Remove,
    Rename,
    SetAcl,
    SetAttr,
)
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.locks import Lock, LockMode
from nvstore.protocol.removal import RemoveTree
from nvstore.protocol.slices import APPEND
from nvstore.protocol.tables import ListFiles
from nvstore.protocol.volumes import CreateSnapshot, CreateVolume, RestoreSnapshot
from nvstore_daemon.meta import server
from tests.simulation.cluster import VOLUME
from tests.simulation.runner import simulated
from tests.simulation.workloads import read_name


async def holder(sim, volume=VOLUME, **settings):
    """Return a `writeback` mount, and a directory `d` of which nothing waits yet."""
    mount = await sim.client(volume, mount=True, writeback=True, **settings)
    await trio.sleep(0.1)
    at = await mount.mkdir("d")
    await mount.fs.delegation.give_back()
    return mount, at


def stored(sim, name):
    return bool(sim.query("SELECT 1 FROM entries WHERE name = ?", name.encode()))


@simulated
async def test_by_default_a_file_is_one_commit_and_durable_when_closed(sim):
    mount = await sim.client(mount=True)
    at = await mount.mkdir("d")
    for number in range(8):
        await mount.put(f"first{number}", b"x", at)
    others = [sim.network.record(kind) for kind in (Create, SetAttr, Commit)]
    batches = sim.network.record(ApplyChanges)
    for number in range(20):
        handle = await mount.create(f"file{number}", at)
        await handle.write(0, b"contents")
        await mount.call(SetAttr(handle.file.inode, mode=0o600, mtime_ns=7))
        await handle.flush()
        assert stored(sim, f"file{number}")
        mount.fs.release(handle)
    await mount.mkdir("inner", at)
    await mount.remove("file0", at)
    assert stored(sim, "inner") and not stored(sim, "file0")
    assert (len(batches), others) == (21, [[], [], []])
    reader = await sim.client()
    attr = await reader.stat("d/file19")
    assert (attr.mode & 0o777, attr.mtime_ns) == (0o600, 7)
    assert await reader.read("d/file19") == b"contents"
    assert not sim.count("delegations")


@simulated
async def test_writeback_is_durable_within_half_a_second_and_then_gives_back(sim):
    mount, at = await holder(sim)
    batches = sim.network.record(ApplyChanges)
    for number in range(600):
        await mount.put(f"file{number}", b"x" * number, at)
    await mount.remove("file0", at)
    left_open = await mount.create("open", at)
    await left_open.write(0, b"so far")
    assert not stored(sim, "file599")
    await trio.sleep(0.5)
    assert stored(sim, "file599") and stored(sim, "open") and not stored(sim, "file0")
    assert len(batches) <= 6
    await trio.sleep(1.5)
    assert not sim.count("delegations")
    assert await (await sim.client()).read("d/open") == b"so far"


@pytest.mark.parametrize("barrier", ["file", "directory", "lock", "unmount", "server"])
@simulated
async def test_a_barrier_makes_all_before_it_durable(sim, barrier):
    mount, at = await holder(sim)
    inner = await mount.mkdir("inner", at)
    await mount.put("early", b"1", inner)
    handle = await mount.create("late", inner)
    await handle.write(0, b"2")
    assert not stored(sim, "inner")
    await {
        "file": handle.sync,
        "directory": mount.fs.sync_names,
        "lock": lambda: mount.fs.locks.set(handle.file, Lock(1, True, LockMode.EXCLUSIVE)),
        "unmount": mount.fs.settle_all,
        "server": lambda: mount.fs.rename(Rename(at, b"inner", ROOT_INODE, b"inner")),
    }[barrier]()
    assert all(stored(sim, name) for name in ("inner", "early", "late"))


async def _snapshot(sim, other, at, inode):
    await other.call(CreateSnapshot(VOLUME, "now"))
    return await (await sim.client(f"{VOLUME}@now")).files(at) == {"log": b"12", "new": b"n"}


async def _restore(sim, other, at, inode):
    await other.call(RestoreSnapshot(VOLUME, "before"))
    return await other.files(at) == {"log": b"1"}


async def _replace(sim, other, at, inode):
    await other.write_many({"new": b"theirs"}, at)
    return await other.files(at) == {"log": b"12", "new": b"theirs"}


async def _publish(sim, other, at, inode):
    await other.save("step", b"x", at=at)
    return await other.names(at) == ["log", "new", "step"]


async def _equal(found, expected):
    return await found == expected


async def _field(found, name, expected):
    reply = await found
    return getattr(reply.attrs[0] if hasattr(reply, "attrs") else reply, name) == expected


LOOKS = {
    "path": lambda sim, other, at, inode: _equal(other.read("d/new"), b"n"),
    "lookup": lambda sim, other, at, inode: _equal(read_name(other, "new", at), b"n"),
    "listing": lambda sim, other, at, inode: _equal(other.names(at), ["log", "new"]),
    "parent": lambda sim, other, at, inode: _field(other.lookup("d"), "size", 2),
    "inode": lambda sim, other, at, inode: _field(other.call(GetAttr(inode)), "size", 2),
    "other name": lambda sim, other, at, inode: _equal(read_name(other, "alias"), b"12"),
    "batch": lambda sim, other, at, inode: _equal(other.read_many(["d/new"]), [b"n"]),
    "batch by name": lambda sim, other, at, inode: _equal(other.read_many(["alias"]), [b"12"]),
    "walk": lambda sim, other, at, inode: _field(
        other.call(ListFiles(at, b"")), "names", (b"log", b"new")
    ),
    "tree removal": lambda sim, other, at, inode: _field(
        other.call(RemoveTree(ROOT_INODE, b"d", at, 0)), "removed", 3
    ),
    "snapshot": _snapshot,
    "restore": _restore,
    "pack": _replace,
    "checkpoint": _publish,
}


@pytest.mark.parametrize("look", LOOKS)
@simulated
async def test_every_way_of_looking_waits_for_the_holder(sim, look):
    mount, at = await holder(sim)
    inode = await mount.put("log", b"1", at)
    other = await sim.client(mount=look in ("lookup", "parent", "other name"))
    await other.call(Link(inode, ROOT_INODE, b"alias"))
    await other.call(CreateSnapshot(VOLUME, "before"))
    await trio.sleep(12)
    assert await read_name(other, "new", at) is None and await read_name(other, "alias") == b"1"
    await mount.lookup("log", at)
    await trio.sleep(0.1)
    await mount.put("log", b"2", at, APPEND)
    await mount.put("new", b"n", at)
    assert not stored(sim, "new")
    with sim.network.cut(mount.name):
        seen = sim.background(LOOKS[look], sim, other, at, inode)
        await trio.sleep(20)
        assert not seen.settled
    assert await seen.get()
    await mount.fs.sync_names()


@simulated
async def test_a_neighbour_is_not_held_up_by_a_silent_holder(sim):
    other = await sim.client()
    await other.write_many({f"file{number}": b"x" for number in range(20)})
    mount, at = await holder(sim)
    await mount.put("new", b"n", at)
    await sim.kill(mount.name)
    neighbour = await sim.client(mount=True)
    await trio.sleep(0.1)
    await neighbour.fs.metadata.attr(ROOT_INODE)
    with trio.fail_after(5):
        for number in range(20):  # So many that it fetches the rest ahead.
            assert await read_name(neighbour, f"file{number}") == b"x"


@simulated
async def test_a_shared_directory_is_not_handed_back_and_forth(sim):
    first, at = await holder(sim)
    second = await sim.client(mount=True, writeback=True)
    asked = sim.network.record(Delegate)
    for number in range(40):
        await (first, second)[number % 2].put(str(number), b"x", at)
    assert len(await first.names(at)) == 40
    assert len(asked) <= 6


def _random_request(random, directories, inodes):
    def place():
        return random.choice(directories), random.choice((b"a", b"b", b"c", b"d"))

    def anything():
        return random.choice(inodes)

    return random.choice(
        [
            lambda: Create(*place(), stat.S_IFDIR | random.choice((0o755, 0o2770)), 5, 6),
            lambda: Create(*place(), stat.S_IFREG | 0o644, 7, 8, masked=0o022),
            lambda: Create(*place(), stat.S_IFREG | 0o600, 7, 8),
            lambda: Create(*place(), stat.S_IFLNK | 0o777, 7, 8, target=b"there"),
            lambda: Remove(*place(), random.random() < 0.3),
            lambda: Rename(*place(), *place(), no_replace=random.random() < 0.2),
            lambda: Link(anything(), *place()),
            lambda: SetAttr(anything(), mode=0o2750, gid=9, atime_ns=NOW_NS),
            lambda: ("append", anything(), random.randbytes(random.randrange(1, 5000))),
        ]
    )()


DEFAULT_ACL = acls._packed([(1, 7, 0), (2, 6, 42), (4, 5, 0), (16, 7, 0), (32, 0, 0)])


@pytest.mark.parametrize("seed", range(4))
@simulated
async def test_changes_have_the_results_that_the_server_would_give(sim, seed):
    """The same calls go to a `writeback` mount, and straight to the server in another volume."""
    await sim.admin.call(CreateVolume("plain", 2, 0, 0, 0))
    mount, plain = await sim.client(mount=True, writeback=True), await sim.client("plain")
    random, twins, directories = Random(seed), {ROOT_INODE: ROOT_INODE}, [ROOT_INODE]
    for client in (mount, plain) * (seed % 2):
        await client.call(SetAcl(ROOT_INODE, True, DEFAULT_ACL))
    batches = sim.network.record(ApplyChanges)

    async def perform(client, request, number):
        try:
            if isinstance(request, tuple):
                attr = await client.fs.stat(number(request[1]))
                if attr.is_file:
                    handle = await client.fs.open(attr, True)
                    await handle.write(APPEND, request[2])
                    await handle.flush()
                    client.fs.release(handle)
                return await client.fs.stat(attr.inode)
            fields = [f for f in ("inode", "parent", "new_parent") if hasattr(request, f)]
            request = replace(request, **{f: number(getattr(request, f)) for f in fields})
            if isinstance(request, Create) and stat.S_ISREG(request.mode):
                attr, handle = await client.fs.create(request)
                client.fs.release(handle)
                return attr
            return (await client.call(request)).attrs[0]
        except Error as error:
            return error.errno

    def essence(attr):
        if isinstance(attr, int):
            return attr
        times = dict.fromkeys(("atime_ns", "mtime_ns", "ctime_ns", "data_version"), 0)
        return replace(attr, inode=0, parent=0, **times)

    for _ in range(300):
        request = _random_request(random, directories, list(twins))
        ours, theirs = await perform(mount, request, int), await perform(plain, request, twins.get)
        assert essence(ours) == essence(theirs), request
        if isinstance(request, Create) and not isinstance(ours, int):
            twins[ours.inode] = theirs.inode
            directories += [ours.inode] * (ours.is_directory and len(directories) < 4)
        for inode in [one for one in twins if not (await mount.fs.stat(one)).links]:
            del twins[inode]
        directories = [one for one in directories if one in twins]
    assert batches
    believed = {inode: await mount.fs.stat(inode) for inode in twins}
    reader = await sim.client()
    for inode, attr in believed.items():
        found = (await reader.call(GetAttr(inode))).attrs[0]
        assert found == replace(attr, data_version=found.data_version)
        assert found == await mount.fs.stat(inode)
        if attr.is_directory:
            assert await reader.files(inode) == await plain.files(twins[inode])
            assert await mount.files(inode) == await plain.files(twins[inode])


@simulated
async def test_a_file_that_outgrows_its_draft_is_whole(sim):
    mount, at = await holder(sim)
    data, handle = sim.random.randbytes(6 * MIB), await mount.create("big", at)
    for offset in range(0, len(data), MIB):
        await handle.write(offset, data[offset : offset + MIB])
    await handle.write(3, b"patch")
    await handle.flush()
    assert await (await sim.client()).read("d/big") == data[:3] + b"patch" + data[8:]


@simulated
async def test_a_file_that_is_removed_before_it_is_sent_stays_while_it_is_open(sim):
    mount, at = await holder(sim)
    handle = await mount.create("temporary", at)
    await handle.write(0, b"kept")
    await mount.fs.lease.report()
    await mount.remove("temporary", at)
    await trio.sleep(20)
    assert await mount.contents(handle) == b"kept"
    mount.fs.release(handle)
    await sim.await_collection()
    assert not sim.count("slices")


@simulated
async def test_what_waits_stays_within_the_buffer(sim):
    mount, at = await holder(sim, buffer_bytes=16 * MIB)
    await mount.put("first", b"x", at)
    taken = []

    async def write():
        for number in range(60):
            await mount.put(str(number), bytes(300 * KIB), at)
            taken.append(number)

    with contextlib.ExitStack() as cuts:
        for node in sim.nodes:
            cuts.enter_context(sim.network.cut(mount.name, node))
        done = sim.background(write)
        await trio.sleep(10)
        assert 0 < len(taken) * 300 * KIB <= 8 * MIB
    await done.get()
    assert len(await (await sim.client()).names(at)) == 61


@simulated
async def test_a_quota_that_is_known_fails_the_call_that_exceeds_it(sim):
    await sim.admin.call(CreateVolume("small", 2, MIB, 0, 0))
    mount, at = await holder(sim, "small")
    with pytest.raises(QuotaExceeded):
        for number in range(20):
            await mount.put(str(number), bytes(100 * KIB), at)
    assert number == 10
    assert await mount.fs.first_loss() is None


@simulated
async def test_a_late_error_is_told_to_the_next_change_the_next_sync_and_the_unmount(sim):
    await sim.admin.call(CreateVolume("small", 2, MIB, 0, 0))
    other = await sim.client("small")
    elsewhere = await other.mkdir("elsewhere")
    mount, at = await holder(sim, "small")
    await mount.put("kept", b"x", at)
    await mount.fs.sync_names()
    await other.write("filler", bytes(900 * KIB), at=elsewhere)
    await mount.put("lost", bytes(200 * KIB), at)
    await mount.remove("kept", at)
    still_open = await mount.create("open", at)
    await trio.sleep(1)
    with pytest.raises(QuotaExceeded, match="were lost"):
        await mount.mkdir("next", at)
    with pytest.raises(QuotaExceeded):
        await mount.fs.sync_names()
    for _ in range(2):
        with pytest.raises(QuotaExceeded):
            await still_open.flush()
    assert await mount.files(at) == await other.files(at) == {"kept": b"x"}
    await mount.put("after", b"y", at)
    await mount.fs.sync_names()
    assert (await mount.fs.first_loss()).errno == errno.EDQUOT


@simulated
async def test_staging_waits_by_default_and_the_vote_sends_it(sim):
    mount = await sim.client(mount=True)
    rank = await mount.join("step", 0, 1)
    inner = await mount.mkdir("inner", rank.round.id)
    batches = sim.network.record(ApplyChanges)
    for number in range(50):
        await mount.put(str(number), b"x", (inner, rank.round.id)[number % 2])
    assert not stored(sim, "49")
    await mount.vote(rank)
    assert len(batches) <= 2 and not sim.count("delegations")
    assert len(await (await sim.client()).files(inner)) == 25
    with pytest.raises(PermissionError):
        await mount.put("late", b"x", inner)


@simulated
async def test_names_in_staging_are_forgotten_with_the_delegation(sim):
    first, second = await sim.client(mount=True), await sim.client(mount=True)
    ranks = [await one.join("step", number, 2) for number, one in enumerate((first, second))]
    inner = await first.mkdir("inner", ranks[0].round.id)
    await first.put("mine", b"x", inner)
    assert sim.count("delegations") and await first.lookup("theirs", inner) is None
    await second.put("theirs", b"y", inner)
    assert await read_name(first, "theirs", inner) == b"y"


@simulated
async def test_a_round_opens_in_a_directory_that_has_yet_to_be_sent(sim):
    mount, at = await holder(sim)
    run = await mount.mkdir("run", at)
    assert not stored(sim, "run")
    await mount.save("step", b"x", at=run)
    assert await (await sim.client()).checkpoints(run) == ["step"]


@simulated
async def test_an_aborted_round_loses_nothing_else(sim):
    mount, at = await holder(sim)
    rank = await mount.join("step", 0, 1)
    await mount.put("staged", b"x", rank.round.id)
    await mount.put("ordinary", b"y", at)
    mount.fs.rounds.abort(rank, "gave up")
    await rank.round.outcome.get()
    await mount.fs.sync_names()
    assert await (await sim.client()).files(at) == {"ordinary": b"y"}


@pytest.mark.parametrize("cause", ["older server", "token with a user"])
@simulated
async def test_without_delegations_writeback_is_as_the_default(sim, cause, monkeypatch):
    def older(self, handlers=server._MetaServer.handlers):
        return {kind: one for kind, one in handlers(self).items() if kind is not Delegate}

    await (await sim.client()).call(SetAttr(ROOT_INODE, mode=0o777))
    token = None if cause == "older server" else await sim.new_token(uid=7, gids=(7,))
    if token is None:
        monkeypatch.setattr(server._MetaServer, "handlers", older)
        await sim.restart("meta")
    asked = sim.network.record(Delegate)
    mount, at = await holder(sim, token=token)
    for number in range(5):
        await mount.put(str(number), b"x", at)
        assert stored(sim, str(number))
    assert len(asked) == 1


@pytest.mark.parametrize("writeback", [False, True])
@simulated
async def test_names_are_made_while_files_wait_for_devices(sim, writeback):
    mount = await sim.client(mount=True, writeback=writeback)
    at = await mount.mkdir("d")
    for number in range(10):
        await mount.put(f"first{number}", b"x", at)
    with contextlib.ExitStack() as cuts:
        for node in sim.nodes:
            cuts.enter_context(sim.network.cut(mount.name, node))
        stuck = sim.background(mount.put, "stuck", b"x", at)
        await trio.sleep(8)
        with trio.fail_after(3):
            await mount.mkdir("served", at)
            await mount.remove("first0", at)
        assert (await mount.fs.stat(at)).links == 3
    await stuck.get()
    await mount.fs.sync_names()
    assert await mount.fs.stat(at) == await (await sim.client()).stat("d")
    assert len(await mount.names(at)) == (await mount.fs.stat(at)).size == 11


@simulated
async def test_a_synchronous_mount_holds_nothing_back(sim):
    mount = await sim.client(mount=True, synchronous=True)
    for at in (ROOT_INODE, (await mount.join("step", 0, 1)).round.id):
        for number in range(12):
            await mount.create(name := f"{at}-{number}", at)
            assert stored(sim, name)


@simulated
async def test_the_server_believes_nothing_in_a_batch(sim):
    owner = await sim.client()
    inside, outside = await owner.mkdir("inside"), await owner.mkdir("outside")
    await owner.write("secret", b"x", at=outside)
    secret = (await owner.stat("outside/secret")).inode
    mount = await sim.client(mount=True, token=await sim.new_token(subdir=b"/inside"))
    call = mount.fs.lease.call
    with pytest.raises(PermissionError):
        await call(Delegate(outside))
    number = (await call(Delegate(inside, numbers=True))).first_number
    good = Change(ChangeKind.MAKE, 1, number, inside, b"name", stat.S_IFREG | 0o644)
    for bad in (
        [replace(good, parent=outside)],
        [replace(good, inode=secret)],
        [replace(good, inode=number + 512)],
        [replace(good, name=b"a/b")],
        [replace(good, mode=stat.S_IFBLK)],
        [replace(good, size_bytes=5)],
        [replace(good, uid=-1)],
        [good, replace(good, name=b"again")],
        [Change(ChangeKind.LINK, 1, secret, inside, b"mine")],
        [Change(ChangeKind.SET, 1, secret, mode=stat.S_IFREG | 0o777)],
        [Change(ChangeKind.APPEND, 1, secret, size_bytes=1)],
        [Change(ChangeKind.UNLINK, 1, secret, outside, b"secret")],
        [good, Change(ChangeKind.UNLINK, 1, secret, inside, b"name")],
        [Change(99, 1, inside)],
    ):
        with pytest.raises((InvalidArgument, NotFound)):
            await call(ApplyChanges(tuple(bad), None))
    await call(ApplyChanges((good,), None))
    assert await owner.names(inside) == ["name"]
