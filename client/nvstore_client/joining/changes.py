"""Adding and replacing drives on a node that runs. No daemon that has other drives restarts.

Either can be run again after it was killed. A replacement comes up before the old drive is
drained, so there is room for its data, and the old one is unlisted only once the server has
removed it, which the server refuses while it holds the last of anything.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import DeviceFailed, DeviceInUse, InvalidArgument, NotFound
from nvstore.base.text import printable, quoted
from nvstore.protocol.extents import format_device_id
from nvstore.protocol.nodes import Device, DeviceMode, DeviceState
from nvstore_client.install import services
from nvstore_client.install.new_files import locked_directory
from nvstore_client.joining import configs, drives
from nvstore_client.joining.configs import Config
from nvstore_client.joining.drives import Action, Chooser, DrivePlan
from nvstore_client.joining.kernel import is_same_drive
from nvstore_client.joining.node import LocalNode
from nvstore_client.joining.server import ServerView, in_service


@dataclass(frozen=True, slots=True)
class Added:
    drives: list[DrivePlan]
    to_start: list[Config]
    """Of daemons that do not run, and have no unit."""


class Changes:
    def __init__(self, node: LocalNode) -> None:
        self._node, self._server = node, node.server()
        self._devices = self._server.devices()
        self.name = self._server.node
        self._listed = self._identify_listed()

    def choose(self, paths: Sequence[Path], force: bool, encrypt: bool | None) -> list[DrivePlan]:
        """Unless told otherwise, a node that has an encrypted device gets no plain one."""
        own = {device.id: device.encrypted for device in in_service(self._devices)}
        inherited = any(own.values()) or any(one.encrypted for one in self._listed)
        # A path that is listed may lead to a new drive by now, which is judged as any other is.
        listed = [one for one in self._listed if one.device]
        wanted = inherited if encrypt is None else encrypt
        chooser = Chooser(self._server.cluster.cluster_id, listed, own.__contains__, True, wanted)
        chosen = chooser.named(paths, force)
        removed = {device.id for device in self._devices} - own.keys()
        for drive in chosen:
            if drive.action is Action.NONE and drive.device in removed:
                raise InvalidArgument(
                    f"{printable(drive.path)} is device {format_device_id(drive.device)}, which was"
                    " removed; take it out of its daemon's config, and pass --force to erase it"
                )
        if encrypt:
            drives.require_encrypted(chosen)
        return chosen

    def find(self, spelled: str, successor: Path) -> Device:
        """Return this node's device of that id, or else the one that is or was at that path."""
        given = Path(spelled).absolute()
        here = [one for one in self._listed if is_same_drive(one.path, given)]
        names = {printable(path) for path in (given, *(one.path for one in here))}
        ids = {one.device for one in here}
        found = [one for one in self._devices if format_device_id(one.id) == spelled.lower()]
        if not found:
            found = [one for one in self._devices if one.id in ids or one.path in names]
            found = in_service(found) or found
            if is_same_drive(given, successor.absolute()):  # An earlier run may have brought it up.
                found = [one for one in found if one.id not in ids] or found
        if not found:
            raise NotFound(f"node {quoted(self.name)} has no device {quoted(spelled[:200])}")
        if len(in_service(found)) > 1:
            both = " and ".join(format_device_id(device.id) for device in found)
            raise InvalidArgument(f"devices {both} were both at {printable(given)}; give the id")
        return max(found, key=lambda device: device.is_up)

    def choose_for(self, old: Device, path: Path, force: bool, encrypt: bool | None) -> DrivePlan:
        (drive,) = self.choose([path], force, old.encrypted if encrypt is None else encrypt)
        if drive.device == old.id:
            raise InvalidArgument(
                f"{printable(path)} is the device that is to be replaced; name another drive"
            )
        return drive

    def add(
        self, chosen: Sequence[DrivePlan], daemons: int | None, old: Device | None = None
    ) -> Added:
        """Return once they are up, if their daemons run. They go to the daemon of `old`."""
        node = self._node
        with locked_directory(node.directory):
            found = node.configs()
            made = [drives.prepare(drive, found[0].cluster) for drive in chosen]
            homes = [self._list(drive.path, found, daemons, old) for drive in made]
            changed = [config for config in found if config in homes]
            node.start(changed)
        idle = [config for config in changed if not (node.has_units or self._runs(config))]
        awaited = [drive for drive, home in zip(made, homes, strict=True) if home not in idle]
        paths, ids = [drive.path for drive in awaited], [drive.device for drive in awaited]
        self._server.await_up(paths, ids, node.remedy())
        return Added(made, idle)

    def retire(self, old: Device, progress: Callable[[int], None]) -> list[Config]:
        """Return the deleted configs of daemons that have no drive left, and no unit to stop."""
        emptied, released = [], []
        readable = [one.path for one in self._listed if one.device == old.id]
        if readable and old.mode != DeviceMode.REMOVED:
            # Its daemon may be stopped, or recovering it. A device that is down is not drained.
            with contextlib.suppress(DeviceFailed):
                self._server.await_up(readable[:1], [old.id], self._node.remedy())
        self._server.retire(old, progress)
        self._devices = self._server.devices()
        with locked_directory(self._node.directory):
            gone = {one.path for one in self._identify_listed() if self._is_listing_of(old, one)}
            for config in self._node.configs():
                kept = [path for path in config.devices if path not in gone]
                if kept != config.devices:
                    emptied += [config] * (not kept and not self._node.has_units)
                    released += [path for path in config.devices if kept and path not in kept]
                    self._shrink(config, kept)
        for path in released:
            drives.await_release(path)
        return emptied

    def _shrink(self, config: Config, kept: list[Path]) -> None:
        if kept:
            config.devices = kept
            config.save()
            self._node.start([config])  # Which gives the old drive back to root.
        elif self._node.has_units:
            services.remove(config.daemon)
        else:
            config.path.unlink()

    def _list(
        self, path: Path, found: list[Config], daemons: int | None, old: Device | None
    ) -> Config:
        node = self._node
        for config in found:
            for index, listed in enumerate(config.devices):
                if is_same_drive(listed, path):
                    config.devices[index] = path
                    node.save(config, [path])
                    return config
        # Without units, only a daemon that runs already can finish the job.
        most = daemons or (configs.usual_daemons() if node.has_units else 1)
        among = [config for config in found if self._runs(config)] or found
        if old and (homes := [c for c in found if old.path in map(printable, c.devices)]):
            among, most = homes, 1
        if not node.can_take_running(path):
            among = []
        if node.place.is_file():
            most = 1
        config = configs.place(path, found, found[0], most, among)
        node.save(config, [path])
        return config

    def _is_listing_of(self, old: Device, listed: DrivePlan) -> bool:
        """The kernel may have given the old drive's name to one that works."""
        if listed.device:
            return listed.device == old.id
        served = (one.path for one in in_service(self._devices) if one.is_up)
        return printable(listed.path) == old.path and old.path not in served

    def _identify_listed(self) -> list[DrivePlan]:
        paths = [path for config in self._node.configs() for path in config.devices]
        return drives.as_listed(paths, self._server.cluster.cluster_id)

    def _runs(self, config: Config) -> bool:
        paths = set(map(printable, config.devices))
        own = in_service(self._devices)
        return any(one.path in paths and one.state != DeviceState.DOWN for one in own)


def require_removed(path: Path, credential: ClusterFile) -> None:
    """A node knows only its own devices, so it takes any other for one that is in service."""
    (found,) = drives.survey([path], credential.cluster_id)
    if found.problem:
        raise DeviceInUse(found.problem)
    devices = ServerView(credential, credential.node).devices()
    removed = {device.id for device in devices if device.mode == DeviceMode.REMOVED}
    if found.device not in removed:
        raise DeviceInUse(
            f"{printable(path)} is not a removed device of this node; run `nvstore device remove`"
            " first, or pass --force"
        )
