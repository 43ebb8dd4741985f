"""What a mirror's readers see, its promotion, and the way back."""

import pytest
import trio

from nvstore.base.errors import (
    AccessDenied,
    Busy,
    Error,
    InvalidArgument,
    NotPermitted,
    ReadOnly,
)
from nvstore.base.units import MIB
from nvstore.fs import disk
from nvstore.protocol.blocks import DISK_INODE
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.leases import Renew
from nvstore.protocol.mirrors import CHANGING, ApplyPage, ListMirrors, PromoteMirror
from nvstore.protocol.operating import BackUpToDevices, ClearAlarm
from nvstore.protocol.request import REQUESTS, Access
from nvstore.protocol.volumes import (
    CreateSnapshot,
    CreateVolume,
    DeleteSnapshot,
    DeleteVolume,
    RestoreSnapshot,
    UndeleteVolume,
    UpdateVolume,
)
from nvstore_client.mirror.passes import WouldDiscard
from nvstore_client.mirror.transfer import PageSize
from tests.mirrors.test_passes import snapshots
from tests.simulation.cluster import VOLUME
from tests.simulation.mirrors import COPY, Link, linked, picture_of
from tests.tenants.test_access import bare_lease, example


async def leave(sim, client):
    await client.fs.lease.close()
    await sim.kill(client.name)


@linked
async def test_no_request_changes_a_mirror(link):
    await (await link.near.client()).write("secret", b"as it is")
    await link.run()
    tables = ("inodes", "entries", "slices", "xattrs", "checkpoints", "rounds")
    before = [link.far.query(f"SELECT * FROM {table}") for table in tables]
    for kind in REQUESTS.values():
        if kind.ACCESS is Access.WRITE and kind not in CHANGING:
            channel, lease = await bare_lease(link.far, None, COPY)
            try:
                await channel.call(example(kind), RequestOrigin(lease, 1))
            except Error as error:
                assert "internal error" not in str(error), kind
    assert [link.far.query(f"SELECT * FROM {table}") for table in tables] == before

    reader = await link.far.client(COPY)
    with pytest.raises(ReadOnly, match="is a mirror"):
        await reader.open("secret", writable=True)
    with pytest.raises(ReadOnly, match="is a mirror"):
        await link.far.admin.call(RestoreSnapshot(COPY, (await link.info()).snapshot))
    await link.far.admin.call(DeleteVolume(COPY))
    assert (await link.far.admin.call(UndeleteVolume(COPY))).state == "mirror"


@linked
async def test_a_mount_never_sees_the_old_snapshot_after_the_new(link):
    """Its recall is late, and it has `cached` but not the others."""
    client, names = await link.near.client(), [f"{number}" for number in range(60)]
    await client.write_many(dict.fromkeys(["cached", *names], b"old"))
    await link.run()
    mount = await link.far.client(COPY, mount=True)
    await client.write_many(dict.fromkeys(["cached", *names], b"newer"))
    await trio.sleep(1)
    await mount.lookup("cached")
    link.far.network.meddlers.append(
        lambda m: 0.4 if m.request is Renew and m.client == mount.name and not m.is_reply else None
    )
    mount.fs.metadata.prefetch.miss = lambda *_: None
    running, sizes = link.near.background(link.run), []
    for name in names:
        sizes += [(await mount.lookup(one)).size for one in (name, "cached")]
        await trio.sleep(0.02)
    await running.get()
    assert sizes == sorted(sizes)
    assert set(sizes) == {3, 5}


@linked
async def test_what_is_open_outlives_the_pass_that_removes_it(link):
    client = await link.near.client()
    await client.save("step-1", b"weights", keep=1)
    await client.write("file", b"contents")
    await link.run()
    reader = await link.far.client(COPY)
    handle, top = await reader.open("file"), await reader.open("step-1")
    await client.remove("file")
    await client.save("step-2", b"later", keep=1)
    for _ in range(3):
        await trio.sleep(10)
        await link.run()
    assert await reader.names() == await reader.checkpoints() == ["step-2"]
    assert await reader.contents(handle) == b"contents"
    assert await reader.read("rank0", at=top.file.inode) == b"weights"
    for one in (handle, top):
        reader.fs.release(one)
    await trio.sleep(15)
    assert len(await snapshots(link.far, COPY)) == 1


