"""One soak: workloads under faults, then a check of every byte after every process is killed."""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

from tests.rig import eventually
from tests.soak.cluster import CLIENTS, Cluster
from tests.soak.faults import Faults
from tests.soak.workloads import KEEP, digest

_ROOT = Path(__file__).parents[2]
_FINISH_S = 180


def say(text):
    print(time.strftime("%X"), text, flush=True)


def soak(directory, seed, count, nodes=6, code="3+2"):
    """Return what was done, or raise if a promise was broken. The logs stay in `directory`."""
    with Cluster(directory, nodes, code) as cluster, _programs(cluster, seed) as programs:
        faults = Faults(cluster, seed, say)
        report = _work_under(programs, faults, count)
        assert not cluster.casualties(), f"see the logs of {cluster.casualties()}"
        cluster.kill(*cluster.mounts, *cluster.daemons)
        cluster.start(*cluster.daemons)
        cluster.mount(*(name for name in cluster.mounts if name.startswith(CLIENTS[0])))
        for volume, expected in report["digests"].items():
            top = directory / f"{CLIENTS[0]}-{volume}"
            # An expired checkpoint stays for as long as a killed mount might have it open.
            eventually(lambda top=top: len(os.listdir(top / "run")) <= KEEP, within_s=300)
            found = _digests(top)
            wrong = sorted({name for name, _ in found.items() ^ expected.items()})
            assert not wrong, f"on {volume}, these are not what was written: {wrong}"
        programs.stdin.close()
        assert programs.wait(_FINISH_S) == 0, "the library's programs have lost data"
        faults.heal()
        assert cluster.ask("fsck")["clean"]
        status = cluster.ask("status")
        assert status["health"] == "ok", status["problems"]
        assert not cluster.casualties(), f"see the logs of {cluster.casualties()}"
        return {
            "faults": dict(faults.inflicted),
            "steps": report["steps"],
            "longest step, s": round(report["longest_s"], 1),
            "damaged copies that scrubs found": faults.damaged_copies,
            "files checked at the end": sum(map(len, report["digests"].values())),
        }


@contextlib.contextmanager
def _programs(cluster, seed):
    module = (sys.executable, "-m", "tests.soak.workloads")
    command = cluster.network.on(CLIENTS[0], *module, cluster.directory, seed)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    programs = subprocess.Popen(command, cwd=_ROOT, env=cluster.environment, **pipes)
    try:
        _next_line(programs)
        yield programs
    finally:
        programs.kill()


def _work_under(programs, faults, count):
    while (left := count - faults.inflicted.total()) and programs.poll() is None:
        faults.round(left)
    with contextlib.suppress(BrokenPipeError):
        programs.stdin.write(b"\n")
    return json.loads(_next_line(programs))


def _next_line(programs):
    assert select.select([programs.stdout], [], [], _FINISH_S)[0], "a program hangs"
    line = programs.stdout.readline()
    assert line, "a program saw an error"
    return line


def _digests(top):
    files = (path for path in top.rglob("*") if path.is_file())
    return {str(path.relative_to(top)): digest(path.read_bytes()) for path in files}
