"""`nvstore device add` and `device replace`, on a daemon that runs."""

import dataclasses
import os
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

import nvstore
from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.protocol.nodes import DeviceMode
from nvstore_client.joining.changes import Changes, require_removed
from nvstore_client.joining.drives import Action
from nvstore_client.joining.join import HostJoin, Options
from nvstore_client.joining.node import LocalNode
from nvstore_client.joining.server import ServerView
from tests.rig import eventually, kill


def listed(config):
    return [path.rpartition("/")[2] for path in tomllib.loads(config.read_text())["devices"]]


def join(site, *names, encrypt=None):
    options = Options(list(map(site.drive, names)), encrypt=encrypt, name="new", daemons=1)
    options = dataclasses.replace(options, listen=Address("127.0.0.1", 0), output=site.directory)
    HostJoin(site.invite(), options).run()
    return site.directory / "storage.toml"


def test_a_joined_host_adds_and_replaces_encrypted_drives_under_reads(site):
    join(site, "a", encrypt=True)
    daemon, (old,) = site.start(), site.await_devices("a").values()
    volume = site.cluster.new_volume(copies=2)
    files = {f"/{number}": os.urandom(1 << 19) for number in range(4)}
    for path, data in files.items():
        volume.write(path, data)

    def read_until_told():
        while not enough.wait(0.05):
            assert volume.read_many(files) == list(files.values())

    enough = threading.Event()
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read_until_told)
        try:
            assert "format, encrypted" in site.cli("device", "add", site.drive("b"), "--yes")
            site.cli("device", "replace", site.top / "a", site.drive("c"), "--yes")
        finally:
            enough.set()
    reader.result()

    assert all(device.encrypted for device in site.await_devices("b", "c").values())
    assert listed(site.directory / "storage.toml") == ["b", "c"]
    assert daemon.poll() is None
    assert (site.cluster.directory / "joined.log").read_text().count("/b is device") == 1
    changes = Changes(LocalNode.find(site.directory))
    with pytest.raises(nvstore.Error, match="not blank"):  # It is released, and was served.
        changes.choose([site.top / "a"], force=False, encrypt=None)
    with pytest.raises(nvstore.Error, match="is to be replaced"):
        changes.choose_for(changes.find(str(b := site.top / "b"), b), b, True, None)
    assert changes.find(f"{old.id:016x}", site.top / "c").mode == DeviceMode.REMOVED

    eventually(lambda: old.id not in {device.id for device in site.admin.devices()}, 60)
    assert "Wiped" in site.cli("device", "wipe", site.top / "a", "--yes")
    credential = ClusterFile.load(site.directory / "credential/node.toml")
    (foreign,) = site.await_devices("node1.img", node="node1").values()
    with pytest.raises(nvstore.NotFound):
        ServerView(credential, "new").retire(foreign, print)
    with pytest.raises(nvstore.AccessDenied):
        ServerView(credential, "node1").retire(foreign, print)
    eventually(lambda: not site.admin.status().degraded_extents, 60)
    site.cluster.kill("node1")
    with pytest.raises(nvstore.Error, match="not a removed device of this node"):
        require_removed(site.cluster.directory / "node1.img", credential)
    assert volume.read_many(files) == list(files.values())


def test_a_shared_key_host_replaces_a_dead_drive_but_never_the_last_of_any_data(site):
    cluster, config = site.cluster, site.cluster.directory / "node1.toml"
    volume, data = cluster.new_volume(copies=1), os.urandom(1 << 19)
    volume.write("/file", data)
    (first,) = site.await_devices("node1.img", node="node1").values()
    site.operator("device", "add", site.drive("b"), "--config", config, "--yes")
    assert listed(config) == ["node1.img", "b"]

    # The first drive is pulled. Its daemon lets go of it, and serves the other meanwhile.
    image, pulled = cluster.directory / "node1.img", cluster.directory / "pulled.img"
    image.rename(pulled)
    with image.open("wb") as blank:
        blank.truncate(48 << 20)
    config.touch()
    site.await_devices("b", node="node1")
    eventually(
        lambda: "node1.img: it has no nvstore" in (cluster.directory / "node1.log").read_text()
    )

    replace = ("device", "replace", f"{first.id:016x}", image, "--config", config, "--yes")
    assert "the last of" in site.operator.fails(*replace)
    site.await_devices("b", "node1.img", node="node1")
    assert "serve with its data" in site.operator("device", "add", pulled, "--config", config)
    assert volume.read("/file") == data
    # It is refused again whenever a late heartbeat makes the old drive seem down.
    eventually(lambda: site.operator.start(*replace).communicate()[1] == "", 120)
    assert listed(config) == ["node1.img", "b"]
    assert volume.read("/file") == data


