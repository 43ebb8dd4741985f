"""Joining a cluster by an invitation.

Nothing changes until every check has passed and the operator has agreed. From then on each step
leaves a state from which the same command goes on, so no record of progress is kept:

    1. the credential    the library spends the invitation once, however often it is killed
    2. the formats       where there is a credential, a format that was never served counts as blank
    3. the configs       a drive that one lists is never formatted again
    4. the units         installing and starting them twice changes nothing

Invariant: a config lists a drive only after its format is durable.
"""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nvstore.api import joining
from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import AccessDenied, AlreadyExists, DeviceInUse, InvalidArgument, NotFound
from nvstore.base.text import printable, quoted
from nvstore.protocol.extents import format_device_id
from nvstore.protocol.limits import check_label
from nvstore_client.install import services
from nvstore_client.install.new_files import locked_directory
from nvstore_client.joining import configs, drives, editing
from nvstore_client.joining.configs import Config
from nvstore_client.joining.drives import Action, Chooser, DrivePlan
from nvstore_client.joining.kernel import is_same_drive
from nvstore_client.joining.node import CREDENTIAL, SYSTEM_DIRECTORY, LocalNode
from nvstore_client.joining.server import ServerView, in_service


@dataclass(frozen=True, slots=True)
class Options:
    devices: Sequence[Path] = ()
    all_blank: bool = False
    force: bool = False
    encrypt: bool | None = None
    name: str | None = None
    rack: str | None = None
    listen: Address | None = None
    advertise: tuple[Address, ...] = ()
    daemons: int | None = None
    output: Path | None = None


