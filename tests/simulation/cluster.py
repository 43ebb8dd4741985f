"""The real daemons and clients in one thread, on a simulated network, clock and disks."""

import contextlib
import itertools
import sqlite3
from collections import Counter
from random import Random

import trio

from nvstore.base.address import META_PORT, STORAGE_PORT, Address
from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Error
from nvstore.base.system import System
from nvstore.base.tasks import Promise
from nvstore.base.units import MIB
from nvstore.fs.filesystem import open_filesystem
from nvstore.fs.settings import Settings
from nvstore.protocol.nodes import GetStatus
from nvstore.protocol.volumes import CreateVolume
from nvstore.rpc.client import Channel, Endpoint
from nvstore_daemon.meta.config import MetaConfig
from nvstore_daemon.meta.server import serve
from nvstore_daemon.storage.config import StorageConfig
from nvstore_daemon.storage.recovery import initialize, recover
from nvstore_daemon.storage.server import serve_disks
from tests.simulation.client import Client
from tests.simulation.disk import SimulatedDisk
from tests.simulation.network import Host, SimulatedNetwork

NODES = ("node1", "node2", "node3")
VOLUME = "train"

_CLUSTER = ClusterFile(b"the cluster's id", bytes(range(32)), (Address("meta", META_PORT),))
_DISK_BYTES = 64 * MIB
_START_NS = 1_800_000_000 * 10**9


class SimulatedSystem(System):
    def __init__(self, random):
        self._random = random
        self._readings = itertools.count()

    def now_ns(self):
        return _START_NS + int(trio.current_time() * 1e9) + next(self._readings)

    def random_bytes(self, count):
        return self._random.randbytes(count)

    async def run_blocking(self, function, *arguments):
        """It takes time, and others run before and after, as they would beside a thread."""
        with trio.CancelScope(shield=True):
            await trio.sleep(self._random.random() * 0.001)
        result = function(*arguments)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return result


class _Process:
    def __init__(self, host):
        self.host = host
        self.scope = trio.CancelScope()
        self.ended = trio.Event()

    async def run(self, main, *arguments, task_status):
        try:
            with self.scope:
                await main(*arguments, task_status=task_status)
        finally:
            self.ended.set()


class Simulation:
    """Three nodes and a volume of two copies. The daemons are `meta` and those in NODES."""

    def __init__(self, directory, seed, nursery):
        self.random = Random(seed)
        self.network = SimulatedNetwork(Random(f"network {seed}"))
        self.database = directory / "meta.db"
        self.disks = {node: SimulatedDisk(_DISK_BYTES // BLOCK_BYTES, node) for node in NODES}
        self.expected_faults = set()
        self._system = SimulatedSystem(Random(f"system {seed}"))
        self._nursery = nursery
        self._processes = {}
        self._numbers = itertools.count(1)

    async def boot(self):
        for disk in self.disks.values():
            initialize(disk, _CLUSTER.cluster_id, self._system)
        await self.start("meta", *NODES)
        self.admin = await self.client("")
        await self.until(lambda: len(self.query("SELECT id FROM devices")) == len(NODES))
        await self.admin.call(CreateVolume(VOLUME, copies=2))

    async def start(self, *daemons):
        for name in daemons:
            if name == "meta":
                await self._spawn(
                    name, serve, MetaConfig(_CLUSTER, _CLUSTER.meta[0], self.database)
                )
            else:
                config = StorageConfig(_CLUSTER, name, listen=Address(name, STORAGE_PORT))
                await self._spawn(name, serve_disks, config, [self.disks[name]])

    async def client(self, volume=VOLUME, *, mount=False, **settings):
        """With `mount`, it caches under recall as a mount does."""
        name = f"client{next(self._numbers)}"
        settings = Settings(mount=name if mount else "", **settings)
        opened = await self._spawn(name, _serve_client, volume, settings)
        if isinstance(opened, Error):
            raise opened
        return Client(name, opened)

    def channel(self):
        """A connection to the metadata server that keeps none of a client's rules."""
        endpoint = Endpoint(_CLUSTER, Host(self.network, "bare"), self._system)
        return Channel(endpoint, _CLUSTER.meta, self._nursery)

    async def kill(self, *names):
        """A storage node loses power as well."""
        killed = [self._processes.pop(name) for name in names]
        for name, process in zip(names, killed, strict=True):
            if name in self.disks:
                self.disks[name] = self.disks[name].after_power_loss(self.random)
            process.host.die()
            process.scope.cancel()
        for process in killed:
            await process.ended.wait()

    async def restart(self, *daemons, down_s=0.0):
        await self.kill(*daemons)
        await trio.sleep(down_s)
        await self.start(*daemons)

    def background(self, function, *arguments, **options):
        """Start a call, and return a Promise of its result."""
        promise = Promise()

        async def run():
            try:
                promise.resolve(await function(*arguments, **options))
            except Error as error:
                promise.reject(error)

        self._nursery.start_soon(run)
        return promise

    async def until(self, condition, within_s=30):
        deadline = trio.current_time() + within_s
        while not condition():
            assert trio.current_time() < deadline, f"not true within {within_s} s"
            await trio.sleep(0.2)

    async def status(self):
        return await self.admin.call(GetStatus())

    def query(self, sql, *parameters):
        uri = self.database.as_uri() + "?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            return db.execute(sql, parameters).fetchall()

    def count(self, rows):
        return self.query(f"SELECT count(*) FROM {rows}")[0][0]

    def stored_keys(self):
        """The keys that the disks hold, each as often as it is held."""
        found = Counter()
        for disk in self.disks.values():
            index, _ = recover(disk.after_kill(), _CLUSTER.cluster_id, self._system)
            found.update(list(index.entries))
        return found

    def nodes_of(self, inode):
        """The nodes with a copy of the file's first extent."""
        return [
            node
            for (node,) in self.query(
                "SELECT node FROM copies JOIN devices ON id = device WHERE extent ="
                " (SELECT extent FROM slices WHERE inode = ? ORDER BY start) ORDER BY node",
                inode,
            )
        ]

    def damage(self, node, data):
        """Flip a bit in the block that starts with these bytes."""
        disk = self.disks[node]
        (block,) = (at for at, content in disk.durable.items() if content.startswith(data[:64]))
        disk.flip_bit(block)

    async def await_collection(self):
        """Return once the disks hold exactly the copies that files point at."""
        await trio.sleep(1)
        pending = ("jobs", "released", "condemned", f"orphans WHERE died = {1 << 62}")
        await self.until(lambda: not any(map(self.count, pending)))
        await self.until(
            lambda: (
                self.stored_keys() == Counter(k for (k,) in self.query("SELECT key FROM copies"))
            )
        )

    async def _spawn(self, name, main, first, *others):
        process = self._processes[name] = _Process(Host(self.network, name))
        endpoint = Endpoint(_CLUSTER, process.host, self._system)
        return await self._nursery.start(process.run, main, first, endpoint, *others)

    async def shut_down(self):
        await self.kill(*self._processes)


async def _serve_client(volume, endpoint, settings, *, task_status):
    async with contextlib.AsyncExitStack() as stack:
        try:
            opened = await stack.enter_async_context(open_filesystem(endpoint, volume, settings))
        except Error as error:
            task_status.started(error)
            return
        task_status.started(opened)
        await trio.sleep_forever()
