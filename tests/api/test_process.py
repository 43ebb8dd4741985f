"""The library in a process that forks, is interrupted and exits."""

import multiprocessing
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import nvstore
from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from tests.rig import eventually


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_importing_nvstore_needs_no_framework():
    script = """
import sys
from nvstore import *
print({"torch", "transformers", "lightning", "numpy"} & set(sys.modules))
"""
    assert python(script).communicate() == ("set()\n", "")


def test_exit_stores_open_files_and_serves_every_exit_handler(cluster, volume):
    script = """
import atexit, sys
atexit.register(lambda: volume.write("/last", b"words"))
import nvstore
volume = nvstore.connect(sys.argv[1]).volume(sys.argv[2])
file = volume.open("/open", "wb")
file.write(b"pending")
"""
    assert python(script, cluster.path, volume.name).communicate() == ("", "")
    assert volume.read_many(["/open", "/last"]) == [b"pending", b"words"]


def test_objects_that_outlive_the_librarys_modules_end_quietly(cluster, volume):
    script = """
import os, sys, nvstore
volume = nvstore.connect(sys.argv[1]).volume(sys.argv[2])
os.kept = [volume, volume.open("/open", "wb"), volume.open_directory("/"), *sys.modules.values()]
"""
    assert python(script, cluster.path, volume.name).communicate() == ("", "")


def test_a_forked_worker_ends_its_lease(cluster, volume):
    worker = multiprocessing.get_context("fork").Process(target=volume.write, args=("/a", b"1"))
    worker.start()
    worker.join()
    assert volume.read("/a") == b"1"
    assert cluster.query("SELECT id FROM leases WHERE pid = ?", worker.pid) == []


def test_a_file_may_be_closed_after_its_cluster(cluster, volume):
    with nvstore.connect(cluster.path) as other:
        file = other.volume(volume.name).open("/a", "wb")
        file.write(b"pending")
    file.close()
    assert volume.read("/a") == b"pending"


def test_ctrl_c_ends_a_process_that_is_still_connecting(cluster, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = Address(*silent.getsockname())
        replace(ClusterFile.load(cluster.path), meta=(address,)).save(tmp_path / "silent.toml")
        script = "import nvstore, sys; nvstore.connect(sys.argv[1], connect_timeout='1h')"
        process = python(script, tmp_path / "silent.toml")
        try:
            with silent.accept()[0]:
                process.send_signal(signal.SIGINT)
                assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


def test_ctrl_c_in_a_vote_aborts_the_round_and_leaves_the_library_usable(cluster, volume):
    script = """
import nvstore, sys
volume = nvstore.connect(sys.argv[1]).volume(sys.argv[2])
try:
    with volume.checkpoint("/a", rank=0, world_size=2, attempt="one"):
        print("joined", flush=True)
except KeyboardInterrupt:
    volume.write("/after", b"usable")
"""
    process = python(script, cluster.path, volume.name)
    try:
        process.stdout.readline()
        eventually(lambda: volume.checkpoints.show("/a").round.ranks[0].state == "voted")
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("", "")
    finally:
        process.kill()
    assert volume.checkpoints.show("/a").round.outcome.at_fault == (0,)
    assert volume.read("/after") == b"usable"
