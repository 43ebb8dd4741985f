"""What a token reaches, asked over bare connections as a changed client would."""

import dataclasses
import stat
import types
import typing

import pytest
import trio

import nvstore.protocol.control  # noqa: F401 - its requests too must declare their access
from nvstore.base.checksum import BLOCK_BYTES, block_checksums
from nvstore.base.errors import AccessDenied, Error, NotFound, NotPermitted, ReadOnly, WrongKey
from nvstore.base.units import KIB
from nvstore.protocol import files, grants
from nvstore.protocol.checkpoints import DeleteCheckpoint
from nvstore.protocol.coordinated import ReportRank
from nvstore.protocol.extents import RANGE, Get, GetMany, Put, PutMany, make_key
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.leases import CloseLease, OpenLease, Renew
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.nodes import GetDeviceMap
from nvstore.protocol.read_queues import OpenReadQueue
from nvstore.protocol.request import REQUESTS, Access
from nvstore.protocol.tenants import RevokeToken
from nvstore.protocol.volumes import CloneVolume, CreateSnapshot, DeleteVolume
from nvstore_daemon.meta.ops.tenancy import RULES, checked_fields
from tests.simulation.cluster import VOLUME
from tests.simulation.runner import simulated

AT_A_DAEMON = {Put, PutMany, Get, GetMany, OpenReadQueue, ReportRank}
AT_A_MOUNT = {kind for kind in REQUESTS.values() if kind.__module__.endswith(".control")}


def example(hint, name=""):
    """A value that aims at the volume `train`, and at its file `secret`."""
    hint = getattr(hint, "__supertype__", hint)
    if dataclasses.is_dataclass(hint):
        hints, fields = typing.get_type_hints(hint), dataclasses.fields(hint)
        required = [f for f in fields if f.default is dataclasses.MISSING or f.name == "name"]
        return hint(**{field.name: example(hints[field.name], field.name) for field in required})
    if isinstance(hint, types.UnionType):
        return example(typing.get_args(hint)[0], name)
    if typing.get_origin(hint) is tuple:
        return (example(typing.get_args(hint)[0]),)
    number = {"inode": 2, "source": 2, "start": 0, "end": 4096, "mode": 0o100644}.get(name, 1)
    return {int: number, float: 1.0, bool: False, str: VOLUME, bytes: b"secret"}[hint]


async def bare_lease(sim, token, volume):
    channel = sim.channel(token)
    granted = await channel.call(OpenLease(volume, "", "host", 1, "", 60.0))
    return channel, granted.lease


def contents(sim):
    tables = ("inodes", "entries", "slices", "xattrs", "snapshots", "rounds", "checkpoints")
    own = [sim.query(f"SELECT * FROM {table} WHERE volume = 1") for table in tables]
    rest = ("volumes WHERE id = 1", "tokens", "nodes", "backups", "copies")
    return own + [sim.query(f"SELECT * FROM {table}") for table in rest]


def test_every_request_that_a_token_may_send_has_a_rule():
    needing_no_rule = (Access.ADMIN, Access.NODE, Access.GUEST)
    open_to_tokens = {kind for kind in REQUESTS.values() if kind.ACCESS not in needing_no_rule}
    served_elsewhere = AT_A_DAEMON | AT_A_MOUNT
    assert {kind.__name__ for kind in open_to_tokens - served_elsewhere - RULES.keys()} == set()
    assert RULES.keys() <= open_to_tokens


def test_every_number_that_a_token_may_send_is_checked_or_known_to_name_no_file_or_user():
    harmless = {"mode", "umask", "masked", "rdev", "round", "rank", "known_version", "limit"}
    harmless |= {"offset", "source_offset", "length", "end", "size_bytes", "operations", "before"}
    harmless |= {"acknowledged", "answered", "keys_closed_below", "created_ns", "pid", "replaces"}
    harmless |= {"most_bytes", "most_items", "generation", "size", "atime_ns", "mtime_ns"}
    harmless |= {"Discard.start", "GetAllocation.start", "GetMap.start"}
    by_its_rule = {"SetAttr.uid", "SetAttr.gid", "OpenLease.volume_id"}
    unchecked = {
        f"{kind.__name__}.{field.name}"
        for kind in RULES
        for field in dataclasses.fields(kind)
        if typing.get_type_hints(kind)[field.name] in (int, int | None)
        and field.name not in harmless | dict(checked_fields(kind)).keys()
    }
    assert unchecked - harmless == by_its_rule


