"""Talking to a mount through its control file, which needs neither a key nor the cluster file.

Every directory of a mount has one, unlisted. A request is a frame passed to an ioctl, which also
works on a read-only mount. The reply is a frame that is read once the file polls readable. A
request that changes something needs the file open for writing, which takes write permission on
the directory. Catalog requests go as they are; the mount fills in the parent and the user.
"""

from nvstore.protocol.checkpoints import Outcome, Terms
from nvstore.protocol.codec import record
from nvstore.protocol.request import Access, Request, request

REQUEST_BYTES = 4096
SUBMIT = 1 << 30 | REQUEST_BYTES << 16 | ord("n") << 8 | 0x56
"""_IOW('n', 0x56, char[REQUEST_BYTES])"""


@request(101, Access.WRITE)
class Enter(Request[Outcome]):
    """Join a round. If the file is released before the round ends, the round aborts.

    After the reply, the next frame to read is the round's final Outcome.
    """

    name: bytes
    terms: Terms
    rank: int
    mode: int


@request(102, Access.WRITE)
class Finish(Request[Outcome]):
    """Vote or, given a reason, abort. It has no reply but the final Outcome."""

    failure: str = ""


@record
class Verification:
    files: int
    size_bytes: int
    lost: tuple[str, ...]
    """A line for each file with bytes that no copy could give."""
    degraded: tuple[str, ...]
    """A line for each file that is whole, but has a damaged or unreachable copy."""


@request(103, Access.READ)
class Verify(Request[Verification]):
    name: bytes
