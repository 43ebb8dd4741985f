"""scripts/demo.py, which scripts/demo runs once it has installed what is missing."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.rig import require

DEMO = Path(__file__).parent.parent / "scripts/demo.py"


def start_demo(directory):
    require(os.access("/dev/fuse", os.W_OK), "FUSE")
    return subprocess.Popen(
        [sys.executable, DEMO, "--size", "5M"],
        env=os.environ | {"TMPDIR": str(directory)},
        stdout=subprocess.PIPE,
        text=True,
    )


def assert_nothing_is_left(directory):
    assert os.listdir(directory) == []
    assert str(directory) not in Path("/proc/self/mounts").read_text()
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            assert os.fsencode(directory) not in command_line.read_bytes()


def test_the_demo_restores_a_checkpoint_without_one_daemon(tmp_path):
    demo = start_demo(tmp_path)
    output = demo.communicate()[0]
    assert demo.returncode == 0, output
    assert output.index("kill -9") < output.index("Every byte is identical")
    assert output.count("MiB/s") >= 2
    assert_nothing_is_left(tmp_path)


def test_an_interrupted_demo_cleans_up_although_nobody_reads_it(tmp_path):
    demo = start_demo(tmp_path)
    assert any("checkpoint run" in line for line in demo.stdout)
    demo.stdout.close()
    demo.terminate()
    assert demo.wait() == 1
    assert_nothing_is_left(tmp_path)
