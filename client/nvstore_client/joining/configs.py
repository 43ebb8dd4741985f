"""The storage daemons' configs in one directory, and which daemon a new drive goes to."""

import errno
import itertools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nvstore.base.address import STORAGE_METRICS_PORT, STORAGE_PORT, Address
from nvstore.base.cluster_file import locate
from nvstore.base.config import ConfigFile, Value, write_config
from nvstore.base.errors import BadConfig, InvalidArgument
from nvstore.base.text import printable
from nvstore_client.install import units
from nvstore_client.joining import editing

DEFAULT_LISTEN = Address("0.0.0.0", STORAGE_PORT)

_PORT_STEP = 10
_METRICS_OFFSET = STORAGE_METRICS_PORT - STORAGE_PORT
_MAX_DEVICES = 256


@dataclass(slots=True)
class Config:
    """What a join or a change of drives needs of one daemon's file. Other keys are left alone."""

    path: Path
    cluster: Path
    node: str
    rack: str
    listen: Address
    advertise: tuple[Address, ...]
    devices: list[Path] = field(default_factory=list)
    metrics_port: int = 0

    @classmethod
    def load(cls, path: Path) -> "Config":
        file = ConfigFile(path, None)
        listen = file.get("listen", lambda at: Address.parse(at, STORAGE_PORT), DEFAULT_LISTEN)
        metrics = None if file.get_switch("metrics") is not None else file.get("metrics", str, "")
        return cls(
            path,
            locate(file.get("cluster", file.beside, None)),
            file.get("node", str),
            file.get("rack", str, ""),
            listen,
            file.get_list("advertise", Address.parse, ()),
            list(file.get_list("devices", file.beside)),
            (Address.parse(metrics).port if metrics else 0) or STORAGE_METRICS_PORT,
        )

    @property
    def daemon(self) -> units.DaemonUnit:
        return units.DaemonUnit(self.path.stem)

    def save(self) -> None:
        devices = list(map(str, self.devices))
        if self.path.exists():
            editing.set_key(self.path, "devices", devices)
            return
        metrics = Address(self.listen.host, self.metrics_port)
        values: dict[str, Value] = {
            "cluster": self.relative(self.cluster),
            "node": self.node,
            "rack": self.rack,
            "listen": str(self.listen),
            "advertise": [str(address).removesuffix(":0") for address in self.advertise],
            "metrics": str(metrics) if metrics.port else "",
            "devices": devices,
        }
        write_config(self.path, {key: value for key, value in values.items() if value})

    def relative(self, path: Path) -> str:
        """So that the directory can be moved, or be mounted elsewhere in a container."""
        inside = path.is_relative_to(self.path.parent)
        return str(path.relative_to(self.path.parent) if inside else path)


def load_all(directory: Path) -> list[Config]:
    paths = [directory / "storage.toml", *sorted(directory.glob("storage@*.toml"))]
    configs = [Config.load(path) for path in paths if os.path.lexists(path)]
    if len(names := sorted({config.node for config in configs})) > 1:
        raise BadConfig(
            f"the configs in {printable(directory)} are of several nodes,"
            f" {printable(' and '.join(names[:2]))}; give each node a directory"
        )
    return configs


def usual_daemons() -> int:
    """One fast drive can fill a core."""
    return len(os.sched_getaffinity(0))


def place(
    path: Path, configs: list[Config], like: Config, most_daemons: int, among: Sequence[Config]
) -> Config:
    """List `path` in a new config, or in the one `among` them with the fewest drives, unsaved."""
    roomy = [config for config in among if len(config.devices) < _MAX_DEVICES]
    if len(configs) < most_daemons or not roomy:
        configs.append(chosen := _further(configs, like))
    else:
        chosen = min(roomy, key=lambda config: len(config.devices))
    chosen.devices.append(path)
    return chosen


def require_free(listen: Address) -> None:
    """Find now what would otherwise be a daemon that never starts."""
    if error := _try_listening(listen):
        raise InvalidArgument(f"cannot listen on {listen}: {error.strerror}; pass another --listen")


def _further(configs: Sequence[Config], like: Config) -> Config:
    names = itertools.chain(["storage"], (f"storage@{number}" for number in itertools.count(2)))
    paths = (like.path.with_name(f"{name}.toml") for name in names)
    listed = [config.path for config in configs]
    path = next(path for path in paths if path not in listed and not os.path.lexists(path))
    if any(address.port not in (0, like.listen.port) for address in like.advertise) and configs:
        raise InvalidArgument(
            "another port is advertised than the one that is listened on, so that of a further"
            " daemon is not known; pass --daemons 1"
        )
    port = _free_port(like.listen, configs)
    advertise = like.advertise
    if configs:
        advertise = tuple(Address(address.host, 0) for address in advertise)
    listen, metrics_port = Address(like.listen.host, port), port and port + _METRICS_OFFSET
    return Config(path, like.cluster, like.node, like.rack, listen, advertise, [], metrics_port)


def _free_port(first: Address, configs: Sequence[Config]) -> int:
    if not first.port:
        return 0
    taken = {port for config in configs for port in (config.listen.port, config.metrics_port)}
    for port in range(first.port, (1 << 16) - _METRICS_OFFSET, _PORT_STEP):
        pair = (port, port + _METRICS_OFFSET)
        errors = (_try_listening(Address(first.host, one)) for one in pair)
        in_use = any(error and error.errno == errno.EADDRINUSE for error in errors)
        if not configs or (taken.isdisjoint(pair) and not in_use):
            return port
    raise InvalidArgument(f"too few ports above {first.port} are free; listen on a lower one")


def _try_listening(address: Address) -> OSError | None:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address.host, address.port))
    except OSError as error:
        return error
    return None
