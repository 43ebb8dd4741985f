"""Joining a checkpoint round, and voting in it."""

import stat

from nvstore.base.errors import InvalidArgument, NotPermitted, TryAgain
from nvstore.base.text import name_ranks, printable
from nvstore.protocol import codec
from nvstore.protocol.checkpoints import (
    Abort,
    Ballot,
    Deliver,
    Join,
    Outcome,
    Progress,
    RankState,
    RoundState,
    Vote,
)
from nvstore.protocol.coordinated import MAX_MONITORS
from nvstore.protocol.files import Attr, Create, MakeDirectories
from nvstore.protocol.limits import MAX_ATTEMPT_BYTES, MAX_WORLD_SIZE
from nvstore.protocol.packs import WriteMany
from nvstore.protocol.request import Done
from nvstore_daemon.meta.db import checkpoints, entries, inodes, modes, rounds
from nvstore_daemon.meta.db import ranks as rank_rows
from nvstore_daemon.meta.db.checkpoints import CheckpointRecord, Phase
from nvstore_daemon.meta.db.rounds import RoundRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import catalog, leases, names, packs, round_endings, series

_MAX_TIMEOUT_S = 7 * 86400
_CONTESTED_FILL_NS = 10 * 10**9
"""A round that displaced one of another size fails, rather than hangs, if it is not full soon."""
_LATECOMER_NS = 60 * 10**9


class Latecomer(TryAgain):
    """The rank missed a round that was aborted. It may instead be the first of a retry."""


def join(tx: Transaction, request: Join, expect_retry: bool = False) -> Outcome:
    _check(request)
    parent = _parent_for(tx, request)
    last = rounds.last_of_attempt(
        tx.db, tx.volume.id, parent.inode, request.name, request.terms.attempt
    )
    if last and last.state == RoundState.OPEN and modes.is_bound(tx) and last.uid != request.uid:
        raise NotPermitted(f"user {last.uid} is saving a checkpoint of this name")
    if (
        last
        and last.state == RoundState.OPEN
        and last.agreed.coordinated != request.terms.coordinated
    ):
        raise InvalidArgument("ranks disagree on whether rank 0 saves for all")
    contest = ""
    if last and last.state != RoundState.PUBLISHED:
        again = _already_in(tx, last, request)
        same_size = last.agreed.world_size == request.terms.world_size
        if last.state == RoundState.ABORTED:
            recent = tx.now_ns < max(last.deadline_ns, last.ended_ns + _LATECOMER_NS)
            if same_size and recent and not again and not last.agreed.coordinated:
                if expect_retry:
                    raise Latecomer("the round was aborted")
                return _enter(tx, last, request)
        elif not same_size:
            contest = (
                f"ranks disagree on the world size: it was {last.agreed.world_size}, and"
                f" {name_ranks(m.rank for m in request.members)} said {request.terms.world_size}"
            )
            round_endings.abort(tx, last, contest, [member.rank for member in request.members])
        elif again:
            reason = f"{name_ranks(again)} joined a second time, which starts a new round"
            round_endings.abort(tx, last, reason, again)
        elif tx.presence.misses_a_member(last.volume, last.id):
            raise TryAgain("a rank that joined this round earlier is not answering")
        else:
            return _enter(tx, last, request)
    return _enter(tx, _open(tx, parent, request, contest), request)


def vote(tx: Transaction, request: Vote) -> Done:
    current = rounds.require(tx, tx.volume.id, request.round)
    if current.state == RoundState.OPEN:
        _count_votes(tx, current, request.ballots)
    return Done()


def deliver(tx: Transaction, request: Deliver) -> Outcome:
    current = rounds.require(tx, tx.volume.id, request.start)
    if request.files and current.state != RoundState.ABORTED:
        owner = (request.umask, request.uid, request.gid)
        pack = WriteMany(current.id, *owner, request.extents, request.files)
        packs.write_many(tx, pack, spare_newer=True)
    if request.ballots and current.state == RoundState.OPEN:
        _count_votes(tx, current, request.ballots)
    leases.close_keys(tx, request.keys_closed_below)
    return current.outcome()


def _count_votes(tx: Transaction, current: RoundRow, ballots: tuple[Ballot, ...]) -> None:
    fresh = _not_yet_voted(tx, current, ballots)
    rank_rows.vote(tx, current, [(ballot.rank, _written(ballot)) for ballot in fresh])
    current.voted += len(fresh) * current.ranks_per_member
    rounds.save(tx, current)


def progress(tx: Transaction, request: Progress) -> Done:
    written = [(ballot.rank, _written(ballot)) for ballot in request.ballots]
    rank_rows.note_progress(tx, request.round, written)
    return Done()


