"""A whole cluster in one directory. Its files are its only state, and none is ever replaced."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.config import sync_directory, write_config
from nvstore.base.errors import (
    AlreadyExists,
    DeviceFailed,
    InvalidArgument,
    NotFound,
    Unavailable,
    Unreachable,
)
from nvstore.base.units import GIB, format_size
from nvstore_client.cli import nvstored
from nvstore_client.cli.connection import connect
from nvstore_client.cli.local_daemon import LocalDaemon, free_addresses, stop
from nvstore_client.cli.new_files import locked_directory, new_cluster_file

DEFAULT_NODES = 3
DEFAULT_SIZE_BYTES = 4 * GIB

_START_WAIT_S = 60.0
_STALE_STATE_S = 10.0
"""A device that failed before may still be listed so, until its new daemon has reported."""


class LocalCluster:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.cluster_path = self.directory / "cluster.toml"
        self.meta = LocalDaemon(self.directory, "meta", "meta1")

    def nodes(self) -> list[LocalDaemon]:
        numbered = map(self._node, itertools.count(1))
        return list(itertools.takewhile(lambda node: node.config_path.exists(), numbered))

    def up(self, node_count: int | None, size_bytes: int | None, database: Path | None) -> None:
        """Create what is missing and start what is dead. None means as it is, or the default."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with locked_directory(self.directory):
            self._refuse_foreign_files()
            self._refuse_other_database(database)
            nodes = self._wanted_nodes(node_count)
            size_bytes = self._device_size(nodes, size_bytes)
            self._write_configs(nodes, size_bytes, database)
            self._serve(nodes)

    def down(self) -> int:
        """Return how many daemons were running."""
        if not self.meta.config_path.exists():
            raise NotFound(f"{self.directory} holds no local cluster; give the DIR of 'local up'")
        with locked_directory(self.directory):
            return stop([*self.nodes(), self.meta])

    def _node(self, number: int) -> LocalDaemon:
        return LocalDaemon(self.directory, "storage", f"node{number}")

    def _image(self, node: LocalDaemon) -> Path:
        return self.directory / f"{node.name}.img"

    def _refuse_foreign_files(self) -> None:
        if os.path.lexists(self.cluster_path):
            if not self.meta.config_path.exists():
                raise AlreadyExists(
                    f"{self.cluster_path} is not that of a local cluster; use another directory"
                )
        elif any(self.directory.glob("node*.img")):
            raise NotFound(
                f"{self.directory} holds devices but not their cluster.toml;"
                " put it back, or use another directory"
            )

    def _refuse_other_database(self, wanted: Path | None) -> None:
        if wanted and self.cluster_path.exists():
            config = self.meta.config()
            if (database := config.get("database", config.beside)).resolve() != wanted.resolve():
                raise InvalidArgument(
                    f"this cluster's database is {database}; leave out --database,"
                    " or use another directory"
                )

    def _wanted_nodes(self, count: int | None) -> list[LocalDaemon]:
        existing = len(self.nodes())
        if count is not None and count < existing:
            raise InvalidArgument(
                f"{self.directory} has {existing} nodes, which may hold data;"
                " leave out --nodes, or use another directory"
            )
        return [self._node(n + 1) for n in range(count or existing or DEFAULT_NODES)]

    def _device_size(self, nodes: list[LocalDaemon], wanted_bytes: int | None) -> int:
        sizes = [image.stat().st_size for image in map(self._image, nodes) if image.exists()]
        if wanted_bytes is None:
            return sizes[0] if sizes else DEFAULT_SIZE_BYTES
        if sizes and wanted_bytes // BLOCK_BYTES != sizes[0] // BLOCK_BYTES:
            raise InvalidArgument(
                f"the devices in {self.directory} are of {format_size(sizes[0])} and cannot be"
                " resized; leave out --size, or use another directory"
            )
        return wanted_bytes

    def _write_configs(
        self, nodes: list[LocalDaemon], size_bytes: int, database: Path | None
    ) -> None:
        known = [daemon for daemon in (self.meta, *nodes) if daemon.config_path.exists()]
        addresses = free_addresses([daemon.address() for daemon in known])
        shared = {"cluster": self.cluster_path.name}
        if not self.cluster_path.exists():
            address = next(addresses)
            keys = {"listen": str(address), "database": str(database or "meta.db")}
            write_config(self.meta.config_path, shared | keys)
            new_cluster_file(address).save(self.cluster_path)
        images = [image for image in map(self._image, nodes) if not os.path.lexists(image)]
        self._format(images, size_bytes)
        for node in nodes:
            if node not in known:
                keys = {"node": node.name, "listen": str(next(addresses))}
                devices = [self._image(node).name]
                write_config(node.config_path, {**shared, **keys, "devices": devices})

    def _format(self, images: list[Path], size_bytes: int) -> None:
        """Make all or none, so that a size too large for the disk can be tried again smaller."""
        drafts = {image.with_name(f"{image.name}.new"): image for image in images}

        def format_draft(draft: Path) -> None:
            draft.unlink(missing_ok=True)
            nvstored.format_device(draft, self.cluster_path, size_bytes)

        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(format_draft, drafts))
            for draft, image in drafts.items():
                draft.rename(image)
            sync_directory(self.directory)
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)

    def _serve(self, nodes: list[LocalDaemon]) -> None:
        daemons = [self.meta, *nodes]
        deadline = time.monotonic() + _START_WAIT_S + len(daemons)
        judged_at = time.monotonic() + _STALE_STATE_S
        while True:
            for daemon in daemons:
                daemon.keep_running()
            # The server takes a node that has just died for one that is up: ask its port too.
            waiting = [d for d in daemons if not d.listens()] or self._without_device(
                nodes, judged_at
            )
            if not waiting:
                return
            if time.monotonic() > deadline:
                raise Unavailable(f"{waiting[0].name} is not serving; see {waiting[0].log_path}")
            time.sleep(0.05)

    def _without_device(self, nodes: list[LocalDaemon], judged_at: float) -> list[LocalDaemon]:
        try:
            with connect(self.cluster_path) as cluster:
                devices = cluster.devices()
        except (Unavailable, Unreachable):
            return [self.meta]
        serving = {device.node for device in devices if device.is_up}
        for device in devices:
            if device.problem and device.node not in serving and time.monotonic() > judged_at:
                raise DeviceFailed(f"{device.path} cannot be served: {device.problem}")
        return [node for node in nodes if node.name not in serving]
