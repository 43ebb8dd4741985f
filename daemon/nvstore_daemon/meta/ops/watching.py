"""What an operator sees of clients and rounds."""

from collections.abc import Sequence
from typing import Any

from nvstore.base.errors import NotFound
from nvstore.protocol.request import Done, Request
from nvstore.protocol.watching import (
    MAX_LISTED,
    Activity,
    ClientCount,
    ClientInfo,
    Clients,
    EvictClient,
    GetActivity,
    ListClients,
    RoundSummary,
)
from nvstore_daemon.meta.db.database import value
from nvstore_daemon.meta.db.leases import LEASES
from nvstore_daemon.meta.db.rounds import ROUNDS, Round
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import leases
from nvstore_daemon.meta.ops.once import Operation

_EVICTION_NS = 90 * 86400 * 10**9
"""For at least this long, an evicted client is refused a lease in the place of its old one."""
_EXPORT = "NBD at "
_CLIENTS = """
SELECT id, coalesce((SELECT name FROM volumes WHERE volumes.id = leases.volume), ''),
    coalesce((SELECT name FROM snapshots
              WHERE snapshots.volume = leases.volume AND generation = leases.snapshot), ''),
    host, pid, version, mount, opened_ns,
    (SELECT count(*) FROM holds WHERE lease = leases.id),
    (SELECT count(*) FROM locks WHERE lease = leases.id)
FROM leases WHERE volume <> 0 AND id > ? ORDER BY id LIMIT ?
"""
_VERSIONS = """
SELECT version, count(*) FROM leases WHERE volume <> 0 GROUP BY version ORDER BY 2 DESC LIMIT 16
"""


def list_clients(tx: Transaction, request: ListClients) -> Clients:
    rows = tx.db.all(_CLIENTS, request.after, MAX_LISTED)
    found = []
    for id, volume, snapshot, host, pid, version, mount, *rest in rows:
        place = mount.split(" ", 2)[-1]  # After the boot and the namespace.
        kind = "export" if place.startswith(_EXPORT) else "mount" if place else "library"
        where = (host, pid, version, place.removeprefix(_EXPORT))
        connected = tx.presence.is_connected(id)
        found.append(ClientInfo(id, kind, volume, snapshot, *where, connected, *rest))
    return Clients(tuple(found), more=len(found) == MAX_LISTED)


def evict_client(tx: Transaction, request: EvictClient) -> Done:
    if LEASES.find(tx.db, "id = ? AND volume <> 0", request.id) is None:
        raise NotFound(f"there is no client {request.id:016x}; see `nvstore client list`")
    leases.end(tx, request.id, "was evicted")
    tx.db.run("DELETE FROM evictions WHERE evicted_ns < ?", tx.now_ns - _EVICTION_NS)
    tx.db.run("INSERT INTO evictions VALUES (?, ?)", request.id, tx.now_ns)
    return Done()


def get_activity(tx: Transaction, request: GetActivity) -> Activity:
    current = ROUNDS.select(tx.db, "ended_ns = 0 ORDER BY opened_ns LIMIT ?", MAX_LISTED)
    ended: list[Round] = []
    if after_ns := request.ended_after_ns:
        ended = ROUNDS.select(tx.db, "ended_ns > ? ORDER BY ended_ns LIMIT ?", after_ns, MAX_LISTED)
    counts = tuple(ClientCount(*row) for row in tx.db.all(_VERSIONS))
    return Activity(tx.now_ns, _summarize(tx, current), _summarize(tx, ended), counts)


def _summarize(tx: Transaction, rounds: Sequence[Round]) -> tuple[RoundSummary, ...]:
    written = "SELECT sum(written_bytes) FROM ranks WHERE volume = ? AND round = ?"
    return tuple(
        RoundSummary(
            value(tx.db, "SELECT name FROM volumes WHERE id = ?", one.volume) or "",
            one.name,
            one.attempt,
            one.state,
            one.agreed.world_size,
            one.joined,
            one.voted,
            int(value(tx.db, written, one.volume, one.id) or 0),
            one.opened_ns,
            one.ended_ns,
        )
        for one in rounds
    )


OPERATIONS: dict[type[Request[Any]], Operation] = {
    ListClients: list_clients,
    EvictClient: evict_client,
    GetActivity: get_activity,
}
