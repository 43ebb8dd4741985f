"""Invitations: their uses, their expiry, and joins that are refused or killed."""

import json
import os
from dataclasses import replace

import pytest
import trio

import nvstore
from nvstore.api import joining
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.config import write_config
from nvstore.base.errors import (
    AccessDenied,
    AlreadyExists,
    BadConfig,
    Busy,
    Error,
    IncompatibleVersion,
    InvalidArgument,
    Unreachable,
    Unsupported,
    WrongKey,
)
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.joining import Enrol, GetServerKey
from nvstore.protocol.leases import CloseLease, OpenLease
from nvstore.protocol.nodes import Heartbeat
from nvstore.protocol.operating import Retire
from nvstore.protocol.request import REQUESTS, Access
from nvstore.rpc import server, server_key
from nvstore_client.cli import cluster as cluster_commands
from tests.command_line import CommandLine
from tests.rig import eventually
from tests.simulation.cluster import VOLUME
from tests.simulation.runner import simulated
from tests.tenants.test_access import example


def rows(sim):
    tables = ("invitations", "credentials")
    return [sim.query("SELECT name FROM nodes"), *(sim.query(f"SELECT * FROM {t}") for t in tables)]


async def guest_file(sim):
    key = (await sim.admin.call(GetServerKey())).key
    return ClusterFile.guest(sim.cluster.cluster_id, sim.cluster.meta, key)


@simulated
async def test_a_refused_invitation_says_why_and_changes_nothing(sim):
    used, expired, good = await sim.invite(), await sim.invite(expires_s=5), await sim.invite()
    bound = await sim.invite(node="node1")
    await used("first")
    await trio.sleep(6)
    before = rows(sim)
    for enrol, name, changes, kind, cause in (
        (used, "second", {}, AccessDenied, "has been used"),
        (used, "first", {}, AccessDenied, "has been used"),
        (expired, "second", {}, AccessDenied, "expired"),
        (good, "second", {"secret": bytes(32)}, AccessDenied, "altered"),
        (good, "second", {"invitation": 2**64 - 1}, AccessDenied, "altered"),
        (good, "node1", {}, AlreadyExists, "already exists"),
        (good, "first", {}, AlreadyExists, "already exists"),
        (good, "a\nb", {}, InvalidArgument, "not a valid node"),
        (good, "second", {"claim": b""}, InvalidArgument, "claim"),
        (bound, "node2", {}, AccessDenied, "is for node 'node1'"),
    ):
        for trial in (True, False):
            with pytest.raises(kind, match=cause) as caught:
                await enrol(name, trial=trial, **changes)
            assert "\n" not in str(caught.value)
    assert not (await good("second", trial=True)).keys
    assert rows(sim) == before


@simulated
async def test_hosts_that_join_at_once_get_no_more_uses_than_there_are(sim):
    enrol = await sim.invite(uses=3)
    joins = [sim.background(enrol, name) for name in ("a", "a", "b", "c", "d", "e")]
    joined = []
    for one in joins:
        try:
            joined.append(await one.get())
        except (AccessDenied, AlreadyExists):
            continue
    assert len({one.keys for one in joined}) == 3 == sim.count("credentials WHERE revoked = 0")
    assert sim.count("nodes") == len(sim.nodes) + 3


@simulated
async def test_a_claim_is_answered_alike_until_its_node_is_removed(sim):
    enrol, claim = await sim.invite(expires_s=5), b"c" * 32
    first = await enrol("host", claim=claim)
    await sim.restart("meta", down_s=10)
    await sim.status()
    assert await enrol("host", claim=claim) == first
    with pytest.raises(AccessDenied, match="used"):
        await enrol("other", claim=claim)
    await sim.operate(Retire((), "host"))
    with pytest.raises(AccessDenied, match="used"):
        await enrol("host", claim=claim)


@simulated(joined=0)
async def test_no_invitation_is_made_while_a_daemon_could_not_reach_joined_nodes(sim):
    await sim.channel().call(Heartbeat("old", "", ("old:1",), "0.1.0", ()))
    with pytest.raises(Busy, match="node 'old'"):
        await sim.invite()
    await trio.sleep(6)
    await sim.invite()


@simulated(joined=0)
async def test_joined_nodes_and_clients_that_cannot_reach_them_never_meet(sim):
    channel, old = sim.channel(), OpenLease(VOLUME, "", "gpu7", 1, "0.1.99", 60.0)
    lease = (await channel.call(old)).lease
    with pytest.raises(Busy, match="gpu7"):
        await sim.invite()
    await channel.call(CloseLease(), RequestOrigin(lease, 1))
    await sim.until(lambda: not sim.count("leases WHERE host = 'gpu7'"))
    await sim.join("node1")
    with pytest.raises(IncompatibleVersion):
        await channel.call(old)