@linked
async def test_an_attachment_keeps_its_snapshot_and_the_next_gets_the_newest(link):
    near, far = link.near, link.far
    await near.admin.call(CreateVolume("vm", 2, 8 * MIB, block=True))
    link = Link(near, far, "vm", "vm")
    writer = await disk.attach((await near.client("vm")).fs, True, False, "")

    async def write_and_mirror(offset, data):
        await writer.write(offset, data)
        await writer.flush()
        return await link.run()

    async def read(attached, offset):
        await attached.read_into(offset, into := memoryview(bytearray(4)))
        return bytes(into)

    await write_and_mirror(0, b"old!" * 1024)
    await write_and_mirror(5 * MIB, b"old!" * 1024)
    reader = await far.client("vm", mount=True)
    with pytest.raises(ReadOnly, match="is a mirror"):
        await disk.attach(reader.fs, True, False, "")
    attached = await disk.attach(reader.fs, False, False, "")
    await near.admin.call(UpdateVolume("vm", size_bytes=16 * MIB))
    await writer.discard(0, 4096)
    assert await write_and_mirror(5 * MIB, b"new!") == 4
    await trio.sleep(20)
    assert (await read(attached, 0), await read(attached, 5 * MIB)) == (b"old!", b"old!")
    with pytest.raises(Busy, match="attached"):
        await link.promote()

    await attached.detach()
    attached = await disk.attach(reader.fs, False, False, "")
    assert (await read(attached, 0), await read(attached, 5 * MIB)) == (bytes(4), b"new!")
    assert attached.size_bytes == 16 * MIB
    await attached.detach()
    await link.promote()
    attached = await disk.attach(reader.fs, True, False, "")
    await attached.write(15 * MIB, b"mine")
    await attached.detach()
    await writer.detach()
    assert await link.back().run_and_agree() == 4
    assert (await link.back().check())["/disk"][0].inode == DISK_INODE
    with pytest.raises(InvalidArgument, match="only one of"):
        await Link(near, far, VOLUME, "vm").run()


@linked
async def test_promotion_in_a_pass_gives_the_last_whole_snapshot_and_refuses_the_source(link):
    client, link.size = await link.near.client(), PageSize(most_bytes=1)
    await client.write("file", b"whole")
    member = await client.join("unfinished", 0, 2)
    await client.write("half", b"staged", at=member.round.id)
    await link.run()
    before = await link.check()
    await client.write_many({f"{number}": b"partial" for number in range(20)})
    applied = link.far.network.once(ApplyPage, 1.0, reply=True)
    running = link.near.background(link.run)
    await applied.wait()
    await link.promote()
    with pytest.raises(NotPermitted, match="was promoted"):
        await running.get()
    assert await picture_of(link.far, COPY) == before

    await (await link.far.client(COPY)).write("file", b"mine!")
    with pytest.raises(NotPermitted, match="was promoted"):
        await link.run(agreed_ns=(await link.info()).created_ns)
    with pytest.raises(InvalidArgument, match="not a mirror"):
        await link.far.admin.call(PromoteMirror(COPY))
    assert await link.far.fsck() == []


@linked
async def test_mirroring_back_asks_sends_the_difference_and_allows_the_first_direction_again(link):
    near, far, back = link.near, link.far, link.back()
    client = await near.client(mount=True)
    await client.write("large", bytes(range(256)) * 4096)
    await link.run()
    with pytest.raises(InvalidArgument, match="promote it first"):
        await back.run()
    await client.write("stray", b"never mirrored")
    await link.promote()
    writer = await far.client(COPY)
    await writer.write("new", b"made there")
    assert (await writer.stat("new")).inode != (await client.stat("stray")).inode

    with pytest.raises(WouldDiscard) as refusal:
        await back.run()
    assert refusal.value.common_ns == (await link.info()).created_ns
    with pytest.raises(Busy, match="unmount it first"):
        await back.run(refusal.value.common_ns)
    assert await client.read("stray") == b"never mirrored"
    await leave(near, client)
    assert await back.run(refusal.value.common_ns) == len(b"made there")
    assert list(await back.check()) == ["", "/large", "/new"]

    await back.promote()
    assert await link.run_and_agree() == 0
    await link.check()
    with pytest.raises(ReadOnly):
        await writer.write("new", b"too late")


