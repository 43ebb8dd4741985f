"""This host's record of its attachments: a directory for each, and the links in /dev/nvstore.

Nothing here touches a mount, so one whose process is stopped holds up no other.
"""

import contextlib
import fcntl
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from nvstore.protocol.blocks import DISK_NAME
from nvstore_client.fuse import loop, processes

SLOTS = Path("/run/nvstore/block")
LINKS = Path("/dev/nvstore")


@dataclass(frozen=True, slots=True)
class SlotRecord:
    cluster: str
    pid: int
    device: str
    writable: bool
    since_ns: int


@dataclass(frozen=True, slots=True)
class Slot:
    """Named `VOLUME.SUFFIX`. It holds the mount point, and a record once there is a device."""

    directory: Path

    @property
    def volume(self) -> str:
        return self.directory.name.rpartition(".")[0]

    @property
    def mount_point(self) -> Path:
        return self.directory / "mount"

    @property
    def file(self) -> Path:
        return self.mount_point / os.fsdecode(DISK_NAME)

    def record(self) -> SlotRecord | None:
        try:
            return SlotRecord(**json.loads((self.directory / "record").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def save(self, record: SlotRecord) -> None:
        (self.directory / "record").write_text(json.dumps(asdict(record)))

    def forget(self) -> None:
        (self.directory / "record").unlink(missing_ok=True)

    def device(self) -> Path | None:
        """None if it has been detached by other means, and perhaps used again since."""
        record = self.record()
        unmounted = Path("/", self.file.name)  # What sysfs shows once the mount has been removed.
        if record is None:  # A command may have been killed before it could write one.
            return next(iter(loop.devices_on(self.file)), None)
        device = Path(record.device)
        return device if loop.backing_file(device) in (self.file, unmounted) else None

    def is_served(self) -> bool:
        record = self.record()
        with contextlib.suppress(OSError):
            return record is not None and processes.serves_mounts(record.pid)
        return False

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Yield whether this process has the slot to itself. An empty one is removed after."""
        self.mount_point.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        with locked(self.directory, fcntl.LOCK_NB) as own:
            try:
                yield own
            finally:
                if own and not self.record():
                    for directory in (self.mount_point, self.directory):
                        with contextlib.suppress(OSError):
                            directory.rmdir()


def existing() -> list[Slot]:
    return [Slot(directory) for directory in sorted(SLOTS.glob("*.*"))]


def numbered(volume: str) -> Iterator[Slot]:
    return (Slot(SLOTS.resolve() / f"{volume}.{number}") for number in itertools.count())


def relink(volume: str) -> None:
    """Point the link at the newest writer, else reader. Another cluster's volume cannot take it."""
    LINKS.mkdir(mode=0o755, exist_ok=True)
    with locked(LINKS):
        slots = [slot for slot in existing() if slot.volume == volume and slot.device()]
        records = sorted(filter(None, map(Slot.record, slots)), key=lambda one: one.since_ns)
        if not records:
            (LINKS / volume).unlink(missing_ok=True)
            return
        own = [record for record in reversed(records) if record.cluster == records[0].cluster]
        draft = LINKS / ".draft"
        draft.unlink(missing_ok=True)
        draft.symlink_to(max(own, key=lambda one: one.writable).device)
        draft.rename(LINKS / volume)
        for record in records:
            loop.announce(Path(record.device))


@contextlib.contextmanager
def locked(directory: Path, flags: int = 0) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
            own = os.path.samestat(os.fstat(descriptor), directory.stat())
        except (BlockingIOError, FileNotFoundError):
            own = False
        yield own
