"""Judging a drive by its failed reads. A drive that cannot give data back must not be given more.

    what was seen                                   what follows
    a read failed                                   each new copy is read back before it counts
    that for many copies, or for several new ones   no new copies; the server drains it
    neither superblock can be read                  the device has failed

It serves reads until the last step, because what it can still read may be the last copy.
"""

from nvstore.base.buffers import aligned
from nvstore.base.checksum import BLOCK_BYTES
from nvstore.protocol.extents import Key
from nvstore_daemon.storage.disk import RawDisk

_MOST_BAD_COPIES = 8
_MOST_BAD_WRITES = 3


class ReadHealth:
    def __init__(self) -> None:
        self.is_suspect = False
        self._bad_copies: set[Key] = set()
        self._bad_writes = 0

    @property
    def is_failing(self) -> bool:
        return len(self._bad_copies) >= _MOST_BAD_COPIES or self._bad_writes >= _MOST_BAD_WRITES

    def note_failed_read(self, key: Key | None) -> None:
        """The key is None where it is not known which copy was at fault."""
        self.is_suspect = True
        if key is not None and not self.is_failing:
            self._bad_copies.add(key)

    def note_failed_read_back(self) -> None:
        self._bad_writes += 1


def can_read(disk: RawDisk, block: int) -> bool:
    try:
        disk.read(block, [aligned(BLOCK_BYTES)])
    except OSError:
        return False
    return True
