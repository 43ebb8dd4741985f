"""Block devices: a private mount of the volume, and a loop device on its one file."""

import contextlib
import errno
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from nvstore.base import cluster_file
from nvstore.base.errors import Busy, Error, InvalidArgument, NotPermitted, from_os_error
from nvstore.base.text import printable, quoted
from nvstore.fs.filesystem import split_volume
from nvstore_client.fuse import loop, mounting, processes, slots
from nvstore_client.fuse.options import MountOptions
from nvstore_client.fuse.reports import ANNOUNCE_XATTR, PID_XATTR
from nvstore_client.fuse.slots import Slot, SlotRecord

HAD_FAILED = (
    "which had failed: what was written after its last successful flush may be lost;"
    " the system log has the cause"
)

_RELEASE_S = 10.0
_PROBING_S = 1.0
"""udev opens a device for a moment after each change."""


def attach(cluster_path: Path | None, volume: str, options: str, sector_bytes: int) -> Path:
    """Return the device. `options` are those of the mount."""
    split_volume(volume)
    cluster_path = cluster_file.locate(MountOptions.parse(options).cluster or cluster_path)
    require_root()
    create = functools.partial(loop.create, sector_bytes=sector_bytes)
    for slot in slots.numbered(volume):
        with slot.held() as own:
            if own and _is_free(slot):
                with occupying(slot, cluster_path, options, create) as device:
                    slots.relink(volume)
                return device
    raise AssertionError("there is always another slot")


@contextlib.contextmanager
def occupying(
    slot: Slot, cluster_path: Path | None, options: str, create: Callable[[Path, bool], Path]
) -> Iterator[Path]:
    """Attach in an empty slot, and undo that only if the block fails.

    `create` makes the device, given the file and whether that is read-only.
    """
    parsed = MountOptions.parse(options)
    name = slot.volume.partition("@")[0]
    cluster = cluster_file.ClusterFile.load(parsed.cluster or cluster_path, name).cluster_id.hex()
    read_only = "@" in slot.volume or "ro" in parsed.kernel_flags
    with contextlib.ExitStack() as undo:
        slot.mount_point.mkdir(exist_ok=True)
        mounting.mount(cluster_path, slot.volume, slot.mount_point, f"block,{options}", False)
        undo.callback(_unmount, slot)
        pid = int(os.getxattr(slot.mount_point, PID_XATTR))
        device = create(slot.file, read_only)
        undo.callback(_release, slot, device)
        slot.save(SlotRecord(cluster, pid, os.fspath(device), not read_only, time.time_ns()))
        undo.callback(slot.forget)
        os.getxattr(slot.mount_point, ANNOUNCE_XATTR)
        yield device
        undo.pop_all()


def vacate(slot: Slot) -> bool:
    """Return whether all that was written is durable. A device that is in use raises Busy."""
    device = slot.device()
    stored = _release(slot, device) if device else True
    _unmount(slot)
    slot.forget()
    return stored


def detach(named: str) -> Path | None:
    """Take a device, a link to it or a volume's name, and return the device if there was one.

    It raises after detaching, too, if what had been written could not be stored.
    """
    require_root()
    slot = _find(named)
    with slot.held() as own:
        if not own:
            raise Busy(
                f"{quoted(named)} is being attached or detached, or a unit or `attach --foreground`"
                " holds it; wait for that, or stop it"
            )
        device = slot.device()
        stored = vacate(slot)
        slots.relink(slot.volume)
    if not stored:
        raise Error(f"detached {device}, {HAD_FAILED}")
    return device


def require_root() -> None:
    if os.geteuid():
        raise NotPermitted("loop devices need root; use sudo, or `nvstore block export`")


def _is_free(slot: Slot) -> bool:
    """Clears away an attachment that has died and that nothing uses. Mounting again in the same
    place then ends its lease, so that no --force is needed."""
    if slot.is_served():
        return False
    try:
        vacate(slot)
    except Busy:
        return False
    slots.relink(slot.volume)
    return True


def _find(named: str) -> Slot:
    recorded = {slot: record for slot in slots.existing() if (record := slot.record())}
    if "/" in named:
        path = os.path.realpath(named)
        found = [slot for slot, record in recorded.items() if record.device == path]
        found = [slot for slot in found if slot.device()] or found[:1]
    else:
        found = [slot for slot in recorded if slot.volume == named]
    if not found:
        raise InvalidArgument(f"{quoted(named)} is not attached here; see `nvstore block list`")
    if len(found) > 1:
        devices = ", ".join(recorded[slot].device for slot in found)
        raise InvalidArgument(f"{quoted(named)} is attached as {devices}; name one of them")
    return found[0]


def _release(slot: Slot, device: Path) -> bool:
    """Return whether all that was written is durable."""
    descriptor = _claim(device)
    try:
        stored = loop.is_read_only(device) or _flush(descriptor)
        loop.clear(descriptor)
    finally:
        os.close(descriptor)
    deadline = time.monotonic() + _RELEASE_S
    while slot.device():
        if time.monotonic() > deadline:
            raise Busy(f"{device} is still open somewhere; close it, and detach again")
        time.sleep(0.01)
    return stored


def _flush(descriptor: int) -> bool:
    try:
        os.fsync(descriptor)
    except OSError:
        return False
    return True


def _claim(device: Path) -> int:
    """Open the device exclusively, or say what uses it."""
    deadline, parts = time.monotonic() + _PROBING_S, loop.with_partitions(device)
    if mounted := _mounted_at(set(parts.values())):
        raise Busy(f"{device} is mounted at {printable(mounted)}; unmount it first")
    while users := [user for part in parts for user in processes.users_of(part)]:
        if time.monotonic() > deadline:
            raise Busy(f"{device} is in use by {', '.join(users[:8])}; stop them first")
        time.sleep(0.1)
    try:
        return os.open(device, os.O_RDONLY | os.O_EXCL)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise from_os_error(error, os.fspath(device)) from None
        raise Busy(
            f"{device} is mounted in a container, or held by swap, LVM or RAID; release it first"
        ) from None


def _mounted_at(numbers: set[str]) -> str:
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = os.fsdecode(line).split(" ")
        if fields[2] in numbers:
            return fields[4].replace("\\040", " ")
    return ""


def _unmount(slot: Slot) -> None:
    """The kernel closes the loop device's file a moment after the device has let go of it."""
    deadline = time.monotonic() + _RELEASE_S
    while mounting.mounted_at(slot.mount_point):
        try:
            mounting.unmount(slot.mount_point)
        except Error:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
