"""Mirrors between two clusters on one host. `--rows` takes first, changes, distance and creates."""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

import trio

import nvstore
from benchmarks.harness import Bench, Figures, await_empty, drop_caches, seconds
from benchmarks.rows import Row, at_least
from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.units import GIB, KIB, MIB, format_size
from nvstore.fs.settings import Settings
from nvstore.rpc.client import Endpoint
from nvstore.rpc.transport import Stream, TcpNetwork
from nvstore_client.mirror import passes
from nvstore_client.mirror.transfer import PassTotals
from tests.rig import NVSTORE, LocalCluster, eventually

_LARGE_BYTES = GIB
_FEW_FILES, _MANY_FILES = 10_000, 1_000_000
_CHANGES = 100
_LINK_BYTES_PER_S, _ROUND_TRIP_S = 100 * MIB, 0.05
_CREATES = 300


def run(bench: Bench) -> list[Row]:
    parts = {"first": _first, "changes": _changes, "distance": _distance, "creates": _creates}
    rows = []
    for name in bench.rows or parts:
        with bench.cluster(size="2G") as near, bench.cluster(size="2G") as far:
            rows += parts[name](bench, near, far)
    return rows


def _first(bench: Bench, near: LocalCluster, far: LocalCluster) -> list[Row]:
    rows = []
    for title, unit, amount, fill in (
        (format_size(_LARGE_BYTES), "MiB/s", _LARGE_BYTES / MIB, _fill_large),
        (f"{_FEW_FILES:,} files of 4 KiB", "files/s", _FEW_FILES, _fill_small),
    ):
        fill(source := near.new_volume())
        found = bench.alternate(
            mirror=partial(_first_pass, near, far, source.name),
            cp=partial(_copy, near, source.name),
        )
        ours, theirs = (amount / figures["s"] for figures in found.values())
        title, target = f"A first pass of {title}", at_least(0.8, 1)
        rows.append(Row(title, unit, ours, "`nvstore cp -r`", theirs, target=target))
        rows.append(Row("Its peak memory", "MiB", found["mirror"]["MiB"]))
        near.admin.delete_volume(source.name, now=True)
        await_empty(near)
    return rows


def _first_pass(near: LocalCluster, far: LocalCluster, volume: str) -> Figures:
    figures = _timed(near, "mirror", "run", volume, "--to", str(far.path))
    far.admin.delete_volume(volume, now=True)
    await_empty(far)
    return figures


def _copy(near: LocalCluster, volume: str) -> Figures:
    time.sleep(3)  # Until the daemons have reported all that was written before.
    used_bytes, other = near.admin.status().used_bytes, near.new_volume().name
    figures = _timed(near, "cp", "-r", f"{volume}:/tree", f"{other}:/tree")
    near.admin.delete_volume(other, now=True)
    eventually(lambda: near.admin.status().used_bytes < used_bytes + MIB, within_s=300)
    return figures


def _timed(cluster: LocalCluster, *words: str) -> Figures:
    command, peaks = ["time", "-f", "%M", *NVSTORE, "--cluster", str(cluster.path), *words], []

    def work() -> None:
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        peaks.append(int(done.stderr.split()[-1]) / KIB)

    return {"s": seconds(work), "MiB": peaks[0]}


def _changes(bench: Bench, near: LocalCluster, far: LocalCluster) -> list[Row]:
    counts = {"many": bench.files or _MANY_FILES, "few": _FEW_FILES}
    volumes, chance, numbers = {}, random.Random(0), itertools.count()
    for name, count in counts.items():
        _fill_small(volume := near.new_volume(), count, size_bytes=64)
        volumes[name] = volume
        print(f"  first pass of {count:,}: {_pass(near, far, volume.name)}", file=sys.stderr)

    def change_and_pass(name: str) -> Figures:
        volume = volumes[name]
        for turn, number in enumerate(chance.sample(range(counts[name]), _CHANGES)):
            path = _path(number)
            if turn % 4 == 0:
                volume.write(f"{path}.{next(numbers)}", b"a new file")
            elif turn % 4 == 1:
                volume.chmod(path, 0o600)
            else:
                volume.write(path, b"new contents")
        drop_caches()
        return _pass(near, far, volume.name)

    found = bench.alternate(**{name: partial(change_and_pass, name) for name in counts})
    title = f"A pass after {_CHANGES} changes in {counts['many']:,} files"
    return [Row(title, "ms", found["many"]["ms"], f"{_FEW_FILES:,} files", found["few"]["ms"])]