def abort(tx: Transaction, request: Abort) -> Outcome:
    current = rounds.require(tx, tx.volume.id, request.round)
    if current.state == RoundState.OPEN:
        if not rank_rows.is_of_lease(tx.db, current, request.rank, tx.lease.id):
            raise InvalidArgument(f"rank {request.rank} has not joined this round")
        reason = f"rank {request.rank} on {tx.lease.host} {printable(request.reason[:500])}"
        round_endings.abort_for(tx, current, tx.lease.id, reason, [request.rank])
    return current.outcome()


def _written(ballot: Ballot) -> int:
    """Bounded, so that the sum over a round fits a column."""
    return max(0, min(ballot.written_bytes, (1 << 62) // MAX_WORLD_SIZE))


def _check(request: Join) -> None:
    terms, ranks = request.terms, [member.rank for member in request.members]
    entries.check_new_name(request.name)
    if not 0 < terms.world_size <= MAX_WORLD_SIZE:
        raise InvalidArgument(f"the world size must be from 1 to {MAX_WORLD_SIZE}")
    if len(set(ranks)) < max(1, len(ranks)) or not 0 <= min(ranks) <= max(ranks) < terms.world_size:
        raise InvalidArgument(f"ranks must differ, and be from 0 to {terms.world_size - 1}")
    if not terms.attempt.isprintable() or len(terms.attempt.encode()) > MAX_ATTEMPT_BYTES:
        raise InvalidArgument(f"an attempt is up to {MAX_ATTEMPT_BYTES} bytes of printable text")
    if not 0 < terms.timeout_s <= _MAX_TIMEOUT_S:
        raise InvalidArgument("a round's timeout must be more than 0 and at most 7 days")
    if terms.keep < 0 or terms.keep_every < 0:
        raise InvalidArgument("the number of checkpoints to keep cannot be negative")
    if (terms.coordinated and ranks != [0]) or len(terms.monitors) > MAX_MONITORS:
        raise InvalidArgument(f"rank 0 coordinates a round, with up to {MAX_MONITORS} monitors")
    series.check(request.name, terms)


def _parent_for(tx: Transaction, request: Join) -> Attr:
    owner = (request.mode & 0o7777, request.uid, request.gid)
    parent = names.ensure_directories(
        tx, MakeDirectories(request.directory, *owner, request.parent)
    )
    if not (parent.is_directory and parent.links):
        names.require_linked_directory(tx, parent.inode)  # It raises, and says why.
    modes.require(tx, parent, modes.WRITE | modes.SEARCH)
    return parent


def _already_in(tx: Transaction, current: RoundRow, request: Join) -> list[int]:
    ranks = [member.rank for member in request.members]
    return rank_rows.joined_among(tx.db, current, ranks)


def _not_yet_voted(tx: Transaction, current: RoundRow, cast: tuple[Ballot, ...]) -> list[Ballot]:
    ballots = {ballot.rank: ballot for ballot in cast}
    states = rank_rows.states(tx.db, current, tx.lease.id, list(ballots))
    if len(states) < len(ballots):
        raise InvalidArgument("a vote came from a rank that has not joined this round")
    return [ballots[rank] for rank, state in states if state == RankState.WRITING]


def _open(tx: Transaction, parent: Attr, request: Join, contest: str) -> RoundRow:
    terms = request.terms
    if checkpoints.around(tx, parent):
        raise InvalidArgument("a checkpoint cannot be saved inside another")
    catalog.displaced_by(tx, parent, request.name, terms.overwrite, request.uid)
    mode = stat.S_IFDIR | request.mode & 0o7777
    wanted = Create(parent.inode, b"", mode, request.uid, request.gid, masked=0o777 & ~mode)
    top = names.make_inode(tx, parent, wanted)
    inodes.update(tx, top, round=top.inode)
    checkpoints.save(
        tx,
        CheckpointRecord(
            top.inode, Phase.STAGING, parent.inode, request.name, terms.attempt, terms.world_size
        ),
    )
    return RoundRow(
        volume=tx.volume.id,
        id=top.inode,
        parent=parent.inode,
        name=request.name,
        attempt=terms.attempt,
        terms=codec.encode(terms),
        uid=request.uid,
        state=RoundState.OPEN,
        reason=contest,
        at_fault=b"",
        joined=0,
        voted=0,
        opened_ns=tx.now_ns,
        fill_by_ns=tx.now_ns + _CONTESTED_FILL_NS if contest else 0,
        ended_ns=0,
    )


def _enter(tx: Transaction, current: RoundRow, request: Join) -> Outcome:
    rank_rows.enter(tx, current, request.members)
    current.joined += len(request.members) * current.ranks_per_member
    rounds.save(tx, current, (tx.lease.id,))
    return current.outcome()
