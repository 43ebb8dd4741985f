"""Running a request under its lease, at most once however often it arrives.

A client that gets no answer cannot tell whether its change was made, and sends it again. Run twice,
a `mkdir` would fail on its own directory, and an append would add its bytes twice.

    client                         server
    mkdir, sequence 7 ───────────▶ commit the directory and outcome 7
                          ✗ ◀───── the reply is lost, or the server dies
    mkdir, sequence 7 ───────────▶ outcome 7 exists: return it, and change nothing

Invariant: a change and its outcome commit together or not at all. A refusal is an outcome too, so
that a late copy of the request cannot succeed after the client was told that it failed. `TryAgain`
is none. Outcomes below the client's watermark are forgotten, and their sequences refused.
"""

from collections.abc import Callable
from typing import Any

from nvstore.base.errors import Error, InvalidArgument, LeaseEnded, ReadOnly, TryAgain, rebuild
from nvstore.protocol import codec
from nvstore.protocol.delegation import ApplyChanges, Delegate
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.leases import UpdateLease
from nvstore.protocol.request import Access, Effect, Failure, Request
from nvstore_daemon.meta.db import leases, outcomes
from nvstore_daemon.meta.db.leases import LEASES
from nvstore_daemon.meta.db.tokens import Token
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VOLUMES
from nvstore_daemon.meta.ops import blocks, granting, tenancy
from nvstore_daemon.meta.ops.steps import Unfinished

Operation = Callable[[Transaction, Any], Any]

_NEVER_WAITING = (ApplyChanges, Delegate, UpdateLease)
"""A holder may have to finish these before it can give back, so they wait for no other holder."""
_PRUNE_EVERY = 32


def perform(
    tx: Transaction,
    operation: Operation,
    request: Request[Any],
    origin: RequestOrigin,
    token: Token | None = None,
    likely_volume: int = 0,
) -> Any:
    """Return the reply, or return the Error of a failure that has to commit as an outcome."""
    tx.token, tx.request = token, request
    tx.heeds_delegations = not isinstance(request, _NEVER_WAITING)
    if origin.lease:
        if request.EFFECT is Effect.ONCE:
            outcomes.read_ahead(tx.db, origin.lease, origin.sequence)
        if likely_volume:
            VOLUMES.read_ahead(tx.db, likely_volume)
        tx.caller = LEASES.get(tx.db, origin.lease)
        if tx.caller is None:
            raise LeaseEnded("the client's lease has ended")
        if tx.caller.snapshot and request.ACCESS is Access.WRITE:
            raise ReadOnly("a snapshot is read-only")
    if request.EFFECT is not Effect.ONCE:
        return _run(tx, operation, request)
    lease = tx.lease
    if origin.sequence < max(lease.watermark, 1):
        raise InvalidArgument("this request was answered before, and its outcome is forgotten")
    if stored := outcomes.find(tx.db, lease.id, origin.sequence):
        tx.effects.replayed = True
        if not stored[0]:
            return codec.decode(request.REPLY, stored[1])
        failure = codec.decode(Failure, stored[1])
        return rebuild(failure.name, failure.errno, failure.message)
    try:
        result = recorded = _run(tx, operation, request)
    except TryAgain:
        raise
    except Error as error:
        tx.roll_back()
        result, recorded = error, Failure(type(error).__name__, error.errno or 0, str(error))
    if isinstance(result, Unfinished):
        return result
    outcomes.save(
        tx.db, lease.id, origin.sequence, int(result is not recorded), codec.encode(recorded)
    )
    if origin.watermark >= lease.watermark + _PRUNE_EVERY:
        leases.set_watermark(tx.db, lease.id, origin.watermark)
        outcomes.forget_below(tx.db, lease.id, origin.watermark)
    return result


def _run(tx: Transaction, operation: Operation, request: Request[Any]) -> Any:
    if tx.caller and tx.caller.block and request.ACCESS is Access.WRITE:
        blocks.check_change(tx, request)
    if tx.token is None:
        return operation(tx, request)
    reply = operation(tx, tenancy.authorize(tx, tx.token, request))
    return granting.with_grants(tx, tx.token, reply)
