import contextlib
import os
import shutil
import subprocess

import pytest

from tests.daemon.storage.rig import cluster_without_server


def _cannot_run(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def cluster_file(tmp_path):
    with cluster_without_server() as cluster:
        cluster.save(tmp_path / "cluster.toml")
        yield tmp_path / "cluster.toml"


@pytest.fixture
def system_tool():
    """Run a program of the system, and return its output."""

    def run(name, *arguments, check=True):
        program = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
        if program is None:
            _cannot_run(f"{name} is not installed")
        done = subprocess.run([program, *arguments], capture_output=True, text=True, check=check)
        return done.stdout.strip()

    return run


@pytest.fixture
def attach_loop(system_tool):
    """Attach a file to a loop device until the test ends."""

    def attach(path):
        try:
            device = system_tool("losetup", "--find", "--show", path)
        except subprocess.CalledProcessError as error:
            _cannot_run(f"cannot attach a loop device: {error.stderr.strip()}")
        attached.callback(system_tool, "losetup", "--detach", device)
        return device

    with contextlib.ExitStack() as attached:
        yield attach
