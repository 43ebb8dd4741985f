"""Which checkpoints of a directory belong together, and in what order.

A directory may hold `step-100`, `step-200`, `best` and `otherjob-900`. Only the first two take each
other's place, so `keep` and `keep_every` count within a *series*: the names that differ from the
new one in nothing but their numbers, or else those that match the round's glob.
"""

import fnmatch
import itertools
import os
import re
from collections.abc import Iterator

from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore.protocol.checkpoints import Origin, Terms
from nvstore.protocol.limits import MAX_ATTEMPT_BYTES, MAX_NAME_BYTES, MAX_WORLD_SIZE
from nvstore_daemon.meta.db import checkpoints
from nvstore_daemon.meta.db.checkpoints import CheckpointRecord
from nvstore_daemon.meta.db.transaction import Transaction

_REACH = 10_000
"""How many of a directory's newest checkpoints one publication looks at."""
_FIRST_PAGE = 8
_NUMBER = re.compile(rb"[0-9]+")


def check(name: bytes, terms: Terms) -> None:
    if len(terms.keep_matching) > MAX_NAME_BYTES:
        raise InvalidArgument(f"the pattern of names to keep is over {MAX_NAME_BYTES} bytes")
    if not _belongs(name, name, terms):
        raise InvalidArgument(
            f"{quoted(name)} does not match {quoted(terms.keep_matching)}, the pattern of names to"
            " keep; give one that matches the new checkpoint too"
        )
    if (origin := terms.origin) and not (
        0 < origin.published_ns < 1 << 62
        and 0 < origin.number < 1 << 62
        and 0 < origin.world_size <= MAX_WORLD_SIZE
        and origin.attempt.isprintable()
        and len(origin.attempt.encode()) <= MAX_ATTEMPT_BYTES
    ):
        raise InvalidArgument("the record of the checkpoint that is being copied is damaged")


def newest_first(
    tx: Transaction, parent: int, name: bytes, terms: Terms
) -> Iterator[CheckpointRecord]:
    return (one for one in _all_newest_first(tx, parent) if _belongs(one.name, name, terms))


def next_number(tx: Transaction, parent: int, name: bytes, terms: Terms) -> int:
    newest = next(newest_first(tx, parent, name, terms), None)
    return newest.number + 1 if newest else 1


def next_sequence(tx: Transaction, parent: int) -> int:
    """What came through a mirror has another cluster's stamps, which may be above all of ours."""
    return max([tx.stamp, *(c.sequence + 1 for c in checkpoints.newest_first(tx, parent, 0, 1))])


def place_copy(tx: Transaction, copy: CheckpointRecord, origin: Origin) -> None:
    """Put a copy behind those that were published after its original, however late it comes."""
    copy.published_ns, copy.number = origin.published_ns, origin.number
    copy.attempt, copy.world_size = origin.attempt, origin.world_size
    copy.pinned = int(origin.pinned)
    _put_behind_later(tx, copy)


def place_moved(tx: Transaction, moved: CheckpointRecord) -> None:
    """Its sequence and those of its new directory may come from different clusters."""
    for newest in checkpoints.newest_first(tx, moved.parent, 0, 1):
        if (moved.sequence - newest.sequence) * (moved.published_ns - newest.published_ns) < 0:
            moved.sequence = next_sequence(tx, moved.parent)
            _put_behind_later(tx, moved)


def _put_behind_later(tx: Transaction, new: CheckpointRecord) -> None:
    """Sequences must stay distinct, as listings page by them. So each later one moves up into the
    place of the next, the newest into the new one's, and that takes the one that is left.
    """
    others = _all_newest_first(tx, new.parent)
    for later in list(itertools.takewhile(lambda c: c.published_ns > new.published_ns, others)):
        later.sequence, new.sequence = new.sequence, later.sequence
        checkpoints.save(tx, later)


def _belongs(other: bytes, name: bytes, terms: Terms) -> bool:
    if terms.keep_matching:
        return fnmatch.fnmatchcase(os.fsdecode(other), os.fsdecode(terms.keep_matching))
    return _NUMBER.split(other) == _NUMBER.split(name)


def _all_newest_first(tx: Transaction, parent: int) -> Iterator[CheckpointRecord]:
    page = checkpoints.newest_first(tx, parent, 0, _FIRST_PAGE)
    yield from page
    if len(page) == _FIRST_PAGE:
        yield from checkpoints.newest_first(tx, parent, page[-1].sequence, _REACH - _FIRST_PAGE)
