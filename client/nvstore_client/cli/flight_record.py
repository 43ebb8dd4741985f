"""What `checkpoint show` says of a round: who wrote what, how fast, and who holds it up."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from nvstore.base.text import name_ranks
from nvstore.base.units import format_duration, format_size
from nvstore.protocol.checkpoints import (
    CheckpointInfo,
    CheckpointReport,
    RankRecord,
    RankState,
    RoundRecord,
    RoundState,
)
from nvstore_client.cli.output import counted, format_time, print_fields, print_table, say

_MOST_ROWS = 16
# A straggler needs twice as long as the median voter, and by more than start-up jitter.
_STRAGGLER_FACTOR = 2
_STRAGGLER_MARGIN_S = 1.0


@dataclass(frozen=True, slots=True)
class RankSummary:
    rank: int
    host: str
    state: str
    written_bytes: int
    bytes_per_s: float | None
    joined_s: float
    """This and `ended_s` count from the opening of the round."""
    ended_s: float | None


@dataclass(frozen=True, slots=True)
class RoundReport:
    state: str
    attempt: str
    world_size: int
    reason: str
    at_fault: tuple[int, ...]
    opened_ns: int
    elapsed_s: float
    timeout_s: float
    written_bytes: int
    stragglers: tuple[int, ...]
    missing: tuple[int, ...]
    ranks: tuple[RankSummary, ...]


@dataclass(frozen=True, slots=True)
class Summary:
    path: str
    state: str
    """Of the newest round. An aborted one may stand beside an older `checkpoint`."""
    checkpoint: CheckpointInfo | None
    round: RoundReport | None


def summarise(path: str, report: CheckpointReport) -> Summary:
    round = _summarise_round(report.round, report.now_ns) if report.round else None
    state = round.state if round else RoundState.PUBLISHED
    if state == RoundState.PUBLISHED and report.checkpoint is None:
        state = "removed"
    return Summary(path, state, report.checkpoint, round)


def _summarise_round(record: RoundRecord, now_ns: int) -> RoundReport:
    elapsed_s = max(0, (record.ended_ns or now_ns) - record.opened_ns) / 1e9
    in_order = sorted(record.ranks, key=lambda rank: rank.rank)
    ranks = tuple(_summarise_rank(rank, record.opened_ns) for rank in in_order)
    joined = {rank.rank for rank in ranks}
    return RoundReport(
        state=record.outcome.state,
        attempt=record.terms.attempt,
        world_size=record.terms.world_size,
        reason=record.outcome.reason,
        at_fault=record.outcome.at_fault,
        opened_ns=record.opened_ns,
        elapsed_s=elapsed_s,
        timeout_s=record.terms.timeout_s,
        written_bytes=sum(rank.written_bytes for rank in ranks),
        stragglers=_stragglers(ranks, elapsed_s),
        missing=tuple(rank for rank in range(record.terms.world_size) if rank not in joined),
        ranks=ranks,
    )


def _summarise_rank(record: RankRecord, opened_ns: int) -> RankSummary:
    busy_s = (record.ended_ns - record.joined_ns) / 1e9
    voted = record.state == RankState.VOTED and busy_s > 0
    return RankSummary(
        rank=record.rank,
        host=record.host,
        state=record.state,
        written_bytes=record.written_bytes,
        bytes_per_s=record.written_bytes / busy_s if voted else None,
        joined_s=(record.joined_ns - opened_ns) / 1e9,
        ended_s=(record.ended_ns - opened_ns) / 1e9 if record.ended_ns else None,
    )


def _stragglers(ranks: tuple[RankSummary, ...], elapsed_s: float) -> tuple[int, ...]:
    votes_s = [rank.ended_s or 0.0 for rank in ranks if rank.state == RankState.VOTED]
    if not votes_s:
        return ()
    usual_s = statistics.median_low(votes_s)
    late_s = max(usual_s * _STRAGGLER_FACTOR, usual_s + _STRAGGLER_MARGIN_S)
    return tuple(rank.rank for rank in ranks if _finish_s(rank, elapsed_s) > late_s)


def _finish_s(rank: RankSummary, elapsed_s: float) -> float:
    return elapsed_s if rank.ended_s is None else rank.ended_s


def print_summary(summary: Summary, every_rank: bool) -> None:
    fields = {"path": summary.path, "state": summary.state}
    if published := summary.checkpoint:
        fields["published"] = (
            f"{format_time(published.published_ns)}, by {counted(published.world_size, 'rank')}"
            f" of attempt {published.attempt}{', pinned' if published.pinned else ''}"
        )
    if summary.round is None:
        print_fields(fields)
        return
    print_fields(fields | _round_fields(summary.round))
    shown = summary.round.ranks if every_rank else _worth_showing(summary.round)
    print()
    print_table(("rank", "host", "state", "written", "rate", "joined", "ended"), map(_row, shown))
    if hidden := len(summary.round.ranks) - len(shown):
        say(f"These are the slowest. Pass --all or --json for the other {hidden}.")


def progress_line(summary: Summary) -> str:
    if (round := summary.round) is None:
        return summary.state
    return f"{summary.state}: {_tally(round)}"


def _round_fields(round: RoundReport) -> dict[str, str]:
    timing = f"{format_time(round.opened_ns)}, for {format_duration(round.elapsed_s)}"
    if round.state == RoundState.OPEN:
        timing += f" of at most {format_duration(round.timeout_s)}"
    fields = {
        "reason": round.reason,
        "attempt": round.attempt,
        "opened": timing,
        "ranks": f"{round.world_size}: {_tally(round)}",
        "written": format_size(round.written_bytes),
        "rank rates": _spread([rank.bytes_per_s for rank in round.ranks if rank.bytes_per_s]),
        "at fault": _named(round, round.at_fault),
        "stragglers": _named(round, round.stragglers),
        "missing": _named(round, round.missing),
    }
    return {name: value for name, value in fields.items() if value}


def _tally(round: RoundReport) -> str:
    counts = Counter(rank.state for rank in round.ranks) + Counter(missing=len(round.missing))
    return ", ".join(f"{counts[s]} {s}" for s in (*RankState, "missing") if counts[s])


def _spread(rates: list[float]) -> str:
    if len(rates) < 2:
        return ""
    least, median, most = map(_rate, (min(rates), statistics.median(rates), max(rates)))
    return f"{least} to {most}, median {median}"


def _named(round: RoundReport, ranks: Iterable[int]) -> str:
    if not (wanted := set(ranks)):
        return ""
    hosts = sorted({rank.host for rank in round.ranks if rank.rank in wanted})
    where = ", ".join(hosts) if len(hosts) <= 4 else f"{len(hosts)} hosts"
    return name_ranks(wanted) + (f" on {where}" if where else "")


def _worth_showing(round: RoundReport) -> tuple[RankSummary, ...]:
    at_fault = set(round.at_fault)
    worst_first = sorted(
        round.ranks, key=lambda rank: (rank.rank not in at_fault, -_finish_s(rank, round.elapsed_s))
    )
    return tuple(sorted(worst_first[:_MOST_ROWS], key=lambda rank: rank.rank))


def _row(rank: RankSummary) -> tuple[object, ...]:
    return (
        rank.rank,
        rank.host,
        rank.state,
        format_size(rank.written_bytes),
        _rate(rank.bytes_per_s) if rank.bytes_per_s else "",
        f"+{format_duration(rank.joined_s)}",
        "" if rank.ended_s is None else f"+{format_duration(rank.ended_s)}",
    )


def _rate(bytes_per_s: float) -> str:
    return f"{format_size(bytes_per_s)}/s"
