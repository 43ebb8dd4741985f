"""What an operator sees of clients, checkpoint rounds and traffic."""

from nvstore.protocol.codec import record
from nvstore.protocol.extents import LeaseId
from nvstore.protocol.request import Access, Done, Effect, Request, request

MAX_LISTED = 2048


@record
class ClientInfo:
    id: LeaseId
    kind: str
    """`mount`, `export` or `library`."""
    volume: str
    snapshot: str
    host: str
    pid: int
    version: str
    place: str
    """The mount point, or where an export listens."""
    connected: bool
    since_ns: int
    open_files: int
    locks: int


@record
class Clients:
    clients: tuple[ClientInfo, ...]
    more: bool = False


@request(140, Access.ADMIN)
class ListClients(Request[Clients]):
    """The holders of leases on volumes, in order of id."""

    after: int = 0


@request(141, Access.ADMIN, Effect.ONCE)
class EvictClient(Request[Done]):
    """End a lease: its locks go, its rounds abort, and nothing more commits under it."""

    id: LeaseId


@record
class RoundSummary:
    volume: str
    name: bytes
    attempt: str
    state: str
    world_size: int
    joined: int
    voted: int
    written_bytes: int
    opened_ns: int
    ended_ns: int


@record
class ClientCount:
    version: str
    count: int


@record
class Activity:
    now_ns: int
    open_rounds: tuple[RoundSummary, ...]
    """The oldest first."""
    ended_rounds: tuple[RoundSummary, ...]
    """In the order in which they ended."""
    clients: tuple[ClientCount, ...]
    """The commonest version first."""


@request(142, Access.ADMIN)
class GetActivity(Request[Activity]):
    ended_after_ns: int = 0
    """List the rounds that have ended since then, or none if this is 0."""


@record
class Traffic:
    """Totals since a daemon started."""

    requests: int
    errors: int
    received_bytes: int
    sent_bytes: int


@request(143, Access.ADMIN)
class GetTraffic(Request[Traffic]):
    """Every daemon answers for itself."""