class HostJoin:
    def __init__(self, invitation: Path, options: Options) -> None:
        """Check all that can be checked, and choose the drives. This changes nothing."""
        self._invitation, self._options = joining.Invitation.load(invitation), options
        directory = (options.output or SYSTEM_DIRECTORY).absolute()
        self.node = LocalNode(directory, has_units=options.output is None)
        self._credential = directory / CREDENTIAL
        if self.node.has_units:
            services.require_host()
        elif directory.exists() and not directory.is_dir():
            raise InvalidArgument(f"{printable(directory)} is not a directory")
        found = self.node.configs()
        self._like = self._first_config(found)
        self.name = self._like.node
        if not (found or options.devices or options.all_blank):
            raise InvalidArgument("name the drives with --device PATH, or pass --all-blank")
        if not self._invitation.node and any(one.cluster != self._credential for one in found):
            raise AlreadyExists(
                f"{printable(directory)} holds node {quoted(self.name)}, which has the shared key;"
                f" ask for an invitation made with --node {self.name}"
            )
        if not found:
            configs.require_free(self._like.listen)
        joining.check(self._invitation, self.name, self._credential)
        self.drives = self._choose(found)
        if options.encrypt:
            drives.require_encrypted(self.drives)
        self.may_restart = bool(found and self._invitation.node and self.node.has_units)
        self.moved: list[Config] = []
        """As they were, the configs of daemons that had to go over to a new credential."""

    def run(self) -> list[Config]:
        """Return the configs. With units, every drive is up by then."""
        self._credential.parent.mkdir(parents=True, exist_ok=True)
        if self.node.has_units:  # Whatever the umask, the daemons' user must be able to enter.
            self.node.directory.chmod(self.node.directory.stat().st_mode | 0o011)
        with locked_directory(self.node.directory):
            rack = self._like.rack
            cluster = joining.join(self._invitation, self.name, self._credential, rack=rack)
            server = ServerView(cluster, self.name)
            self._move(server)
            found = self.node.configs()
            taken = [drive for drive in self.drives if drive.action is not Action.SKIP]
            listed = [path for config in found for path in config.devices]
            new = [one for one in taken if not any(is_same_drive(one.path, p) for p in listed)]
            _require_own(server, [drive for drive in new if drive.action is Action.KEEP])
            new = [drives.prepare(drive, self._credential) for drive in new]
            self._list(new, found)
            self.node.start(found)
        if self.node.has_units:
            paths = [drive.path for drive in taken]
            server.await_up(paths, [drive.device for drive in new], self.node.remedy())
        return found

    def _first_config(self, found: Sequence[Config]) -> Config:
        """Return what new configs are modelled on. A second run may not contradict the first."""
        options, directory = self._options, self.node.directory
        keys = [config.cluster for config in found] + [self._credential] * self._credential.exists()
        names = [config.node for config in found]
        for cluster in map(ClusterFile.load, dict.fromkeys(keys)):
            if cluster.cluster_id != self._invitation.cluster_id:
                raise AlreadyExists(
                    f"{printable(directory)} holds a node of another cluster; move its files away"
                )
            names += [cluster.node] * bool(cluster.node)
        name = options.name or next(iter(names), self._invitation.node or socket.gethostname())
        like = Config(
            directory / "storage.toml",
            self._credential,
            check_label("node", name),
            options.rack or "",
            options.listen or configs.DEFAULT_LISTEN,
            options.advertise,
        )
        if names and names[0] != name:
            raise AlreadyExists(
                f"{printable(directory)} holds node {quoted(names[0])}; leave out --name"
            )
        for first in found[:1]:
            for key in ("rack", "listen", "advertise"):
                if getattr(options, key) and getattr(options, key) != getattr(first, key):
                    raise AlreadyExists(
                        f"this node has joined with another --{key}; leave it out, or change it in"
                        f" the configs in {printable(directory)}"
                    )
                setattr(like, key, getattr(first, key))
        return like

    def _choose(self, found: Sequence[Config]) -> list[DrivePlan]:
        options, own = self._options, None
        keys = [self._credential] * self._credential.exists() + [one.cluster for one in found]
        try:
            own = (
                in_service(ServerView(ClusterFile.load(keys[0]), self.name).devices())
                if keys
                else None
            )
        except NotFound:
            pass
        except AccessDenied:  # An invitation for this node replaces a key that is refused.
            if found and not self._invitation.node:
                raise AccessDenied(
                    f"the key of node {quoted(self.name)} is refused. If the node was removed, stop"
                    f" its daemons and delete {printable(self.node.directory)}/storage*.toml"
                ) from None
        ids = {device.id for device in own or ()}
        paths = [path for config in found for path in config.devices]
        listed = drives.as_listed(paths, self._invitation.cluster_id)
        inherited = any(one.encrypted for one in listed) or any(one.encrypted for one in own or ())
        chooser = Chooser(
            self._invitation.cluster_id,
            listed,
            # A host that was installed afresh can ask which are its own only once it has joined.
            is_own=lambda id: id in ids or (own is None and bool(self._invitation.node)),
            takes_unused=self._credential.exists(),
            encrypt=inherited if options.encrypt is None else options.encrypt,
        )
        if not options.all_blank:
            return chooser.named(options.devices, options.force)
        chosen = chooser.all_blank()
        if not found and all(drive.action is Action.SKIP for drive in chosen):
            why = "".join(f"; {printable(one.path.name)}: {one.reason}" for one in chosen[:8])
            raise NotFound(f"this host has no blank drive{why}")
        return chosen

    def _move(self, server: ServerView) -> None:
        """Restart, one at a time, the daemons that run on another key than the credential's."""
        if not self._invitation.node:
            return
        devices = server.devices()
        for config in self.node.configs():
            own = [one for one in devices if one.path in map(printable, config.devices)]
            if config.cluster == self._credential and any(map(server.is_served, own)):
                continue
            self.moved.append(config)
            if self.node.has_units:  # First, so that a run that is killed leaves it to be started.
                services.stop(config.daemon)
            editing.set_key(config.path, "cluster", config.relative(self._credential))
            self.node.start([config])
            if self.node.has_units:
                server.await_up((), [one.id for one in own if one.is_up], self.node.remedy())

    def _list(self, new: Sequence[DrivePlan], found: list[Config]) -> None:
        running = len(found)
        most = self._options.daemons or configs.usual_daemons()
        for drive in new:
            # A unit that runs cannot see a further file.
            fresh = found if self.node.can_take_running(drive.path) else found[running:]
            configs.place(drive.path, found, self._like, most, among=fresh)
        paths = {drive.path for drive in new}
        for config in found:
            if added := [path for path in config.devices if path in paths]:
                self.node.save(config, added)


def _require_own(server: ServerView, kept: Sequence[DrivePlan]) -> None:
    own = {device.id for device in in_service(server.devices())} if kept else set()
    for drive in kept:
        if drive.device not in own:
            raise DeviceInUse(
                f"{printable(drive.path)} is not a device of this node; run `nvstore device assign"
                f" {format_device_id(drive.device)} {server.node}`, or pass --force to erase it"
            )