@simulated
async def test_a_guest_gets_nothing_else_and_knows_its_server(sim):
    guest, refused = await guest_file(sim), 0
    channel = sim.channel(guest)
    for kind in REQUESTS.values():
        if kind.ACCESS is not Access.GUEST:
            with pytest.raises((AccessDenied, Unsupported)) as caught:
                await channel.call(example(kind))
            refused += "takes the cluster key or a token" in str(caught.value)
    assert refused > 100
    for wrong, node in (
        (replace(guest, key=server_key.public_key(bytes(32))), None),
        (guest, "node1"),
    ):
        with pytest.raises(WrongKey):
            await sim.channel(wrong, node).connect()
    with pytest.raises(Unreachable):
        await channel.call(replace(example(Enrol), claim=bytes(server.GUEST_BODY_BYTES)))


@simulated
async def test_guests_are_few_and_do_not_stay(sim, monkeypatch):
    monkeypatch.setattr(server, "MAX_GUESTS", 2)
    channels = [sim.channel(await guest_file(sim)) for _ in range(3)]
    for channel in channels:
        await channel.connect()
        await trio.sleep(1)
    assert [bool(one._connection.failure) for one in channels] == [True, False, False]
    await trio.sleep(server.GUEST_S)
    assert all(one._connection.failure for one in channels)


class Killed(BaseException):
    pass


def test_a_join_is_safe_to_repeat_and_its_node_follows_a_change_of_key(
    own_cluster, tmp_path, monkeypatch
):
    cluster = own_cluster(nodes=2, size="128M")
    admin, cli, volume = cluster.admin, CommandLine(cluster.path), cluster.new_volume()
    volume.write("/before", data := os.urandom(1 << 20))
    admin.invite(path := tmp_path / "invitation", node="node1")
    assert path.stat().st_mode & 0o777 == 0o600
    text, credential = path.read_text(), tmp_path / "host" / "node.toml"
    credential.parent.mkdir()
    for line in text.splitlines():
        (tmp_path / "altered").write_text(text.replace(line, f'{line.split()[0]} = "1"'))
        if line != "tls = true":
            with pytest.raises(BadConfig, match="altered"):
                joining.Invitation.load(tmp_path / "altered")
    invitation = joining.Invitation.load(path)
    with pytest.raises(AccessDenied, match="is for node"):
        joining.join(invitation, "node2", credential)
    joining.check(invitation, "node1", credential)
    assert not list(credential.parent.iterdir())

    def killed(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(ClusterFile, "save", killed)
        joining.join(invitation, "node1", credential)
    file = joining.join(invitation, "node1", credential)
    assert joining.join(invitation, "node1", credential) == file
    assert list(credential.parent.iterdir()) == [credential]
    assert ClusterFile.load(cluster.path).key.hex() not in credential.read_text() + text
    with pytest.raises(AccessDenied, match="has been used"):
        joining.join(invitation, "node1", tmp_path / "thief.toml")
    with pytest.raises(Error, match="only serves its drives"):
        nvstore.connect(credential).volumes()

    cluster.kill("node1")
    cli("cluster", "rotate-key")
    with monkeypatch.context() as patch, pytest.raises(Busy, match="not reached node1"):
        patch.setattr(cluster_commands, "_NEW_KEY_S", 0)
        patch.setenv("NVSTORE_CLUSTER", str(cluster.path))
        cluster_commands.rotate_key(finish=True)
    assert ClusterFile.load(cluster.path).previous_key
    config = cluster.directory / "node1.toml"
    settings = dict(line.split(" = ") for line in config.read_text().splitlines())
    write_config(
        config, {k: json.loads(v) for k, v in settings.items()} | {"cluster": str(credential)}
    )
    cluster.up()
    eventually(lambda: not admin.nodes_with_old_keys())
    cli("cluster", "rotate-key", "--finish")
    eventually(lambda: not ClusterFile.load(credential).previous_key)
    assert ClusterFile.load(credential).key != file.key
    admin.create_token(volume.name, tmp_path / "token.toml")
    with nvstore.connect(tmp_path / "token.toml") as tenant:
        tenant.volume(volume.name).write("/after", data)
        cluster.kill("node2")
        for path in ("/before", "/after"):
            assert tenant.volume(volume.name).read(path) == volume.read(path) == data