def test_an_add_and_a_replacement_that_are_killed_go_on(site):
    config, more = join(site, "a", "b", "c"), ("--config", site.directory, "--yes")
    daemon, old = site.start(), site.await_devices("a", "b", "c")
    add = ("device", "add", site.drive("d"), *more)
    site.kill_before("storage.toml", *add)
    site.cli(*add)
    site.await_devices("a", "b", "c", "d")

    # While the host is off, `a` is swapped for a blank drive, and `b` is pulled.
    kill(daemon.pid)
    (site.top / "b").unlink()
    (site.top / "a").unlink()
    site.drive("a")
    site.start()
    site.await_devices("c", "d")
    eventually(lambda: "released" in (site.cluster.directory / "joined.log").read_text(), 60)
    changes = Changes(LocalNode.find(site.directory))
    dead = changes.find(str(a := site.top / "a"), a)
    changes.add([changes.choose_for(dead, a, False, None)], None, dead)  # It gets no further.
    site.await_devices("a", "c", "d")
    site.cli("device", "replace", a, a, *more)

    # This one gets as far as the removal, after which the cluster no longer shows the device.
    site.admin.remove_device(old["b"].id)
    site.cli("device", "replace", site.top / "b", site.drive("e"), *more)
    site.await_devices("a", "c", "d", "e")
    assert listed(config) == ["a", "c", "d", "e"]
    assert {old["a"].id, old["b"].id}.isdisjoint(device.id for device in site.admin.devices())


def test_a_drive_that_took_the_name_of_a_dead_one_stays_listed(site, monkeypatch):
    config = join(site, "a", "b")
    daemon, devices = site.start(), site.await_devices("a", "b")
    old = devices["a"]
    kill(daemon.pid)
    (site.top / "b").rename(site.top / "a")  # As the kernel numbers them at the next boot.
    site.drive("b")
    eventually(lambda: not site.devices(), 60)
    changes = Changes(LocalNode.find(site.directory))
    with pytest.raises(nvstore.Error, match="give the id"):
        changes.find(str(site.top / "a"), site.top / "b")
    with pytest.raises(nvstore.Error, match="is not encrypted"):
        changes.choose([site.top / "a"], force=True, encrypt=True)
    new = changes.choose_for(old, site.top / "b", False, None)
    changes.add([new], None, old)
    changes.retire(old, print)
    assert (new.action, listed(config)) == (Action.FORMAT, ["a", "b"])

    # A drive that works is not removed undrained, merely because its daemon is stopped.
    monkeypatch.setattr("nvstore_client.joining.server._COMING_UP_S", 0)
    with pytest.raises(nvstore.Error, match="is not up; start the daemon"):
        changes.retire(devices["b"], print)


def test_an_encrypted_node_stays_so_and_keeps_its_drives_through_a_mistaken_config(site):
    config, log = join(site, "a", encrypt=True), site.cluster.directory / "joined.log"
    (new,) = Changes(LocalNode.find(site.directory)).choose([site.drive("b")], False, None)
    assert new.encrypted  # Though the server has yet to hear of `a`.
    site.start()
    site.await_devices("a")
    text = config.read_text()
    for mistake, complaint in (
        (text[: text.rindex("]")], "keeping the devices"),
        (text.replace('/a"', '/typo"'), "releasing no drive"),
    ):
        config.write_text(mistake)
        eventually(lambda: complaint in log.read_text(), 60)  # noqa: B023
    assert "released" not in log.read_text()
