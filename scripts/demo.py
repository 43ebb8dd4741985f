"""Four ranks save a checkpoint over two mounts, a storage daemon dies, and the checkpoint loads."""

import argparse
import filecmp
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from nvstore.api.mounted import MountedCatalog
from nvstore.base.units import MIB, format_size, parse_size

RANKS = 4
NVSTORE = [sys.executable, "-P", "-m", "nvstore_client.cli"]
SAVE = 'cp "rank$NVSTORE_RANK.bin" "$NVSTORE_CHECKPOINT_DIR"'

pending_signals: list[int] = []


class Failed(Exception):
    pass


def say(line: str) -> None:
    try:
        print(line, flush=True)
    except OSError:  # The reader or the terminal has gone, which must not stop the clean-up.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def heading(text: str) -> None:
    say(f"\n== {text}")


def start(*arguments: object) -> subprocess.Popen[bytes]:
    words = [str(argument) for argument in arguments]
    say(f"$ nvstore {shlex.join(words)}")
    return subprocess.Popen([*NVSTORE, *words])


def finish(*processes: subprocess.Popen[bytes]) -> None:
    """Signals take effect only here, so that no process is started and then forgotten."""
    while any(process.poll() is None for process in processes):
        if pending_signals:
            pending_signals.clear()
            for process in processes:
                process.terminate()
            for process in processes:
                process.wait()
            raise Failed("interrupted")
        time.sleep(0.005)
    if any(process.returncode for process in processes):
        pending_signals.clear()  # Ctrl-C reaches the commands too, and must spare the clean-up.
        raise Failed("a command failed; its reason is above")


def nvstore(*arguments: object) -> None:
    finish(start(*arguments))


def print_rate(verb: str, size_bytes: int, seconds: float) -> None:
    rate = size_bytes / MIB / seconds
    say(f"{verb} {format_size(size_bytes)} in {seconds:.2f} s: {rate:.0f} MiB/s")


def mount(directory: str, cleanup: ExitStack) -> None:
    os.mkdir(directory)
    cleanup.callback(unmount, directory)
    nvstore("mount", "train", directory)


def unmount(directory: str) -> None:
    if os.fsencode(os.path.abspath(directory)) in mount_points():
        nvstore("umount", directory)


def mount_points() -> list[bytes]:
    # Unlike os.path.ismount, this also finds a mount whose process has died.
    lines = Path("/proc/self/mounts").read_bytes().splitlines()
    return [line.split(b" ")[1].decode("unicode_escape").encode("latin-1") for line in lines]


def stop_cluster() -> None:
    if Path("cluster/cluster.toml").exists():
        nvstore("local", "down", "cluster")


def make_state(shard_bytes: int) -> None:
    for rank in range(RANKS):
        with open(f"rank{rank}.bin", "wb") as file:
            for offset in range(0, shard_bytes, MIB):
                file.write(random.randbytes(min(MIB, shard_bytes - offset)))
            os.fsync(file.fileno())  # Else its write-back would slow the save.


def save(total_bytes: int) -> None:
    ranks = [
        start(
            *("checkpoint", "run", f"{'ab'[rank % 2]}/run1/step-100", "--rank", rank),
            *("--world-size", RANKS, "--attempt", "demo", "--", "sh", "-c", SAVE),
        )
        for rank in range(RANKS)
    ]
    finish(*ranks)
    round = MountedCatalog().show("a/run1/step-100").round
    assert round is not None
    seconds = (round.ended_ns - round.opened_ns) / 1e9
    print_rate("From the first join to publication, saved", total_bytes, seconds)


def restore(total_bytes: int) -> None:
    nvstore("checkpoint", "latest", "c/run1")
    os.mkdir("restored")
    names = [f"rank{rank}.bin" for rank in range(RANKS)]
    started = time.monotonic()
    finish(*(subprocess.Popen(["cp", f"c/run1/step-100/{name}", "restored"]) for name in names))
    print_rate("Restored", total_bytes, time.monotonic() - started)
    for name in names:
        if not filecmp.cmp(name, f"restored/{name}", shallow=False):
            raise Failed(f"{name} differs from what was saved")
    say("Every byte is identical to what was saved.")


def demonstrate(shard_bytes: int, cleanup: ExitStack) -> None:
    total_bytes = RANKS * shard_bytes
    heading("Start a metadata server and three storage daemons")
    cleanup.callback(stop_cluster)
    nvstore("local", "up", "cluster", "--nodes", 3, "--size", f"{total_bytes // MIB + 256}M")
    os.environ["NVSTORE_CLUSTER"] = os.path.abspath("cluster/cluster.toml")
    nvstore("volume", "create", "train", "--copies", 2)

    heading("Mount the volume twice, as two GPU nodes would")
    mount("a", cleanup)
    mount("b", cleanup)

    heading(f"Save one checkpoint from {RANKS} ranks")
    make_state(shard_bytes)
    save(total_bytes)
    nvstore("checkpoint", "show", "a/run1/step-100")

    heading("Kill a storage daemon")
    pid = int(Path("cluster/node1.pid").read_text())
    say(f"$ kill -9 {pid}")
    os.kill(pid, signal.SIGKILL)

    heading("Restore through a new mount, which has nothing cached")
    mount("c", cleanup)
    restore(total_bytes)


def remove_unless_mounted(directory: Path) -> None:
    if any(Path(os.fsdecode(point)).is_relative_to(directory) for point in mount_points()):
        print(f"demo: something is still mounted in {directory}, so it stays", file=sys.stderr)
    else:
        shutil.rmtree(directory)
        say(f"Removed {directory}.")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--size", type=parse_size, default="256M", help="for each rank: 256M")
    shard_bytes = parser.parse_args().size
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: pending_signals.append(received))
    try:
        with ExitStack() as cleanup:
            # /tmp is often memory, which is small and says nothing about disks.
            parent = os.environ.get("TMPDIR") or "/var/tmp"
            directory = Path(tempfile.mkdtemp(prefix="nvstore-demo-", dir=parent)).resolve()
            cleanup.callback(remove_unless_mounted, directory)
            os.chdir(directory)
            demonstrate(shard_bytes, cleanup)
            heading("Clean up")
    except (Failed, OSError) as error:
        print(f"demo: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
