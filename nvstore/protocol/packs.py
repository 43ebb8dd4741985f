"""Many small new files that share one extent and one transaction."""

from nvstore.protocol.codec import record
from nvstore.protocol.extents import Extent
from nvstore.protocol.request import Access, Done, Effect, Request, request

MAX_PACKED_FILES = 256


@record
class PackedFile:
    name: bytes
    size_bytes: int


@request(95, Access.WRITE, Effect.ONCE)
class CreatePacked(Request[Done]):
    """Create all of these files or none. Their bytes follow one another in the durable extent.

    The reply has no facts, so this is not for a client that caches names.
    """

    parent: int
    mode: int
    uid: int
    gid: int
    extent: Extent
    files: tuple[PackedFile, ...]