@linked(backup_to_devices=True)
async def test_a_source_that_went_back_in_time_does_not_take_its_mirror_along(link):
    near = link.near
    await link.run()
    await near.operate(BackUpToDevices())
    await (await near.client()).write("file", b"only the mirror will have this")
    await link.run()
    newest = await link.check()
    await near.kill("meta")
    await near.restore_from_devices()
    await near.start("meta")
    await near.operate(ClearAlarm())
    with pytest.raises(WouldDiscard):
        await link.run()
    assert await picture_of(link.far, COPY) == newest


@linked
async def test_without_a_common_snapshot_it_asks_and_shows_the_old_one_meanwhile(link):
    client, link.size = await link.near.client(), PageSize(most_bytes=1)
    await client.write_many({"a": b"a", "b": b"b", "c": b"c"})
    await link.run()
    before = await link.check()
    await link.near.admin.call(DeleteSnapshot(VOLUME, (await link.info()).snapshot))
    await client.remove("a")
    await trio.sleep(6)
    with pytest.raises(WouldDiscard):
        await link.run()
    applied = link.far.network.once(ApplyPage, 1.0, reply=True)
    running = link.near.background(link.run, 0)
    await applied.wait()
    assert await picture_of(link.far, COPY) == before
    with pytest.raises(Busy, match="is feeding"):
        await Link(link.near, link.far).run()
    with pytest.raises(Busy, match="unfinished"):
        await link.far.admin.call(CreateSnapshot(COPY, "half"))
    assert await running.get() == 2
    assert list(await link.check()) == ["", "/b", "/c"]


@linked
async def test_tokens_feed_a_mirror_and_make_none(link):
    near, far, client = link.near, link.far, await link.near.client()
    await client.mkdir("sub")
    await link.run()
    await client.write_many({f"{number}": bytes([number]) * 3000 for number in range(40)})
    await client.remove("20")
    unfit = [
        await near.new_token(**s) for s in ({"read_only": True}, {"uid": 5}, {"subdir": b"sub"})
    ]
    link.near_file, link.far_file = await near.new_token(), await far.new_token(COPY)
    await far.create_volume("plain", far.layout)
    ordinary = Link(near, far, VOLUME, "plain")
    ordinary.far_file, reading = (
        await far.new_token("plain"),
        await far.new_token(COPY, read_only=True),
    )
    await trio.sleep(6)
    assert await link.run() == 39 * 3000
    await link.check()
    listed = await (await near.client(token=link.near_file)).call(ListMirrors())
    assert [(one.role, one.peer_volume, one.in_pass) for one in listed.mirrors] == [
        ("source", COPY, False)
    ]
    assert not (await (await far.client("", token=ordinary.far_file)).call(ListMirrors())).mirrors

    with pytest.raises(AccessDenied, match="with that cluster's key"):
        await ordinary.run()
    link.far_file = reading
    with pytest.raises((AccessDenied, ReadOnly)):
        await link.run()
    for token in unfit:
        (other := Link(near, far, VOLUME, "other")).near_file = token
        with pytest.raises((AccessDenied, ReadOnly)):
            await other.run()
    assert far.count("volumes WHERE name = 'other'") == 0


@linked
async def test_a_mirror_has_snapshots_and_mirrors_of_its_own(link):
    client, onward = await link.near.client(), Link(link.far, link.near, COPY, "third")
    for data in (b"first", b"second"):
        await client.write("file", data)
        await link.run()
        await link.far.admin.call(CreateSnapshot(COPY, data.decode()))
        assert await onward.run() == len(data)
        assert await onward.check() == await link.check()
    await trio.sleep(15)
    assert await (await link.far.client(f"{COPY}@first")).read("file") == b"first"
    with pytest.raises(InvalidArgument, match="its own mirror"):
        await Link(link.near, link.near, VOLUME, VOLUME).run()