@pytest.mark.parametrize("kind", ["read-only", "of another volume"])
@simulated
async def test_no_request_changes_or_shows_what_the_token_must_not(sim, kind):
    await (await sim.client()).write("secret", b"of the first volume")
    await sim.create_volume("other", sim.layout)
    volume = VOLUME if kind == "read-only" else "other"
    token = await sim.new_token(volume, read_only=kind == "read-only")
    await trio.sleep(2)
    before, answered = contents(sim), set()
    for request_type in REQUESTS.values():
        channel, lease = await bare_lease(sim, token, volume)
        for server in (channel, sim.channel(token, "node1")):
            try:
                reply = await server.call(example(request_type), RequestOrigin(lease, 1))
            except Error as error:
                assert "internal error" not in str(error)
                continue
            answered.add(request_type)
            assert volume == VOLUME or VOLUME not in repr(reply), request_type
    assert contents(sim) == before
    allowed = {Access.ANY, Access.READ} | ({Access.WRITE} if volume == "other" else set())
    assert {request_type.ACCESS for request_type in answered} == allowed


@simulated
async def test_a_token_cannot_borrow_a_lease_or_outlive_its_volume(sim):
    admin = await sim.client()
    await sim.create_volume("other", sim.layout)
    channel, _ = await bare_lease(sim, token := await sim.new_token("other"), "other")
    for request in (files.GetAttr(ROOT_INODE), Renew(0), CloseLease()):
        with pytest.raises(AccessDenied, match="another client's"):
            await channel.call(request, RequestOrigin(admin.fs.lease.granted.lease))
    with pytest.raises(AccessDenied, match="another volume"):
        await channel.call(OpenLease("other", "", "", 1, "", 60.0, volume_id=1))
    await sim.admin.call(DeleteVolume("other"))
    await sim.create_volume("other", sim.layout)
    with pytest.raises(NotFound):
        await sim.client("other", token=token)
    with pytest.raises(AccessDenied, match="deleted"):
        await channel.call(CreateSnapshot("other", "x"), RequestOrigin(_, 1))


@simulated
async def test_a_daemon_gives_nothing_for_a_key_without_its_grant(sim):
    owner, data = await sim.client(), sim.random.randbytes(40 * KIB)
    await owner.write("file", data)
    await owner.truncate("file", 8 * KIB)
    await sim.admin.call(CreateSnapshot(VOLUME, "base"))
    await sim.admin.call(CloneVolume(VOLUME, "base", "clone"))
    await sim.create_volume("other", sim.layout)
    sharer, stranger = await sim.new_token("clone"), await sim.new_token("other")
    client = await sim.client("clone", token=sharer)
    assert await client.read("file") == data[: 8 * KIB]
    inode = (await client.stat("file")).inode
    (extent,) = (await client.call(files.GetMap(inode, 0, 1))).maps[0].extents
    copy = extent.copies[0]
    node = client.fs.devices.by_id[copy.device].node
    outsider = await sim.client("other", token=stranger)
    write_grant = (await outsider.call(GetDeviceMap())).grant
    await trio.sleep(1.1)

    async def get(token, block, grant):
        into, asked = memoryview(bytearray(BLOCK_BYTES)), (copy.key, block, 1, grant)
        await sim.channel(token, node).call(Get(copy.device, *asked), into=[into])
        return into

    assert await get(sharer, 1, extent.grant) == data[4 * KIB : 8 * KIB]
    widened = extent.grant[:-1] + b"\xff"
    for attempt in (
        (sharer, 2, extent.grant),
        (sharer, 2, widened),
        *((stranger, 0, grant) for grant in (b"", extent.grant, write_grant)),
    ):
        with pytest.raises(AccessDenied, match="no grant"):
            await get(*attempt)
    daemon, block = sim.channel(stranger, node), bytes(BLOCK_BYTES)
    with pytest.raises(AccessDenied, match="no grant"):
        await daemon.call(GetMany(copy.device, (copy.key,), RANGE.pack(0, 0, 1)))
    key = make_key(owner.fs.lease.granted.lease, 99)
    put = Put(copy.device, key, key, 0, block_checksums([block], key, 0), grant=write_grant)
    with pytest.raises(AccessDenied, match="no grant"):
        await daemon.call(put, payload=[block])
    own_key = make_key(outsider.fs.lease.granted.lease, 99)
    own = Put(
        copy.device, own_key, own_key, 0, block_checksums([block], own_key, 0), 0, write_grant
    )
    with pytest.raises(AccessDenied, match="no grant"):
        await daemon.call(PutMany((own, put)), payload=[block, block])
    await daemon.call(PutMany((own,)), payload=[block])


