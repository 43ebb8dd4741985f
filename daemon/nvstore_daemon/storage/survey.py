"""Whether a drive may be formatted without a second thought. Nothing here changes one.

This is stricter than `nvstored format`, which takes a drive that no known program has signed. A
join may take drives that nobody named, so it also wants zeros at both ends, and no other opener.
"""

import contextlib
import errno
import os
import stat
import time
from dataclasses import dataclass, replace
from pathlib import Path

from nvstore.base.buffers import aligned
from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import DeviceInUse, InvalidArgument, ReadOnly
from nvstore.base.text import printable
from nvstore.base.units import MIB, format_size
from nvstore_daemon.storage import drives, signatures
from nvstore_daemon.storage.disk import DirectDisk
from nvstore_daemon.storage.format.superblock import (
    FIRST_LOG_BLOCK,
    Unusable,
    area_blocks_for,
    choose_superblock,
)
from nvstore_daemon.storage.index import read_slots
from nvstore_daemon.storage.provision import MIN_DEVICE_BYTES

_EDGE_BLOCKS = 2 * MIB // BLOCK_BYTES
_GLANCE_S = 1.0
"""Monitors and volume managers open every drive for less than this."""


@dataclass(frozen=True, slots=True)
class DriveSurvey:
    size_bytes: int = 0
    model: str = ""
    serial: str = ""
    problem: str = ""
    """Why it cannot be formatted at all, as a whole sentence."""
    contents: str = ""
    """What formatting would destroy."""
    device: int = 0
    """Its id, if it is a device of this cluster."""
    encrypted: bool = False
    unused: bool = False
    """All that it holds is a format, whole or cut short, that no daemon has served."""


def survey(path: Path, cluster_id: bytes) -> DriveSurvey:
    found = DriveSurvey(0, *drives.identify(path)) if path.is_block_device() else DriveSurvey()
    try:
        with contextlib.closing(DirectDisk(path)) as disk:
            found = replace(found, size_bytes=disk.size_blocks * BLOCK_BYTES)
            _require_usable(disk)
            return _with_contents(found, disk, path, cluster_id)
    except OSError as error:
        problem = str(error) if printable(path) in str(error) else f"{printable(path)}: {error}"
        return replace(found, problem=problem)


def identify(path: Path, cluster_id: bytes) -> DriveSurvey:
    """Say only which device it is, if any. This keeps no daemon from it."""
    with contextlib.suppress(OSError), contextlib.closing(DirectDisk(path, read_only=True)) as disk:
        superblock, _ = choose_superblock(read_slots(disk), cluster_id)
        return DriveSurvey(device=superblock.device, encrypted=superblock.encrypted)
    return DriveSurvey()


def require_blank(path: Path, cluster_id: bytes) -> None:
    found = survey(path, cluster_id)
    if found.problem or (found.contents and not found.unused):
        raise DeviceInUse(found.problem or f"{printable(path)} holds {found.contents} now")


def _require_usable(disk: DirectDisk) -> None:
    if (size_bytes := disk.size_blocks * BLOCK_BYTES) < MIN_DEVICE_BYTES:
        raise InvalidArgument(
            f"{disk.name} has {format_size(size_bytes)}, and a device needs at least"
            f" {format_size(MIN_DEVICE_BYTES)}"
        )
    if disk.is_file:
        return
    number = os.fstat(disk.descriptor).st_rdev
    with contextlib.suppress(FileNotFoundError):
        flag = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}/ro")
        if flag.read_text().strip() == "1":
            raise ReadOnly(f"{disk.name} is read-only")
    if not _other_opener(number):
        return
    time.sleep(_GLANCE_S)
    if user := _other_opener(number):
        raise DeviceInUse(f"{disk.name} is in use by process {user}; stop that first")


def _other_opener(number: int) -> str:
    """A virtual machine or a database can use a drive without holding it exclusively."""
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{process}/comm").read_text() in ("systemd-udevd\n", "(udev-worker)\n"):
                continue  # It probes each drive that was just closed.
            for link in Path(f"/proc/{process}/fd").iterdir():
                if int(process) != os.getpid() and _leads_to(link, number):
                    return process
    return ""


def _leads_to(link: Path, number: int) -> bool:
    try:
        # Looking at any other file could hang, on a mount whose server is gone.
        status = link.stat() if os.readlink(link).startswith("/dev/") else None
    except OSError:
        return False
    return status is not None and stat.S_ISBLK(status.st_mode) and status.st_rdev == number


def _with_contents(
    found: DriveSurvey, disk: DirectDisk, path: Path, cluster_id: bytes
) -> DriveSurvey:
    contents = signatures.describe_contents(disk, path, cluster_id) or ""
    with contextlib.suppress(Unusable):
        superblock, _ = choose_superblock(read_slots(disk), cluster_id)
        # A daemon begins a new log before it stores anything. Only a plain format has begun one.
        unused = superblock.generation == (0 if superblock.encrypted else 1)
        found = replace(found, device=superblock.device, encrypted=superblock.encrypted)
        return replace(found, contents=contents, unused=unused)
    if contents not in ("", "other data"):
        return replace(found, contents=contents)
    # A format writes one page of its log before its superblocks, and may be killed in between.
    first_page = FIRST_LOG_BLOCK + area_blocks_for(disk.size_blocks)
    written = _written_blocks(disk)
    if written == [first_page]:
        return replace(found, contents="a format that was cut short", unused=True)
    return replace(found, contents="other data" if written else "")


def _written_blocks(disk: DirectDisk) -> list[int]:
    """Return the first two that are not zeros: of a whole file, or of a drive's two ends."""
    written: list[int] = []
    buffer, last = aligned(_EDGE_BLOCKS * BLOCK_BYTES), disk.size_blocks - _EDGE_BLOCKS
    start = 0
    while start < disk.size_blocks and len(written) < 2:
        start = min(start, last)
        disk.read(start, [buffer])
        if (data := bytes(buffer)) != bytes(len(data)):
            blocks = (data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))
            written += [start + at for at, block in enumerate(blocks) if block.strip(b"\0")]
        start += _EDGE_BLOCKS
        start = _next_data(disk, start) if disk.is_file else max(start, last)
    return sorted(set(written))[:2]


def _next_data(disk: DirectDisk, block: int) -> int:
    try:
        return os.lseek(disk.descriptor, block * BLOCK_BYTES, os.SEEK_DATA) // BLOCK_BYTES
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return disk.size_blocks
