"""A host's storage daemons: their directory, and their units if systemd runs them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nvstore.base.cluster_file import DEFAULT_PATH, ClusterFile
from nvstore.base.errors import BadConfig
from nvstore.base.text import printable
from nvstore_client.install import services, units
from nvstore_client.joining import configs
from nvstore_client.joining.configs import Config
from nvstore_client.joining.server import ServerView

SYSTEM_DIRECTORY = DEFAULT_PATH.parent
CREDENTIAL = Path("credential/node.toml")
"""A daemon rewrites it when the cluster's key changes, so it has a directory of its own."""


def usual_directory() -> Path:
    if not (chosen := os.environ.get("NVSTORE_CLUSTER")):
        return SYSTEM_DIRECTORY
    path = Path(chosen).absolute()
    return path.parents[1] if path.parts[-2:] == CREDENTIAL.parts else path.parent


def own_cluster_file() -> Path | None:
    """Return the node's credential, on a host that has joined and has no other cluster file."""
    credential = SYSTEM_DIRECTORY / CREDENTIAL
    is_only = not os.environ.get("NVSTORE_CLUSTER") and not DEFAULT_PATH.exists()
    return credential if is_only and credential.exists() else None


@dataclass(frozen=True, slots=True)
class LocalNode:
    place: Path
    """The directory of its configs, or the config of its one daemon."""
    has_units: bool

    @classmethod
    def find(cls, place: Path | None) -> "LocalNode":
        place = (place or usual_directory()).absolute()
        unit = units.UNIT_DIRECTORY / units.DaemonUnit("storage").unit
        is_system = (place.parent if place.is_file() else place) == SYSTEM_DIRECTORY
        node = cls(place, is_system and units.is_booted() and unit.exists())
        if not node.configs():
            raise BadConfig(
                f"no storage daemon is configured in {printable(place)};"
                " run `nvstore node join`, or pass --config"
            )
        return node

    @property
    def directory(self) -> Path:
        return self.place.parent if self.place.is_file() else self.place

    def configs(self) -> list[Config]:
        return [Config.load(self.place)] if self.place.is_file() else configs.load_all(self.place)

    def server(self) -> ServerView:
        config = self.configs()[0]
        return ServerView(ClusterFile.load(config.cluster), config.node)

    def can_take_running(self, drive: Path) -> bool:
        """A unit's sandbox shows it only the files that were listed when it started."""
        return not self.has_units or drive.is_relative_to("/dev")

    def save(self, config: Config, added: Sequence[Path]) -> None:
        """A running daemon opens a drive as soon as it is listed, so that is made its own first."""
        if self.has_units and config.path.exists():
            for path in added:
                os.chown(path, config.path.stat().st_uid, -1)
        config.save()

    def start(self, changed: Sequence[Config]) -> None:
        """Start those that do not run, and have the others try their drives again."""
        if self.has_units:
            services.install(services.HOST, only=[config.daemon for config in changed], now=True)
        for config in changed:
            config.path.touch()

    def remedy(self) -> str:
        if self.has_units:
            return "see `journalctl -u 'nvstore-storage*'`, and run this again"
        return "start the daemon or see its log, and run this again"
