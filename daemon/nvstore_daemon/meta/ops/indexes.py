"""What building a snapshot's index needs of the database."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nvstore.base.errors import InvalidArgument
from nvstore.base.units import GIB
from nvstore.protocol.indexes import GRANT_LIFE_S, GetIndex
from nvstore.protocol.tables import FilePage, ListFiles
from nvstore_daemon.meta.db import devices, inodes, snapshots, tokens, volumes
from nvstore_daemon.meta.db.leases import LeaseRow
from nvstore_daemon.meta.db.tokens import Token
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import tables, tenancy

_MOST_BYTES = 64 * GIB
"""Of all indexes together. It bounds the list of their copies, which is kept in memory."""
_PART_OF_POOL = 32
_PART_OF_FREE = 4


@dataclass(frozen=True, slots=True)
class View:
    """A snapshot as one token sees it, or as the cluster key does."""

    volume: int
    generation: int
    token_id: int
    token: Token | None = field(compare=False)
    lease: LeaseRow = field(compare=False)
    """Of one who asked. Only its volume and snapshot matter, so it may have ended."""


def view_of(tx: Transaction, request: GetIndex) -> View:
    if not tx.lease.snapshot:
        raise InvalidArgument("only a snapshot has a stored index")
    inodes.require_directory(tx, request.directory)
    return View(tx.lease.volume, tx.lease.snapshot, tx.lease.token, tx.token, tx.lease)


def list_pages(tx: Transaction, view: View, wanted: Sequence[ListFiles]) -> list[FilePage]:
    """Answer as many as one transaction may, with the checks that the token's own would get."""
    tx.caller, tx.token = view.lease, view.token
    pages = []
    for asked in wanted:
        allowed = tenancy.authorize(tx, view.token, asked) if view.token else asked
        assert isinstance(allowed, ListFiles)
        pages.append(tables.list_files(tx, allowed, GRANT_LIFE_S))
        if tx.is_spent:
            break
    return pages


def ended(tx: Transaction, views: Iterable[View]) -> set[View]:
    """Return those whose snapshot, volume or token is gone."""
    return {
        view
        for view in views
        if not snapshots.is_readable(tx.db, view.volume, view.generation)
        or (view.token_id and not tokens.exists(tx.db, view.token_id))
    }


def allowed_bytes(tx: Transaction) -> int:
    """Of device space, for all indexes. It shrinks to nothing as the pool fills."""
    capacity, used = devices.pool_bytes(tx)
    reserving = volumes.reserving(tx.db)
    kept = sum(max(0, v.reserved_bytes - v.used_bytes) * v.layout.overhead for v in reserving)
    free = max(0, int(capacity - used - kept))
    return min(_MOST_BYTES, capacity // _PART_OF_POOL, free // _PART_OF_FREE)