@simulated(nodes=3, layout="2+1")
async def test_an_open_file_outlasts_its_grants_and_decodes_with_them(sim, monkeypatch):
    monkeypatch.setattr(grants, "LIFE_S", 125)
    client = await sim.client(mount=True, token=await sim.new_token())
    await client.write("file", data := sim.random.randbytes(600 * KIB))
    handle = await client.open("file")
    assert await client.contents(handle) == data
    await trio.sleep(130)
    await sim.kill(sim.copies_of(handle.file.inode)[0][0])
    assert await client.contents(handle) == data
    await client.write("more", b"more")


@pytest.mark.parametrize("end", ["revoked", "expired"])
@simulated
async def test_an_ended_token_is_cut_off_within_seconds_on_open_connections(sim, end):
    token = await sim.new_token(expires_s=5.0 if end == "expired" else 0.0)
    client = await sim.client(token=token, io_timeout_s=3)
    await client.write("file", b"mine")
    (extent,) = (await client.call(files.GetMap(2, 0, 1))).maps[0].extents
    copy = extent.copies[0]
    daemon = sim.channel(token, client.fs.devices.by_id[copy.device].node)
    get, into = Get(copy.device, copy.key, 0, 1, extent.grant), [memoryview(bytearray(BLOCK_BYTES))]
    await daemon.call(get, into=into)
    await (sim.admin.call(RevokeToken(token.token)) if end == "revoked" else trio.sleep(5))
    await trio.sleep(3)
    for attempt in (lambda: daemon.call(get, into=into), lambda: client.stat("file")):
        with pytest.raises(WrongKey, match="expired or revoked"):
            await attempt()
    assert sim.count("leases WHERE token <> 0") == 0


@simulated
async def test_tokens_outlast_restarts_and_a_read_only_one_reads(sim):
    await (await sim.client()).write("file", b"shared")
    client = await sim.client(token=await sim.new_token(read_only=True))
    await sim.restart("meta", *sim.nodes)
    assert await client.read("file") == b"shared"
    with pytest.raises(ReadOnly):
        await client.create("new")


@simulated
async def test_a_subdir_is_all_that_its_token_sees(sim):
    admin = await sim.client()
    own, theirs = await admin.mkdir("own"), await admin.mkdir("theirs")
    await admin.write("secret", b"theirs", at=theirs)
    secret = (await admin.stat("theirs/secret")).inode
    await admin.call(files.Create(own, b"out", stat.S_IFLNK | 0o777, 0, 0, target=b"/../theirs"))
    client = await sim.client(token=await sim.new_token(subdir=b"/own"))
    inner = await client.mkdir("inner")
    await client.write("file", b"mine", at=inner)
    assert await admin.read("own/inner/file") == await client.read("/../inner/file") == b"mine"
    for path in ("../theirs/secret", "/theirs/secret", "out/secret"):
        with pytest.raises(NotFound):
            await client.stat(path)
    mine = await client.open("inner/file")
    await client.fs.lease.report()
    await admin.call(files.Rename(own, b"inner", theirs, b"moved"))
    client.fs.lease.holds.add(await admin.stat("theirs/secret"))
    await client.fs.lease.report()
    for request in (
        files.GetMap(secret, 0, 1),
        files.List(theirs, b"", 10),
        files.Link(secret, ROOT_INODE, b"stolen"),
        files.CopyRange(secret, 0, mine.file.inode, 0, 6),
        files.Resolve(b"../secret", start=inner),
    ):
        with pytest.raises(AccessDenied, match="does not reach"):
            await client.call(request)
    assert await client.contents(mine) == b"mine"


