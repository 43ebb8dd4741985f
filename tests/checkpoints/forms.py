"""Ranks in the library form and the mount form, as threads and as processes that can be killed."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nvstore

_RANK = """
import sys, nvstore
place, rank, world_size, cluster, volume = sys.argv[1:]
seat = dict(rank=int(rank), world_size=int(world_size), attempt="job", overwrite=True)
form = nvstore.connect(cluster).volume(volume) if volume else nvstore
with form.checkpoint(place, **seat) as round:
    if volume:
        round.write(f"rank{rank}", b"new")
    else:
        (round.dir / f"rank{rank}").write_bytes(b"new")
    print("written", flush=True)
    sys.stdin.readline()
"""


class Form:
    """Checkpoints in one directory, which `mounts` shows twice and `volume` has at `path`."""

    def __init__(self, mounted, cluster, volume, mounts):
        self.mounted, self.cluster, self.volume, self.mounts = mounted, cluster, volume, mounts
        self.path = f"/{mounts[0].name}"

    def place(self, name, rank=0):
        return self.mounts[rank % 2] / name if self.mounted else f"{self.path}/{name}"

    def round(self, name, rank, world_size, **terms):
        opener = nvstore if self.mounted else self.volume
        terms = {"attempt": "job", "timeout": 60} | terms
        return opener.checkpoint(self.place(name, rank), rank=rank, world_size=world_size, **terms)

    def write(self, checkpoint, data):
        if self.mounted:
            (checkpoint.dir / f"rank{checkpoint.rank}").write_bytes(data)
        else:
            checkpoint.write(f"rank{checkpoint.rank}", data)

    def save(self, name, data, rank=0, world_size=1, **terms):
        with self.round(name, rank, world_size, **terms) as checkpoint:
            self.write(checkpoint, data)

    def start(self, *arguments, **terms):
        """Save in a thread, and return its future."""
        threads = ThreadPoolExecutor(1)
        future = threads.submit(self.save, *arguments, **terms)
        threads.shutdown(wait=False)
        return future

    @contextlib.contextmanager
    def process(self, name, rank, world_size):
        """Yield a rank that has written its file. It votes when it is sent a line."""
        arguments = (self.place(name, rank), rank, world_size, self.cluster.path)
        command = [sys.executable, "-c", _RANK, *map(str, arguments)]
        command.append("" if self.mounted else self.volume.name)
        with subprocess.Popen(command, stdin=-1, stdout=-1, bufsize=0) as process:
            try:
                assert process.stdout.readline() == b"written\n"
                yield process
            finally:
                process.kill()

    def voted(self, name):
        with contextlib.suppress(FileNotFoundError):
            record = self.volume.checkpoints.show(f"{self.path}/{name}").round
            if record.outcome.state == "open":
                return [one.rank for one in record.ranks if one.state == "voted"]
        return []

    def visible(self):
        """All files that can be listed, on which both mounts and the library agree."""
        first, second = (
            {str(path.relative_to(top)): path.read_bytes() for path in top.glob("*/*")}
            for top in self.mounts
        )
        assert first == second == {name: self.volume.read(f"{self.path}/{name}") for name in first}
        assert sorted(os.listdir(self.mounts[1])) == sorted(self.volume.listdir(self.path))
        return first
