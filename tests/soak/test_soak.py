"""Keeps scripts/soak working."""

import os
import shutil
import subprocess

from tests.rig import require
from tests.soak.soaking import soak


def test_a_short_soak_passes(tmp_path):
    tools = all(map(shutil.which, ("ip", "nsenter", "unshare", "fusermount3")))
    require(tools and os.access("/dev/fuse", os.W_OK), "iproute2, util-linux and FUSE")
    require(not subprocess.run(["unshare", "--net", "true"], check=False).returncode, "root")
    report = soak(tmp_path, seed=138, count=3, nodes=3, code="2+1")
    assert report["faults"].keys() == {"partition", "stop", "kill"}
