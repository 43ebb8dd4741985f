"""Programs that write through one mount and read through another, and those of `library`.

They run until a line arrives on stdin, and print a JSON report. When stdin closes, the library's
programs check their data once more.

They have a process of their own: a child that inherited their files could not start before a
mount had answered, and the mount may be waiting for that child.
"""

import hashlib
import itertools
import json
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import nvstore
from nvstore.base.units import KIB, MIB
from tests.client.fuse.calls import opened
from tests.soak.cluster import CLIENTS, VOLUMES
from tests.soak.library import Batches, MirroredDisk, Saves

KEEP = 2

_ARCHIVED_BYTES = 24 * MIB


def digest(data):
    return hashlib.sha256(data).hexdigest()


def _require(path, expected):
    if path.read_bytes() != expected:
        raise AssertionError(f"{path} is not what was written")


class Files:
    """Changes files in place, and keeps an archive that has to outlive every fault."""

    rest_s = 0.25

    def __init__(self, mounts, random):
        self.mounts, self.random, self.model = mounts, random, {}
        self._archived_bytes = 0

    def step(self):
        writer, reader = self.random.sample(self.mounts, 2)
        name = f"file{self.random.randrange(8)}"
        changes = [self._write, self._write, self._replace, self._archive, self._unpack]
        if name in self.model:
            changes += [self._scatter, self._append, self._truncate]
        self.random.choice(changes)(writer / name)
        for checked in (name, self.random.choice(list(self.model or [name]))):
            if checked in self.model:
                _require(reader / checked, self.model[checked])

    def _bytes(self):
        most = self.random.choice((100, 20 * KIB, 300 * KIB, 2 * MIB))
        return self.random.randbytes(self.random.randrange(1, most))

    def _overwrite(self, path, parts):
        content = self.model.setdefault(path.name, bytearray())
        with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
            for offset, data in parts:
                file.seek(offset)
                file.write(data)
                content.extend(bytes(max(0, offset - len(content))))
                content[offset : offset + len(data)] = data
            file.flush()
            os.fsync(file.fileno())

    def _write(self, path):
        self._overwrite(path, [(self.random.randrange(3 * MIB), self._bytes())])

    def _scatter(self, path):
        offsets = [self.random.randrange(200 * KIB) for _ in range(40)]
        self._overwrite(path, [(offset, self.random.randbytes(1500)) for offset in offsets])

    def _append(self, path):
        with path.open("ab") as file:
            file.write(data := self._bytes()[: 300 * KIB])
        self.model[path.name] += data

    def _truncate(self, path):
        os.truncate(path, size := self.random.randrange(len(self.model[path.name]) + 1))
        del self.model[path.name][size:]

    def _replace(self, path):
        (draft := path.with_name("draft")).write_bytes(data := self._bytes())
        draft.rename(path)
        self.model[path.name] = bytearray(data)

    def _unpack(self, path):
        """So many in a row that a mount of either kind is delegated the directory."""
        (top := path.with_name(f"tree{self.random.randrange(4)}")).mkdir(exist_ok=True)
        for old in list(top.iterdir()):
            old.unlink()
        for number in range(16):
            with (top / str(number)).open("xb") as file:
                file.write(data := self.random.randbytes(self.random.randrange(9 * KIB)))
            self.model[f"{top.name}/{number}"] = data

    def _archive(self, path):
        data = self._bytes()[: 2 * MIB if self._archived_bytes < _ARCHIVED_BYTES else 20 * KIB]
        path.with_name(name := f"kept{len(self.model)}").write_bytes(data)
        self.model[name] = data
        self._archived_bytes += len(data)


class Training:
    """Two ranks, one on each mount, save checkpoints and read each other's files."""

    rest_s = 1.5

    def __init__(self, mounts, random):
        self.mounts, self.random, self.model = mounts, random, {}
        self._numbers = itertools.count()

    def step(self):
        place = f"run/step-{next(self._numbers)}"
        states = [self.random.randbytes(size) for size in (50 * KIB, 5 * MIB)]
        self.random.shuffle(states)

        def save(rank):
            terms = {"rank": rank, "world_size": 2, "attempt": "soak", "keep": KEEP}
            with nvstore.checkpoint(self.mounts[rank] / place, **terms) as checkpoint:
                (checkpoint.dir / f"rank{rank}").write_bytes(states[rank])
            _require(self.mounts[rank] / place / f"rank{1 - rank}", states[1 - rank])

        with ThreadPoolExecutor() as threads:
            list(threads.map(save, (0, 1)))
        self.model = dict(list(self.model.items())[-2:])
        self.model |= {f"{place}/rank{rank}": state for rank, state in enumerate(states)}


def main(directory, seed):
    report = {"steps": {}, "longest_s": 0, "digests": {volume: {} for volume in VOLUMES}}
    over = threading.Event()

    def work(name, workload):
        steps = 0
        try:
            while not (steps and over.wait(workload.rest_s)):
                started = time.monotonic()
                workload.step()
                steps += 1
                report["longest_s"] = max(report["longest_s"], time.monotonic() - started)
        except Exception:
            print(time.strftime("%X"), name, "failed:", traceback.format_exc(), file=sys.stderr)
            os._exit(1)
        report["steps"][name] = steps

    def work_on_mounts(kind, volume):
        mounts = [directory / f"{client}-{volume}" for client in CLIENTS]
        name = f"{kind.__name__.lower()} on {volume}"
        work(name, workload := kind(mounts, Random(f"{seed} {name}")))
        for mount in mounts:  # They are about to be killed.
            with opened(mount, os.O_RDONLY) as descriptor:
                os.fsync(descriptor)
        report["digests"][volume].update({k: digest(v) for k, v in workload.model.items()})

    kinds = {"batches": Batches, "mirrored disk": MirroredDisk, "PyTorch's saves": Saves}
    programs = {name: kind(directory, Random(f"{seed} {name}")) for name, kind in kinds.items()}
    pairs = list(itertools.product((Files, Training), VOLUMES))
    with ThreadPoolExecutor(len(pairs) + len(programs)) as threads:
        running = [threads.submit(work_on_mounts, *pair) for pair in pairs]
        running += [threads.submit(work, *named) for named in programs.items()]
        print("started", flush=True)
        sys.stdin.readline()
        over.set()
    for one in running:
        one.result()
    print(json.dumps(report), flush=True)
    sys.stdin.read()
    for program in programs.values():
        program.check()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
