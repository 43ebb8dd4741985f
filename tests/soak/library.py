"""The soak's programs that need no mount. Each checks after a step what it has been promised."""

import itertools
import subprocess

import nvstore
from nvstore.base.units import KIB, MIB
from tests.rig import NVSTORE

DISK_BYTES = 8 * MIB


def require_same(found, expected, what):
    if found != expected:
        raise AssertionError(f"{what} is not what was written")


class Program:
    """It makes no change in `check`, which also runs after every process has been killed."""

    rest_s = 1.5

    def __init__(self, directory, random):
        self.directory, self.random, self.cluster = directory, random, nvstore.connect()


class Batches(Program):
    """A user who has logged in writes and removes trees of small files."""

    def __init__(self, directory, random):
        super().__init__(directory, random)
        self.volume = nvstore.connect(directory / "login.toml").volume("batches")
        self.trees = {}

    def step(self):
        if self.trees.pop(top := f"tree{self.random.randrange(4)}", None):
            self.volume.rmtree(top)
        sizes = [self.random.randrange(self.random.choice((9, 90)) * KIB) for _ in range(40)]
        files = {f"{top}/{n % 3}/{n}": self.random.randbytes(size) for n, size in enumerate(sizes)}
        self.volume.write_many(files)
        self.trees[top] = files
        self.check()

    def check(self):
        require_same(sorted(self.volume.listdir()), sorted(self.trees), "the list of trees")
        for top, files in self.trees.items():
            require_same(self.volume.read_many(files), list(files.values()), top)


class MirroredDisk(Program):
    """Writes and discards on a block volume, which is then mirrored."""

    def __init__(self, directory, random):
        super().__init__(directory, random)
        self.disk, self.model = self.cluster.volume("disk").attach(), bytearray(DISK_BYTES)
        self.mirrored = None

    def step(self):
        for _ in range(20):
            start = self.random.randrange(DISK_BYTES // 512) * 512
            length = min(self.random.choice((512, 4 * KIB, 4 * KIB, 300 * KIB)), DISK_BYTES - start)
            if self.random.random() < 0.1:
                self.disk.discard(start, length)
                self.model[start : start + length] = bytes(length)
            else:
                self.disk.write(start, data := self.random.randbytes(length))
                self.model[start : start + length] = data
        self.disk.flush()
        if self.mirrored is None or self.random.random() < 0.1:
            self._mirror()
        self.check()

    def check(self):
        require_same(self.disk.read(0, DISK_BYTES), self.model, "the disk")
        for start in self.random.sample(range(0, DISK_BYTES, 4 * KIB), 100):  # The fast path.
            require_same(self.disk.read(start, 4 * KIB), self.model[start:][: 4 * KIB], "a block")

    def _mirror(self):
        far = self.directory / "cluster.toml"
        command = [*NVSTORE, "mirror", "run", "disk", "--to", far, "--as", "mirror"]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
        with self.cluster.volume("mirror").attach(read_only=True) as mirror:
            require_same(mirror.read(0, DISK_BYTES), self.model, "the mirror")
        self.mirrored = True


class Saves(Program):
    """PyTorch saves a model of which half is frozen, and sends only what has changed."""

    rest_s = 3

    def __init__(self, directory, random):
        super().__init__(directory, random)
        self.state, self._numbers = {"frozen": self._tensor()}, itertools.count()

    def step(self):
        import torch.distributed.checkpoint as dcp

        from nvstore.torch import StorageWriter

        self.state["trained"] = self._tensor()
        place = f"saves:/run/step-{next(self._numbers)}"
        writer = StorageWriter(place, keep=2, incremental=True, cluster=self.cluster)
        dcp.save(self.state, storage_writer=writer, no_dist=True)
        self.check()

    def check(self):
        import torch.distributed.checkpoint as dcp

        from nvstore.torch import StorageReader, latest_checkpoint

        loaded = {name: tensor.new_zeros(tensor.shape) for name, tensor in self.state.items()}
        newest = latest_checkpoint("saves:/run", cluster=self.cluster)
        dcp.load(loaded, storage_reader=StorageReader(newest, cluster=self.cluster), no_dist=True)
        for name, tensor in self.state.items():
            require_same(loaded[name].numpy().tobytes(), tensor.numpy().tobytes(), name)

    def _tensor(self):
        import torch

        return torch.frombuffer(bytearray(self.random.randbytes(3 * MIB)), dtype=torch.uint8)
