"""What the kernel knows of the drive behind a path, to tell an operator which one to pull."""

import contextlib
import os
import stat
from pathlib import Path

from nvstore.base.text import printable

_MODEL_FILES = ("device/model",)
_SERIAL_FILES = ("device/serial", "serial", "device/wwid", "wwid")
"""NVMe, virtio, then SCSI, which offers only a world-wide name as text."""


def identify(path: Path, sysfs: Path = Path("/sys")) -> tuple[str, str]:
    """Return the model and the serial number, each empty if it is not known."""
    try:
        status = path.stat()
    except OSError:
        return "", ""
    number = status.st_rdev if stat.S_ISBLK(status.st_mode) else status.st_dev
    drive = (sysfs / f"dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    if (drive / "partition").exists():
        drive = drive.parent
    return _first(drive, _MODEL_FILES), _first(drive, _SERIAL_FILES)


def _first(drive: Path, names: tuple[str, ...]) -> str:
    for name in names:
        with contextlib.suppress(OSError):
            if text := (drive / name).read_bytes().strip(b" \n\0"):
                return printable(text[:128])
    return ""
