"""Choosing the drives that a node is to take. Only `prepare` changes one."""

import enum
import errno
import fcntl
import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nvstore.base.errors import DeviceInUse, InvalidArgument
from nvstore.base.text import printable
from nvstore.protocol.extents import DeviceId, format_device_id
from nvstore_client.install import nvstored
from nvstore_client.joining.kernel import Kernel, is_same_drive

_NO_DEVICE = DeviceId(0)
_RELEASE_S = 30.0


class Action(enum.StrEnum):
    FORMAT = "format"
    ERASE = "erase"
    KEEP = "keep"
    """It is this node's device, with data, and only has to be listed."""
    NONE = "none"
    """A daemon's config lists it already."""
    SKIP = "skip"


@dataclass(frozen=True, slots=True)
class SurveyedDrive:
    """As `nvstored survey` reports it."""

    size_bytes: int
    model: str
    serial: str
    problem: str
    contents: str
    device: DeviceId
    encrypted: bool
    unused: bool


@dataclass(frozen=True, slots=True)
class DrivePlan:
    path: Path
    action: Action
    size_bytes: int = 0
    model: str = ""
    serial: str = ""
    reason: str = ""
    device: DeviceId = _NO_DEVICE
    encrypted: bool = False
    """Whether it is to be, or for a device that is kept, whether it is."""

    @property
    def is_formatted_now(self) -> bool:
        return self.action in (Action.FORMAT, Action.ERASE)


@dataclass(frozen=True, slots=True)
class Chooser:
    cluster_id: bytes
    listed: Sequence[DrivePlan]
    is_own: Callable[[DeviceId], bool]
    takes_unused: bool
    """Whether an empty format counts as blank, as that of a run that was killed must."""
    encrypt: bool
    kernel: Kernel = field(default_factory=Kernel)

    def named(self, paths: Sequence[Path], force: bool) -> list[DrivePlan]:
        """Raise if any of them cannot be taken."""
        unique: list[Path] = []
        for path in map(Path.absolute, paths):
            if not any(is_same_drive(path, other) for other in unique):
                unique.append(path)
        drives = self._judge(unique, force)
        for drive in drives:
            if drive.action is Action.SKIP:
                raise DeviceInUse(drive.reason)
        return drives

    def all_blank(self) -> list[DrivePlan]:
        """Return every drive of the host. A drive that the kernel objects to is not opened."""
        found = self.kernel.whole_drives()
        drives = self._judge([path for path in found if not found[path]], force=None)
        return drives + [
            DrivePlan(path, Action.SKIP, reason=why) for path, why in found.items() if why
        ]

    def _judge(self, paths: Sequence[Path], force: bool | None) -> list[DrivePlan]:
        """Without `force`, true or false, the drives were not named."""
        drives = {p: one for p in paths for one in self.listed if is_same_drive(p, one.path)}
        if new := [path for path in paths if path not in drives]:
            for path, found in zip(new, survey(new, self.cluster_id), strict=True):
                drives[path] = self._decide(path, found, force)
        return [drives[path] for path in paths]

    def _decide(self, path: Path, found: SurveyedDrive, force: bool | None) -> DrivePlan:
        described = (found.size_bytes, found.model, found.serial)
        drive = DrivePlan(self.kernel.stable_path(path), Action.FORMAT, *described)
        drive = replace(drive, device=found.device, encrypted=self.encrypt)
        if found.problem:
            return replace(drive, path=path, action=Action.SKIP, reason=found.problem)
        if not found.contents or (found.unused and self.takes_unused):
            return replace(drive, encrypted=self.encrypt or found.encrypted)
        if force is None:
            return replace(
                drive, path=path, action=Action.SKIP, reason=f"it holds {found.contents}"
            )
        if found.device and not found.unused and self.is_own(found.device):
            return replace(drive, action=Action.KEEP, encrypted=found.encrypted)
        if force:
            return replace(drive, action=Action.ERASE, reason=found.contents)
        reason = (
            f"{printable(path)} is not blank: it holds {found.contents}; pass --force to erase it"
        )
        if found.device and not found.unused:
            reason += (
                f", or first run `nvstore device assign {format_device_id(found.device)} NODE`"
            )
        return replace(drive, action=Action.SKIP, reason=reason)


def survey(paths: Sequence[Path], cluster_id: bytes, *options: str) -> list[SurveyedDrive]:
    report = nvstored.run("survey", "--cluster-id", cluster_id.hex(), *options, *paths)
    return [SurveyedDrive(**found) for found in json.loads(report)]


def as_listed(paths: Sequence[Path], cluster_id: bytes) -> list[DrivePlan]:
    """Ask the drives themselves. The server's paths are stale wherever a daemon is not running."""
    found = survey(paths, cluster_id, "--identify") if paths else []
    return [
        DrivePlan(path, Action.NONE, device=one.device, encrypted=one.encrypted)
        for path, one in zip(paths, found, strict=True)
    ]


def require_encrypted(chosen: Sequence[DrivePlan]) -> None:
    for drive in chosen:
        if drive.action in (Action.KEEP, Action.NONE) and drive.device and not drive.encrypted:
            raise InvalidArgument(
                f"{printable(drive.path)} is device {format_device_id(drive.device)} already, and"
                " is not encrypted; `nvstore device replace --encrypt` moves its data"
            )


def await_release(path: Path) -> None:
    """Give a daemon time to let go of a drive, so that a script can wipe that next."""
    give_up_at = time.monotonic() + _RELEASE_S
    while time.monotonic() < give_up_at:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_EXCL), "rb") as drive:
                if path.is_file():
                    fcntl.flock(drive, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EWOULDBLOCK):
                return
        time.sleep(0.1)


def prepare(drive: DrivePlan, cluster_path: Path) -> DrivePlan:
    """Format it if that was chosen. One that was blank is looked at again, as time has passed."""
    if not drive.is_formatted_now:
        return drive
    options = ["--force" if drive.action is Action.ERASE else "--if-blank"]
    options += ["--encrypt"] * drive.encrypted
    made = nvstored.run("format", drive.path, "--cluster", cluster_path, "--json", *options)
    return replace(drive, device=DeviceId(int(json.loads(made)["id"], 16)))
