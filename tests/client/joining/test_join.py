"""`nvstore node invite` and `node join`, on files."""

import os
import tomllib
from dataclasses import replace

import pytest

import nvstore
from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore_client.joining.drives import Action
from nvstore_client.joining.join import HostJoin, Options
from tests.rig import eventually, kill


def options(site, *drives, **more):
    usual = Options(drives, name="new", listen=Address("127.0.0.1", 0), output=site.directory)
    return replace(usual, **more)


def test_a_join_that_is_killed_at_each_step_goes_on_and_then_changes_nothing(site):
    invitation, drives = site.top / "invitation", [site.drive(name) for name in "abc"]
    assert "admits 1 host" in site.operator("node", "invite", "--output", invitation)
    join = ("node", "join", invitation, "--device", *drives, "--daemons", "2", "--rack", "r1")
    join += site.where
    for before in ("node.toml", "b", "storage@2.toml"):
        site.kill_before(before, *join, "--yes")
    assert "with 3 drives and 2 daemons" in site.cli(*join, "--yes")

    site.start(), site.start("storage@2.toml")
    devices = site.await_devices("a", "b", "c")
    assert len({device.addresses for device in devices.values()}) == 2
    assert {device.rack for device in devices.values()} == {"r1"}
    volume, data = site.cluster.new_volume(copies=2), os.urandom(1 << 20)
    volume.write("/file", data)
    files = {path: path.read_bytes() for path in site.directory.rglob("*") if path.is_file()}
    key = ClusterFile.load(site.cluster.path).key.hex().encode()
    assert not any(key in text for text in [*files.values(), invitation.read_bytes()])

    assert site.cli(*join).count("this node's already") == 3  # It does not even ask.
    assert {path: path.read_bytes() for path in files} == files
    site.cluster.kill("node1")
    assert volume.read("/file") == data


def test_a_refusal_is_one_line_and_changes_nothing(site, taken_port):
    invitation, blank, used = site.invite(), site.drive("blank"), site.drive("used")
    with used.open("r+b") as file:
        file.seek(20 << 20)
        file.write(b"somebody's data")
    before = used.read_bytes()
    join = ("node", "join", invitation, *site.where, "--device", blank)

    assert f"{used} is not blank" in site.cli.fails(*join, used, "--yes")
    assert "not confirmed" in site.cli.fails(*join)
    altered = site.top / "altered"
    altered.write_text(invitation.read_text().replace("127.0.0.1", "127.0.0.2"))
    expired = site.invite("expired", expires=1)
    tiny = site.top / "tiny"
    tiny.write_bytes(bytes(4096))
    for file, bad, cause in (
        (altered, {}, "altered"),
        (invitation, {"name": "node1"}, "node1"),
        (invitation, {"listen": Address("127.0.0.1", taken_port)}, "cannot listen"),
        (invitation, {"devices": [blank, site.top / "missing"]}, "No such file"),
        (invitation, {"devices": [tiny], "force": True}, "needs at least"),
        (invitation, {"devices": [site.cluster.directory / "node1.img"], "force": True}, "in use"),
        (invitation, {"devices": []}, "--device"),
    ):
        with pytest.raises(nvstore.Error, match=cause):
            HostJoin(file, options(site, blank, **bad))

    def is_refused():
        try:
            HostJoin(expired, options(site, blank))
        except nvstore.Error as error:
            return "expired" in str(error)

    eventually(is_refused)
    assert not site.directory.exists()
    assert (used.read_bytes(), blank.stat().st_blocks) == (before, 0)
    assert [node.name for node in site.admin.nodes()] == ["node1"]

    # A drive that stops being blank while the operator thinks is not formatted.
    joiner = HostJoin(invitation, options(site, blank))
    blank.write_bytes(before)
    with pytest.raises(nvstore.Error, match="holds other data now"):
        joiner.run()
    assert blank.read_bytes() == before
    with pytest.raises(nvstore.Error, match="has been used"):
        HostJoin(
            invitation, options(site, used, name="other", output=site.top / "other", force=True)
        )
    with pytest.raises(nvstore.Error, match="holds node 'new'"):
        HostJoin(invitation, options(site, used, name="other", force=True))
    (config,) = HostJoin(invitation, options(site, used, force=True)).run()
    assert config.devices == [used]
    with pytest.raises(nvstore.Error, match="is not encrypted"):  # --encrypt comes too late.
        HostJoin(invitation, options(site, used, encrypt=True))


def test_a_node_moves_from_the_shared_key_and_then_to_a_fresh_host_with_its_data(site):
    volume, data = site.cluster.new_volume(copies=1), os.urandom(1 << 20)
    volume.write("/file", data)
    site.cluster.kill("node1")
    drive = site.cluster.directory / "node1.img"
    site.directory.mkdir()
    config = site.directory / "storage.toml"
    lines = f'# Mine.\nnode = "node1"\nlisten = "127.0.0.1:0"\ndevices = ["{drive}"]\n'
    config.write_text(f'cluster = "{site.cluster.path}"\n{lines}')

    site.operator("node", "invite", "--node", "node1", "--output", site.top / "move")
    said = site.cli("node", "join", site.top / "move", "--output", site.directory)
    assert f"no longer need {site.cluster.path}" in said
    assert config.read_text() == f'cluster = "credential/node.toml"\n{lines}'
    daemon = site.start()
    assert volume.read("/file") == data

    kill(daemon.pid)
    site.directory = site.top / "afresh"
    again = options(site, drive, name=None, force=True)
    joiner = HostJoin(site.invite(node="node1"), again)
    assert [one.action for one in joiner.drives] == [Action.KEEP]
    joiner.run()
    assert tomllib.loads((site.directory / "storage.toml").read_text())["node"] == "node1"
    site.start()
    assert volume.read("/file") == data
