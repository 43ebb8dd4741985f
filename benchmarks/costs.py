"""The CPU time of each byte, file and standing request, from which a cluster can be sized."""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nvstore
from benchmarks.bandwidth import noise
from benchmarks.batches import FILES, Files, read_by_loader
from benchmarks.harness import Bench, Figures, Row, await_empty, drop_caches
from nvstore.base.buffers import aligned
from nvstore.base.units import GIB, MIB
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.nodes import DeviceReport, Drive, GetDeviceMap, Heartbeat
from tests.rig import LocalCluster

_GIBS = 2
_CLIENTS = 300
_IDLE_S = 6
_DRIVES = 1000
_DRIVE_BYTES = 15 << 40
_MAPS = 100


def run(bench: Bench) -> list[Row]:
    source, target = noise(_GIBS * GIB), aligned(_GIBS * GIB)
    target[:] = source
    with bench.cluster() as cluster:
        volume = cluster.new_volume(copies=2)

        def bulk() -> Figures:
            written = _cpu(cluster, _GIBS * 1e-3, partial(volume.write, "/large", source))
            read = _cpu(cluster, _GIBS * 1e-3, partial(volume.read_into, "/large", target))
            volume.remove("/large")
            await_empty(cluster)
            return _named("A GiB written", written) | _named("A GiB read", read)

        in_ms = bench.alternate(bulk=bulk)["bulk"]
        files = Files(cluster, FILES)
        from_snapshot = partial(read_by_loader, files.dataset())
        in_us = bench.alternate(
            files=lambda: (
                _named("A live file", _cpu(cluster, FILES * 1e-6, files.read_live))
                | _named("A snapshot's file", _cpu(cluster, FILES * 1e-6, from_snapshot))
            )
        )["files"]
        database_bytes = (cluster.directory / "meta.db").stat().st_size
        in_us |= bench.alternate(clients=partial(_clients, cluster, volume.name))["clients"]
        in_us |= bench.alternate(drives=partial(_drives, cluster))["drives"]
    return [
        *(Row(name, "ms", cost) for name, cost in in_ms.items()),
        *(Row(name, "µs", cost) for name, cost in in_us.items()),
        Row("The database, for each file", "B", database_bytes / FILES),
    ]


def _clients(cluster: LocalCluster, volume: str) -> Figures:
    with contextlib.ExitStack() as stack:

        def connect() -> None:
            for _ in range(_CLIENTS):
                stack.enter_context(nvstore.connect(cluster.path)).volume(volume)

        opening = _cpu(cluster, _CLIENTS * 1e-6, connect)
        idle = _cpu(cluster, _CLIENTS * _IDLE_S * 1e-6, partial(time.sleep, _IDLE_S))
    return {"Connecting, server": opening["server"], "An idle second, server": idle["server"]}


def _drives(cluster: LocalCluster) -> Figures:
    """The drives exist only in their heartbeats, which give a real daemon's address."""

    address = cluster.admin.nodes()[0].addresses[0]

    def beat(used_bytes: int) -> None:
        for number in range(1, _DRIVES + 1):
            host = f"store{number // 10:03}"
            drive = Drive(host, "A model of NVMe drive", f"serial{number:08}")
            report = DeviceReport(
                DeviceId(number), "/dev/nvme0n1", _DRIVE_BYTES, used_bytes, 0, drive=drive
            )
            cluster.admin.call(Heartbeat(host, "", (address,), "", (report,)))

    def fetch() -> None:
        for _ in range(_MAPS):
            cluster.admin.call(GetDeviceMap())

    beat(0)
    return {
        "A heartbeat, server": _cpu(cluster, _DRIVES * 1e-6, partial(beat, MIB))["server"],
        f"A map of {_DRIVES:,} drives, server": _cpu(cluster, _MAPS * 1e-6, fetch)["server"],
    }


def _cpu(cluster: LocalCluster, units: float, work: Callable[[], object]) -> Figures:
    roles = {
        "client": [os.getpid()],
        "server": [cluster.pid("meta1")],
        "daemons": list(map(cluster.pid, cluster.nodes)),
    }
    drop_caches()
    before = {role: sum(map(_cpu_s, pids)) for role, pids in roles.items()}
    work()
    return {role: (sum(map(_cpu_s, pids)) - before[role]) / units for role, pids in roles.items()}


def _cpu_s(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = fields[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def _named(what: str, costs: Figures) -> Figures:
    return {f"{what}, {role}": cost for role, cost in costs.items()}
