"""A throwaway MooseFS to compare with: a master and three chunk servers that fsync."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench
from tests.rig import eventually

# MooseFS refuses a master on a loopback address, so it gets an unconnected network namespace.
_MASTER = "10.99.0.1"
_CHUNK_SERVERS = 3
_EMPTY_METADATA = Path("/var/lib/mfs/metadata.mfs.empty")


@contextlib.contextmanager
def moosefs(bench: Bench, copies: int, mounts: int = 2) -> Iterator[list[Path]]:
    """Yield mounts of one file system."""
    with contextlib.ExitStack() as stack:
        top = Path(stack.enter_context(bench.scratch()))
        inside = _namespace(stack)
        (top / "master").mkdir()
        shutil.copy(_EMPTY_METADATA, top / "master" / "metadata.mfs")
        (top / "exports").write_text("* / rw,alldirs,admin,maproot=0:0\n")
        master = {"EXPORTS_FILENAME": top / "exports", "TOPOLOGY_FILENAME": os.devnull}
        _serve(stack, [*inside, "mfsmaster"], top / "master", master)
        eventually(lambda: _connections(inside, "listening", 9420))
        for number in range(_CHUNK_SERVERS):
            home, disk = top / f"chunks{number}", top / f"disk{number}"
            home.mkdir()
            disk.mkdir()
            (home / "disks").write_text(f"{disk}\n")
            settings = {
                "HDD_CONF_FILENAME": home / "disks",
                "HDD_FSYNC_BEFORE_CLOSE": 1,
                "MASTER_HOST": _MASTER,
                "CSSERV_LISTEN_PORT": 9500 + number,
            }
            _serve(stack, [*inside, "mfschunkserver"], home, settings)
        eventually(lambda: _connections(inside, "established", 9420) == _CHUNK_SERVERS)
        points = [top / f"mount{number}" for number in range(mounts)]
        for mount in points:
            mount.mkdir()
            _quietly(*inside, "mfsmount", mount, "-H", _MASTER, "-o", "mfsnice=0")
            stack.callback(subprocess.run, ["umount", "--lazy", mount], check=False)
        _quietly(*inside, "mfssetgoal", str(copies), points[0])
        _quietly(*inside, "mfssettrashtime", "0", points[0])
        eventually(lambda: _accepts_data(points[0]), within_s=120)
        yield points


def _namespace(stack: contextlib.ExitStack) -> list[str]:
    name = f"nvstore-bench-{os.getpid()}"
    _quietly("ip", "netns", "add", name)
    stack.callback(_quietly, "ip", "netns", "delete", name)
    _quietly("ip", "-n", name, "link", "set", "lo", "up")
    _quietly("ip", "-n", name, "address", "add", f"{_MASTER}/32", "dev", "lo")
    return ["nsenter", f"--net=/run/netns/{name}"]


def _serve(
    stack: contextlib.ExitStack, command: list[str], home: Path, settings: dict[str, object]
) -> None:
    # It runs at the priority that nvstore's daemons have.
    basics = {"WORKING_USER": "root", "WORKING_GROUP": "root", "NICE_LEVEL": 0, "DATA_PATH": home}
    config = home / "server.cfg"
    config.write_text("".join(f"{key} = {value}\n" for key, value in (basics | settings).items()))
    log = stack.enter_context((home / "log").open("wb"))
    server = subprocess.Popen([*command, "-f", "-c", config], stdout=log, stderr=log)
    stack.enter_context(server)
    stack.callback(server.kill)


def _connections(inside: list[str], state: str, port: int) -> int:
    command = [*inside, "ss", "-Htn", "state", state, f"sport = :{port}"]
    return len(subprocess.check_output(command).splitlines())


def _accepts_data(mount: Path) -> bool:
    with contextlib.suppress(OSError), (mount / "probe").open("wb", buffering=0) as probe:
        probe.write(b"probe")
        os.fsync(probe.fileno())
        (mount / "probe").unlink()
        return True
    return False


def _quietly(*command: str | Path) -> None:
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