@simulated
async def test_the_server_checks_modes_as_the_tokens_user(sim):
    admin = await sim.client()

    async def make(name, mode, uid=7, gid=7, at=ROOT_INODE):
        made = (await admin.call(files.Create(at, name.encode(), mode, uid, gid))).attrs[0]
        if made.is_file:
            await admin.write(name, b"data", at=at)
        return made.inode

    closed, sticky = await make("closed", 0o040700), await make("sticky", 0o041777)
    hidden = await make("hidden", 0o100666, at=closed)
    private, public = await make("private", 0o100600), await make("public", 0o100644)
    await make("group", 0o100660, gid=50)
    program = await make("program", 0o104777, 0)
    await make("theirs", 0o100666, at=sticky)
    client = await sim.client(token=await sim.new_token(uid=1000, gids=(1000, 50)))

    assert await client.read("public") == b"data"
    await client.write("group", b"ours")
    made = await client.call(files.Create(sticky, b"mine", 0o100444, 0, 0))
    mine = made.attrs[0]
    assert (mine.uid, mine.gid) == (1000, 1000)
    await client.write("mine", b"as git writes its objects", at=sticky)
    await client.call(files.SetAttr(mine.inode, mode=0o600, gid=50))
    assert not (await client.call(files.Lookup(ROOT_INODE, b"private"))).maps
    for request in (
        files.GetMap(private, 0, 1),
        files.GetMap(hidden, 0, 1),
        files.Resolve(b"closed/hidden"),
        files.List(closed, b"", 10),
        files.Create(ROOT_INODE, b"new", 0o100644, 1000, 1000),
        files.MakeDirectories(b"/new", 0o755, 1000, 1000),
        files.Remove(ROOT_INODE, b"public", False),
        files.Remove(sticky, b"theirs", False),
        files.Rename(sticky, b"mine", sticky, b"theirs"),
        files.Link(private, sticky, b"link"),
        files.CopyRange(private, 0, mine.inode, 0, 4),
        files.CopyRange(mine.inode, 0, program, 0, 4),
        files.SetAttr(public, size=0),
        files.SetAttr(public, mode=0o666),
        files.SetAttr(public, mtime_ns=0),
        files.SetAttr(mine.inode, uid=0),
        files.SetAttr(mine.inode, gid=0),
        files.SetXattr(public, b"user.x", b""),
        files.SetXattr(mine.inode, b"security.capability", b"all"),
        files.Create(sticky, b"disk", 0o060666, 1000, 1000),
        CreateSnapshot(VOLUME, "mine"),
    ):
        with pytest.raises((AccessDenied, NotPermitted)):
            await client.call(request)


@simulated
async def test_a_user_cannot_spoil_or_remove_the_checkpoints_of_another_group(sim):
    admin = await sim.client()
    shared = (await admin.call(files.Create(ROOT_INODE, b"run", 0o040777, 0, 0))).attrs[0].inode
    ana, bob = [await sim.client(token=await sim.new_token(uid=uid)) for uid in (1000, 2000)]
    hers = await ana.join("hers", 0, 1, at=shared)
    with pytest.raises(NotPermitted, match="user 1000 is saving"):
        await bob.join("hers", 1, 2, at=shared)
    await ana.call(files.SetAttr(hers.round.id, mode=0o770))
    await ana.write("state", b"hers", at=hers.round.id)
    await ana.vote(hers)
    with pytest.raises(NotPermitted, match="belongs to user 1000"):
        await bob.call(DeleteCheckpoint(shared, b"hers"))
    await bob.save("his", b"his", at=shared, keep=1, keep_matching=b"*")
    assert await admin.checkpoints(shared) == ["hers", "his"]


@simulated
async def test_a_file_is_within_reach_by_any_of_its_many_names(sim):
    admin = await sim.client()
    await admin.write("file", b"linked")
    inode = (await admin.stat("file")).inode
    for number in range(30):
        await admin.call(files.Link(inode, await admin.mkdir(f"d{number}"), b"link"))
    client = await sim.client(token=await sim.new_token(subdir=b"/d29"))
    assert (await client.call(files.GetMap(inode, 0, 1))).maps
