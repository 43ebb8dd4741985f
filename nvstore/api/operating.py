"""Keeping a cluster healthy: maintenance, draining, scrubbing, checking and backups."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from nvstore.api.link import ClusterLink
from nvstore.api.places import find_mounts
from nvstore.base import backup_file
from nvstore.base.config import sync_directory
from nvstore.base.errors import AlreadyExists, Busy, Corrupt, DeviceFailed, InvalidArgument
from nvstore.base.tasks import for_each
from nvstore.base.text import printable
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol import operating as requests
from nvstore.protocol.extents import DeviceId, format_device_id
from nvstore.protocol.nodes import Device, DeviceMode, GetDeviceMap, GetStatus
from nvstore.protocol.operating import Backup, Loss, Losses
from nvstore.protocol.request import Request

R = TypeVar("R")

Progress = Callable[[int], None]
"""Called with the bytes just dealt with, from any thread."""

_DEVICES_AT_ONCE = 32
_STUCK_S = 20.0


@dataclass(slots=True)
class Findings:
    copies: int = 0
    size_bytes: int = 0
    damaged_copies: int = 0
    """Found missing or failing their checksums. Repair replaces those that it can."""
    degraded_extents: int = 0
    """At the end."""
    unchecked: list[str] = field(default_factory=list)
    """A line for each device that could not be asked."""
    faults: tuple[str, ...] = ()
    """Where the metadata contradicts itself."""
    losses: tuple[Loss, ...] = ()
    more_losses: bool = False
    alarm: bool = False
    """The database may have gone back in time, and what it does not know was not checked."""

    @property
    def clean(self) -> bool:
        return not (self.faults or self.losses or self.more_losses)


class Operating:
    def __init__(self, link: ClusterLink) -> None:
        self._link = link

    def set_maintenance(self, node: str, on: bool, pause: Sequence[str] = ()) -> None:
        """Stop new writes to a node and hold off its repair, unless data would be unreadable.

        Data of the volumes in `pause` may be, if they have one copy.
        """
        self._wait(requests.SetMaintenance(node, on, tuple(pause)))

    def paused_without(self, node: str) -> list[str]:
        """Name the volumes with one copy that need a node. Raises Busy if others need it too."""
        return list(self._wait(requests.FindPauses(node)).volumes)

    def start_drain(self, devices: Sequence[DeviceId]) -> None:
        self._wait(requests.Drain(tuple(devices)))

    def cancel_drain(self, devices: Sequence[DeviceId]) -> None:
        self._wait(requests.Drain(tuple(devices), cancel=True))

    def held_bytes(self, devices: Sequence[DeviceId]) -> int:
        return self._wait(requests.GetLoad(tuple(devices))).size_bytes

    def await_drain(self, devices: Sequence[DeviceId], progress: Progress = lambda _: None) -> None:
        """Return once they are empty. If this raises, the drain still goes on when it can."""
        last, moved_at = None, time.monotonic()
        while True:
            asked_at, load = time.monotonic(), self._wait(requests.GetLoad(tuple(devices)))
            progress(last.size_bytes - load.size_bytes if last else 0)
            if not load.copies:
                return
            if last is None or load.copies != last.copies or not load.obstacle:
                moved_at = asked_at
            elif asked_at - moved_at > _STUCK_S:
                raise Busy(f"the drain is held up with {load.copies} copies left: {load.obstacle}")
            if any(d.id in devices and d.is_in_pool for d in self._wait(GetDeviceMap()).devices):
                raise Busy("the drain was cancelled")
            last = load
            time.sleep(max(0.2, 4 * (time.monotonic() - asked_at)))

    def remove_device(self, device: DeviceId, lost: bool = False) -> Losses:
        """Forget a device. With `lost`, even if it holds the last of some bytes: return those."""
        return self._wait(requests.Retire((device,), lost=lost))

    def remove_node(self, node: str, lost: bool = False) -> Losses:
        return self._wait(requests.Retire((), node, lost))

    def scrub(self, progress: Progress = lambda _: None) -> Findings:
        """Read every copy, and return once repair has done what it can."""
        findings = self._check_devices(True, progress)
        self._wait(requests.AwaitRepair())
        return self._conclude(findings)

    def fsck(self, progress: Progress = lambda _: None) -> Findings:
        """Check the metadata against itself, and against what the devices say they hold."""
        findings = self._check_devices(False, progress)
        findings.faults = self._wait(requests.CheckMetadata()).faults
        return self._conclude(findings)

    def backup(self, path: str | os.PathLike[str]) -> Backup:
        """Write a consistent copy of the metadata. Once whole, it replaces a backup at `path`."""
        path = Path(os.path.realpath(path))
        _require_place_for_backup(path)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".nvstore-backup-")
        try:
            with open(descriptor, "wb") as file:
                backup = self._wait(requests.TakeBackup())
                while data := self._wait(requests.ReadBackup(backup.id, file.tell())).data:
                    file.write(data)
                file.flush()
                os.fsync(descriptor)
            backup_file.verify(Path(draft))
            os.replace(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
        sync_directory(path.parent)
        return backup

    def back_up_to_devices(self) -> Backup:
        """Do now what the metadata server does by itself from time to time."""
        return self._wait(requests.BackUpToDevices())

    def release_backups(self) -> None:
        """Free the deleted data that is kept so that the backups taken so far stay whole."""
        self._wait(requests.ReleaseBackups())

    def clear_alarm(self) -> None:
        """Let devices delete again, starting with all that the database does not know."""
        self._wait(requests.ClearAlarm())

    def _check_devices(self, read: bool, progress: Progress) -> Findings:
        findings = Findings()

        async def check_all(filesystem: FileSystem) -> None:
            async def check(device: Device) -> None:
                after: bytes | None = b""
                try:
                    while after is not None:
                        done = await filesystem.lease.wait(
                            requests.ScrubStep(device.id, after, read)
                        )
                        findings.copies += done.copies
                        findings.size_bytes += done.size_bytes
                        findings.damaged_copies += done.damaged
                        progress(done.size_bytes)
                        after = done.after or None
                except DeviceFailed as error:
                    findings.unchecked.append(str(error))

            devices = (await filesystem.lease.call(GetDeviceMap())).devices
            findings.unchecked += [
                f"device {format_device_id(device.id)} on {device.node} is {device.state}"
                for device in devices
                if not device.is_up and device.mode != DeviceMode.REMOVED
            ]
            await for_each(check, [device for device in devices if device.is_up], _DEVICES_AT_ONCE)

        self._link.run("", check_all)
        return findings

    def _conclude(self, findings: Findings) -> Findings:
        found = self._wait(requests.FindLosses())
        findings.losses, findings.more_losses = found.losses, found.more
        status = self._wait(GetStatus())
        findings.degraded_extents, findings.alarm = status.degraded_extents, status.alarm
        return findings

    def _wait(self, request: Request[R]) -> R:
        """These take as long as the cluster is large, so only silence is an outage."""
        return self._link.run("", lambda filesystem: filesystem.lease.wait(request))


def _require_place_for_backup(path: Path) -> None:
    name = printable(path)
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InvalidArgument(f"{name} is not a file in a directory that exists")
    device = path.parent.stat().st_dev
    if f"{os.major(device)}:{os.minor(device)}" in {mount.device for mount in find_mounts()}:
        raise InvalidArgument(
            f"{name} is in an nvstore mount, and would be lost with its database; use another disk"
        )
    if path.exists() and path.stat().st_size:
        try:
            backup_file.verify(path)
        except Corrupt:  # It could be the database itself, or a device.
            raise AlreadyExists(f"{name} exists, and is not a backup; give another name") from None