def _pass(near: LocalCluster, far: LocalCluster, volume: str) -> Figures:
    """Without the start of the interpreter, which would hide a difference."""
    words = ["--cluster", str(near.path), "mirror", "run", volume, "--to", str(far.path), "--json"]
    return {"ms": 1000 * json.loads(subprocess.check_output([*NVSTORE, *words]))["seconds"]}


def _distance(bench: Bench, near: LocalCluster, far: LocalCluster) -> list[Row]:
    _fill_large(volume := near.new_volume())

    def first_pass(is_at_mirror: bool) -> Figures:
        with _afar(near if is_at_mirror else far) as remote:
            own = Endpoint(ClusterFile.load((far if is_at_mirror else near).path))
            source, mirror = (remote, own) if is_at_mirror else (own, remote)
            route = passes.Route(source, volume.name, mirror, volume.name)
            took_s = seconds(lambda: trio.run(passes.run, route, Settings(), PassTotals()))
        far.admin.delete_volume(volume.name, now=True)
        await_empty(far)
        return {"MiB/s": _LARGE_BYTES / MIB / took_s}

    found = bench.alternate(mirror=partial(first_pass, True), source=partial(first_pass, False))
    title, link = f"{_ROUND_TRIP_S * 1000:.0f} ms away, run at the", _LINK_BYTES_PER_S / MIB
    return [
        Row(f"{title} {site}", "MiB/s", rate["MiB/s"], "The link", link, target=at_least(0.7, 0.9))
        for site, rate in found.items()
    ]


class _Relayed(TcpNetwork):
    def __init__(self, ports: dict[int, int]) -> None:
        self._ports = ports

    async def connect(self, address: Address) -> Stream:
        return await super().connect(Address("127.0.0.1", self._ports[address.port]))


@contextlib.contextmanager
def _afar(cluster: LocalCluster) -> Iterator[Endpoint]:
    file = ClusterFile.load(cluster.path)
    nodes = cluster.query("SELECT addresses FROM nodes")
    ports = [file.meta[0].port, *(Address.parse(row[0].split()[0]).port for row in nodes)]
    link = map(str, (_LINK_BYTES_PER_S, _ROUND_TRIP_S, *ports))
    command = [sys.executable, "-m", "benchmarks.relay", *link]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            assert relay.stdout
            relayed = map(int, relay.stdout.readline().split())
            yield Endpoint(file, _Relayed(dict(zip(ports, relayed, strict=True))))
        finally:
            relay.kill()


def _creates(bench: Bench, near: LocalCluster, far: LocalCluster) -> list[Row]:
    volumes, numbers = (
        {"mirrored": near.new_volume(), "plain": near.new_volume()},
        itertools.count(),
    )
    _pass(near, far, volumes["mirrored"].name)

    def create(volume: nvstore.Volume) -> Figures:
        started = time.perf_counter()
        for number in itertools.islice(numbers, _CREATES):
            volume.write(f"/{number}", bytes(4 * KIB))
        return {"files/s": _CREATES / (time.perf_counter() - started)}

    found = bench.alternate(**{name: partial(create, one) for name, one in volumes.items()})
    ours, theirs = (figures["files/s"] for figures in found.values())
    return [Row("Creates in a mirrored volume", "files/s", ours, "In another", theirs)]


def _fill_large(volume: nvstore.Volume) -> None:
    data = os.urandom(_LARGE_BYTES // 8)
    volume.makedirs("/tree")
    for number in range(8):
        volume.write(f"/tree/{number}", data)


def _fill_small(volume: nvstore.Volume, count: int = _FEW_FILES, size_bytes: int = 4 * KIB) -> None:
    volume.write_many((_path(number), os.urandom(size_bytes)) for number in range(count))


def _path(number: int) -> str:
    return f"/tree/{number // 1000}/{number}"
