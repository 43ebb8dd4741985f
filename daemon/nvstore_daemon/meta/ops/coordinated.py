"""The record of a coordinated round, which has one row for all of its ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from nvstore.base.errors import InvalidArgument
from nvstore.base.text import name_ranks, printable
from nvstore.protocol import codec
from nvstore.protocol.checkpoints import Outcome, RankRecord, RankState, RoundRecord, RoundState
from nvstore.protocol.coordinated import (
    ROSTER_ENTRY,
    AbortAsRank,
    RecordRanks,
    Roster,
    pack_roster,
    unpack_roster,
)
from nvstore.protocol.extents import LeaseId
from nvstore.protocol.request import Done
from nvstore_daemon.meta.db import ranks as rank_rows
from nvstore_daemon.meta.db import rounds
from nvstore_daemon.meta.db.rounds import ROUNDS, RoundRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import round_endings


@dataclass(frozen=True, slots=True)
class LostRank:
    at_ns: int
    rank: int
    hung_up: bool


@dataclass(frozen=True, slots=True)
class MonitorFindings:
    """What a round's monitors know."""

    records: Sequence[RankRecord]
    losses: Sequence[LostRank]
    absent: Sequence[int]
    """The ranks that have not reported to a monitor that answered."""


def record_ranks(tx: Transaction, request: RecordRanks) -> Done:
    current, roster = _own_round(tx, request.round), request.roster
    count = current.agreed.world_size
    if len(roster.entries) != count * ROSTER_ENTRY.size or len(roster.hosts) > count:
        raise InvalidArgument("a roster has one entry for each rank")
    if current.state == RoundState.OPEN:
        _save_roster(tx, current, roster)
    return Done()


def abort_as_rank(tx: Transaction, request: AbortAsRank) -> Done:
    current = _own_round(tx, request.round)
    if not 0 <= request.rank < current.agreed.world_size:
        raise InvalidArgument(f"rank {request.rank} is not in this round")
    if current.state == RoundState.OPEN:
        said = printable(f"{request.host[:255]} {request.reason[:500]}")
        round_endings.abort(tx, current, f"rank {request.rank} on {said}", [request.rank])
    return Done()


def find_unrecorded(tx: Transaction, volume: int, round_id: int) -> tuple[RoundRow, LeaseId | None]:
    """Return a round, and its coordinator's lease if only its monitors know of its ranks."""
    current = rounds.require(tx, volume, round_id)
    if rank_rows.has_roster(tx.db, volume, round_id):
        return current, None
    return current, rank_rows.coordinator(tx.db, volume, round_id)


def explain_abort(
    tx: Transaction, volume: int, round_id: int, findings: MonitorFindings
) -> Outcome:
    """Keep the findings, and name the ranks at fault by them."""
    current, lease = find_unrecorded(tx, volume, round_id)
    if lease is not None:
        current.reason, at_fault = _blame(current, findings)
        current.at_fault = codec.encode(sorted(at_fault))
        ROUNDS.save(tx.db, current)
        _save_roster(tx, current, pack_roster(findings.records))
    return current.outcome()


def with_roster(tx: Transaction, record: RoundRecord) -> RoundRecord:
    packed = rank_rows.roster(tx.db, tx.volume.id, record.outcome.round)
    return with_ranks(record, unpack_roster(codec.decode(Roster, packed))) if packed else record


def with_ranks(record: RoundRecord, ranks: Iterable[RankRecord]) -> RoundRecord:
    """Their times are by their own hosts' clocks, which may be behind the server's."""
    at_fault, known = set(record.outcome.at_fault), {one.rank: one for one in record.ranks}
    for one in ranks:
        if one.rank < record.terms.world_size:
            behind_ns = max(0, record.opened_ns - one.joined_ns)
            ended_ns = one.ended_ns and min(max(one.ended_ns, one.joined_ns) + behind_ns, 1 << 62)
            one = replace(one, joined_ns=one.joined_ns + behind_ns, ended_ns=ended_ns)
            if one.rank in at_fault:
                one = replace(one, state=RankState.FAILED, ended_ns=record.ended_ns)
            known[one.rank] = replace(one, host=printable(one.host[:255]))
    return replace(record, ranks=tuple(known[rank] for rank in sorted(known)))


def _blame(current: RoundRow, findings: MonitorFindings) -> tuple[str, Sequence[int]]:
    """Blame whoever was lost first: its peers fail of it, or their launcher kills them."""
    reason, at_fault = current.reason, current.outcome().at_fault
    overdue = not at_fault and current.ended_ns >= current.deadline_ns
    if not at_fault and not overdue:
        return reason, at_fault
    hosts = {one.rank: one.host for one in findings.records}
    losses = [loss for loss in findings.losses if loss.at_ns <= current.ended_ns]
    # If the coordinator's own monitor is away, nothing tells whether it was lost before the rest.
    if losses and (0 in hosts or at_fault != (0,)):
        first = min(losses, key=lambda loss: loss.at_ns)
        if first.rank not in at_fault:
            fate = round_endings.HUNG_UP if first.hung_up else "stopped answering"
            return f"rank {first.rank} on {hosts[first.rank]} {fate}; then {reason}", [first.rank]
    if overdue:
        writing = [one.rank for one in findings.records if one.state != RankState.VOTED]
        if not writing and len(hosts) == current.agreed.world_size:
            writing = [0]
        faults = {"did not join": findings.absent, "did not finish": writing}
        named = "; ".join(f"{name_ranks(ranks)} {what}" for what, ranks in faults.items() if ranks)
        return f"{reason}: {named}" if named else reason, [*findings.absent, *writing]
    if at_fault == (0,) and (absent := [rank for rank in findings.absent if rank]):
        reason += f", and {name_ranks(absent)} had not joined"  # One may have died first, unseen.
    return reason, at_fault


def _own_round(tx: Transaction, round_id: int) -> RoundRow:
    current = rounds.require(tx, tx.volume.id, round_id)
    if not current.agreed.coordinated or not rank_rows.of_lease(tx.db, current, tx.lease.id):
        raise InvalidArgument("the lease does not coordinate this round")
    return current


def _save_roster(tx: Transaction, current: RoundRow, roster: Roster) -> None:
    rank_rows.save_roster(tx.db, current, codec.encode(roster))
