"""Block volumes: one sparse file, which only the lease that attached it for writing may change."""

from nvstore.protocol.codec import record
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.request import Access, Done, Effect, Request, request

DISK_NAME = b"disk"
DISK_INODE = ROOT_INODE + 1
MAX_DISK_BYTES = 1 << 50


@request(110, Access.READ, Effect.ONCE)
class Attach(Request[Done]):
    """Lasts as long as the lease, unless another writer takes over with `force`."""

    writable: bool
    force: bool = False
    place: str = ""
    """For people: the mount point, device or address through which it is used."""


@record
class Attachment:
    volume: str
    snapshot: str
    writable: bool
    host: str
    pid: int
    place: str
    since_ns: int


@record
class Attachments:
    attachments: tuple[Attachment, ...]


@request(111, Access.ADMIN)
class ListAttachments(Request[Attachments]):
    pass
