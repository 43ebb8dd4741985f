"""`nvstore top`, `client` and `doctor`."""

import fcntl
import json
import os
import pty
import socket
import struct
import termios
from dataclasses import replace

import pytest

from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import CheckpointAborted
from nvstore.base.units import MIB
from nvstore.base.version import VERSION
from nvstore.protocol.watching import ListClients
from nvstore_client.cli import main, top
from nvstore_client.doctor import cluster_checks, mount_checks
from tests.production.top import view_across
from tests.rig import eventually, stopped


def clients_of(cli, volume, kind):
    listed = json.loads(cli("client", "list", "--json"))
    return [one for one in listed if (one["volume"], one["kind"]) == (volume.name, kind)]


def test_top_shows_an_open_round_and_the_traffic_of_each_node(
    cli, cluster, volume, monkeypatch, capsys
):
    with (
        pytest.raises(CheckpointAborted),
        volume.checkpoint("/run/step\x1b[2J", rank=0, world_size=2, attempt="a") as checkpoint,
    ):
        view = view_across(lambda: volume.write("/load", bytes(MIB)), cluster, monkeypatch, capsys)
        text = cli("top", "--interval", "0.1")
        checkpoint.write("file", b"x")
        (own,) = clients_of(cli, volume, "library")
        cli("client", "evict", own["id"], "--yes")
    (seen,) = [one for one in view["rounds"] if one["volume"] == volume.name]
    assert (seen["joined"], seen["world_size"]) == (1, 2)
    assert sum(node["rates"]["write_bytes_per_s"] for node in view["nodes"]) >= 2 * MIB
    assert view["meta"]["rates"]["requests_per_s"] > 0
    assert r"step\x1b[2J" in text
    assert "\x1b" not in text


def test_top_marks_counts_of_clients_when_it_has_not_seen_them_all(
    own_cluster, monkeypatch, capsys
):
    cluster = own_cluster(nodes=1, size="64M")
    (volume := cluster.new_volume(copies=1)).write("/file", b"x")
    monkeypatch.setenv("NVSTORE_CLUSTER", str(cluster.path))

    def count_shown():
        assert main._run(["top", "--interval", "0.1"]) == 0
        lines = capsys.readouterr().out.splitlines()
        return next(line for line in lines if line.startswith(volume.name)).split()[-1]

    assert count_shown() == "1"
    monkeypatch.setattr(top, "MAX_LISTED", len(cluster.admin.call(ListClients()).clients))
    assert count_shown() == "1+"


def test_top_fits_a_terminal_and_gives_it_back(cli, volume):
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as terminal, open(theirs, "rb") as other_end:
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 14, 100, 0, 0))
        modes = termios.tcgetattr(other_end)
        watching = cli.start(
            "top", "--interval=0.1", stdin=theirs, stdout=theirs, env={"LINES": ""}
        )
        shown = b""
        while shown.count(b"\x1b[H") < 3:
            shown += terminal.read(1 << 16)
        terminal.write(b"q")
        while b"\x1b[?1049l" not in shown:
            shown += terminal.read(1 << 16)
        assert watching.wait() == 0
        assert termios.tcgetattr(other_end) == modes
    frame = shown.split(b"\x1b[H")[2]
    assert frame.count(b"\n") < 14
    assert b"and 2 more" in frame


def test_an_evicted_mount_loses_its_locks_and_stays_out(cli, volume, mount_volume):
    evicted, other = mount_volume(), mount_volume()
    with open(evicted / "lock", "wb") as held, open(other / "lock", "rb") as wanted:
        fcntl.flock(held, fcntl.LOCK_EX)
        (client,) = [one for one in clients_of(cli, volume, "mount") if one["locks"]]
        assert (client["place"], client["version"]) == (str(evicted), VERSION)
        assert "--yes" in cli.fails("client", "evict", client["id"])
        with pytest.raises(BlockingIOError):
            fcntl.flock(wanted, fcntl.LOCK_EX | fcntl.LOCK_NB)
        cli("client", "evict", client["id"], "--yes")
        fcntl.flock(wanted, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(OSError, match=r"denied|Input/output"):
            os.mkdir(evicted / "later")
        with pytest.raises(OSError, match=r"denied|Input/output"):
            held.close()
    eventually(lambda: "evicted" in mount_checks.check(mount_checks.around(evicted)).detail)
    assert [one["place"] for one in clients_of(cli, volume, "mount")] == [str(other)]
    assert "no client" in cli.fails("client", "evict", client["id"], "--yes")
    assert "not a client's id" in cli.fails("client", "evict", "f" * 16, status=2)


def test_doctor_names_a_dead_node_a_dead_address_and_an_open_key(
    own_cluster, monkeypatch, tmp_path
):
    cluster = own_cluster(nodes=2, size="64M")

    monkeypatch.setattr(cluster_checks, "_PATIENCE_S", 60)  # What is dead here refuses at once.

    def verdicts(path):
        monkeypatch.setenv("NVSTORE_CLUSTER", str(path))
        found = {finding.check: finding.verdict for finding in cluster_checks.run()}
        return [*map(found.get, ("cluster file", "metadata", "node node1", "node node2"))]

    assert verdicts(cluster.path) == ["ok"] * 4
    cluster.kill("node2")
    file, other = ClusterFile.load(cluster.path), tmp_path / "other.toml"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        replace(file, meta=(Address(*closed.getsockname()), *file.meta)).save(other)
        other.chmod(0o644)
        assert verdicts(other) == ["fail", "warn", "ok", "fail"]
    replace(file, key=bytes(32)).save(other)
    assert verdicts(other) == ["ok", "fail", None, None]


def test_doctor_checks_the_mount_that_a_path_is_in(
    cli, cluster, mount_volume, tmp_path, monkeypatch
):
    directory = mount_volume()
    (tmp_path / "link").symlink_to(directory)
    assert "not in an nvstore mount" in cli.fails("doctor", tmp_path)

    def passes():
        elsewhere = {"NVSTORE_CLUSTER": "/nowhere"}
        report = cli.start("doctor", tmp_path / "link/absent", "--json", env=elsewhere)
        found = {one["check"]: one["verdict"] for one in json.load(report.stdout)["checks"]}
        assert [check for check in found if check.startswith("mount")] == [f"mount {directory}"]
        return found[f"mount {directory}"] == found.get("metadata") == "ok"

    eventually(passes, within_s=60)
    monkeypatch.setattr(mount_checks, "_PATIENCE_S", 0.2)
    with stopped(cluster.mount_pid(directory)):
        mounted = mount_checks.around(tmp_path / "link/absent")
        eventually(lambda: "stopped" in mount_checks.check(mounted).detail)
