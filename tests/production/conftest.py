import contextlib
import subprocess

import pytest

from tests.command_line import CommandLine
from tests.rig import require


@pytest.fixture
def cli(cluster):
    command_line = CommandLine(cluster.path)
    yield command_line
    command_line.end_all()


@pytest.fixture(scope="module")
def plug_in(tmp_path_factory):
    """Gives a Host a blank drive, which is a loop device: `plug_in(host, "/dev/nvme0n1")`."""
    with contextlib.ExitStack() as stack:

        def plug(host, name):
            image = tmp_path_factory.mktemp("drive") / "image"
            with image.open("wb") as file:
                file.truncate(256 << 20)
            attach = ["losetup", "--find", "--show", image]
            attached = subprocess.run(attach, capture_output=True, text=True)
            require(attached.returncode == 0, "loop devices")
            loop = attached.stdout.strip()
            stack.callback(image.unlink)
            stack.callback(subprocess.run, ["losetup", "--detach", loop], check=True)
            subprocess.run(["cp", "-a", loop, host.path(name)], check=True)

        yield plug
