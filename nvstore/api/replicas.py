"""Ranks that want the same bytes read them from storage once, and pass them on to each other.

A **share** is the bytes that one set of ranks wants, in order of file and offset. It is cut into
pieces, which those ranks read in turn. In a **wave**, each of up to 64 ranks reads one piece, and
the piece then spreads by doubling. Of eight ranks, with the reader as 0:

    step 1   0 ▶ 1
    step 2   0 ▶ 2   1 ▶ 3
    step 3   0 ▶ 4   1 ▶ 5   2 ▶ 6   3 ▶ 7

So a rank receives each byte once, holds one wave, and has two peers for each step.

Invariant: who sends what to whom depends on the shares alone, never on what a rank finds or asks
for. Every rank takes its shares in one order, and goes through all of their waves even after it has
failed, so none waits for a message that will not come. A piece carries a label, which names its
checkpoint and its place there, and a checksum. A rank reads for itself whatever arrives without
the right ones, and whatever it asks for out of order.
"""

import bisect
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nvstore.base.checksum import CHECKSUM_BYTES, crc32c
from nvstore.base.units import KIB, MIB
from nvstore.fs.lent_maps import Range, Span

WAVE_BYTES = 64 * MIB

_MOST_READERS = 64
_LEAST_PIECE_BYTES = 256 * KIB
_LEAST_SAVED_BYTES = 64 * KIB
"""A share that would spare storage less than this is not worth its messages."""
_LABEL_BYTES = 16
_TRAILER_BYTES = _LABEL_BYTES + CHECKSUM_BYTES


class Need(NamedTuple):
    """Bytes of one file that a rank takes all of, or none."""

    name: str
    spans: tuple[Span, ...]


class Message(NamedTuple):
    peer: int
    start: int
    """In the buffer."""
    end: int


Swap = Callable[[Sequence[Message], Sequence[Message]], None]
"""Sends the first messages and receives the second, all at once. A peer's stay in order."""

ReadAlone = Callable[[str, Sequence[Range]], int]


@dataclass(frozen=True, slots=True)
class ReplicaShare:
    ranks: tuple[int, ...]
    spans: tuple[tuple[str, int, int], ...]
    """The file, start and end of each, in order. No two touch."""
    positions: tuple[int, ...]
    """Where each span starts among the share's bytes, and then where the last one ends."""
    piece_bytes: int

    @property
    def piece_count(self) -> int:
        return -(-self.positions[-1] // self.piece_bytes)

    @property
    def wave_pieces(self) -> int:
        return min(len(self.ranks), _MOST_READERS, self.piece_count)

    @property
    def buffer_bytes(self) -> int:
        return self.wave_pieces * (self.piece_bytes + _TRAILER_BYTES)

    def position(self, name: str, start: int, end: int) -> int | None:
        """Return where a range of a file is among the share's bytes, if all of it is there."""
        at = bisect.bisect_left(self.spans, (name, start + 1, 0)) - 1
        if at < 0 or self.spans[at][0] != name or self.spans[at][2] < end:
            return None
        return self.positions[at] + start - self.spans[at][1]

    def has(self, need: Need) -> bool:
        return all(self.position(need.name, *span) is not None for span in need.spans)

    def piece(self, number: int) -> Iterator[tuple[str, int, int]]:
        position = number * self.piece_bytes
        stop = min(position + self.piece_bytes, self.positions[-1])
        at = bisect.bisect_right(self.positions, position) - 1
        while position < stop:
            name, start, _ = self.spans[at]
            shift, end = start - self.positions[at], min(stop, self.positions[at + 1])
            yield name, position + shift, end + shift
            position, at = end, at + 1


@dataclass(slots=True)
class Duties:
    shares: list[ReplicaShare]
    """In the order in which to take them."""
    reads: dict[str, list[Span]]
    """What the rank reads from storage if all goes well."""


def assign(needs: Sequence[Iterable[Need]], wave_bytes: int = WAVE_BYTES) -> list[Duties]:
    """Divide the reading among the ranks, given what each needs."""
    wanted_by: dict[Need, list[int]] = defaultdict(list)
    for rank, own in enumerate(needs):
        for need in set(own):
            wanted_by[need].append(rank)
    by_ranks: dict[tuple[int, ...], list[Need]] = defaultdict(list)
    for need, wanting in wanted_by.items():
        by_ranks[tuple(wanting)].append(need)
    duties, shares = [Duties([], defaultdict(list)) for _ in needs], []
    for ranks, common in by_ranks.items():
        share = _share(ranks, common, wave_bytes)
        if (len(ranks) - 1) * share.positions[-1] >= _LEAST_SAVED_BYTES:
            shares.append(share)
            continue
        for rank, (name, start, end) in itertools.product(ranks, share.spans):
            duties[rank].reads[name].append((start, end))
    for share in _in_order(shares):
        for rank in share.ranks:
            duties[rank].shares.append(share)
        for number in range(share.piece_count):
            for name, start, end in share.piece(number):
                duties[share.ranks[number % len(share.ranks)]].reads[name].append((start, end))
    return duties


def _share(ranks: tuple[int, ...], needs: Iterable[Need], wave_bytes: int) -> ReplicaShare:
    spans: list[tuple[str, int, int]] = []
    for name, start, end in sorted((need.name, *span) for need in needs for span in need.spans):
        if spans and spans[-1][0] == name and start <= spans[-1][2]:
            spans[-1] = (name, spans[-1][1], max(end, spans[-1][2]))
        elif start < end:
            spans.append((name, start, end))
    positions = tuple(itertools.accumulate((end - start for _, start, end in spans), initial=0))
    readers = min(len(ranks), _MOST_READERS)
    even_bytes = max(-(-positions[-1] // readers), _LEAST_PIECE_BYTES)
    return ReplicaShare(ranks, tuple(spans), positions, min(even_bytes, wave_bytes // readers))


def _in_order(shares: Iterable[ReplicaShare]) -> list[ReplicaShare]:
    """Any one order is safe. In this one, shares with no rank in common go side by side, where
    those of ranks 0 and 1, then 1 and 2, then 2 and 3 would each wait for the last."""
    busy: dict[int, set[int]] = defaultdict(set)
    turns = []
    for share in sorted(shares, key=lambda one: -one.positions[-1]):
        taken = set[int]().union(*(busy[rank] for rank in share.ranks))
        turn = next(turn for turn in itertools.count() if turn not in taken)
        for rank in share.ranks:
            busy[rank].add(turn)
        turns.append((turn, share))
    return [share for _, share in sorted(turns, key=lambda pair: pair[0])]


class Exchange:
    """One rank's part in one share. It must end with `finish`, whatever has failed."""

    def __init__(
        self,
        share: ReplicaShare,
        rank: int,
        checkpoint: bytes,
        buffer: memoryview,
        swap: Swap,
        read_alone: ReadAlone,
    ) -> None:
        """Ranks take each other's pieces only if they give the same `checkpoint`."""
        self.share = share
        self._place = share.ranks.index(rank)
        self._checkpoint = checkpoint
        self._buffer = buffer
        self._swap = swap
        self._read_alone = read_alone
        self._wave = range(0)
        self._sound: set[int] = set()
        self._read_failure: BaseException | None = None
        self._swap_failure: BaseException | None = None

    def read(self, name: str, wanted: Iterable[Range]) -> int:
        """Fill the ranges of a file, and return the count. Ask in the share's order."""
        count, left, piece_bytes = 0, [], self.share.piece_bytes
        for offset, into in wanted:
            position = self.share.position(name, offset, offset + len(into))
            if position is None:
                left.append((offset, into))
                continue
            done = 0
            while done < len(into):
                number, start = divmod(position + done, piece_bytes)
                part = into[done : done + piece_bytes - start]
                while number >= self._wave.stop:
                    self._next_wave()
                    if self._read_failure is not None:
                        raise self._read_failure
                if number in self._sound:
                    start += self._slot(number)[0]
                    part[:] = self._buffer[start : start + len(part)]
                    count += len(part)
                else:
                    left.append((offset + done, part))
                done += len(part)
        return count + (self._read_alone(name, left) if left else 0)

    def finish(self) -> None:
        """Serve the other ranks to the end. It raises only if they cannot be reached."""
        while self._swap_failure or self._wave.stop < self.share.piece_count:
            self._next_wave()

    def _next_wave(self) -> None:
        if self._swap_failure is not None:
            raise self._swap_failure
        share, first = self.share, self._wave.stop
        wave = range(first, min(first + share.wave_pieces, share.piece_count))
        count = len(share.ranks)
        distances = {number: (self._place - number) % count for number in wave}
        self._sound.clear()
        try:
            for number in wave:
                if not distances[number]:
                    self._fill(number)
            for step in (1 << power for power in range((count - 1).bit_length())):
                ahead, behind = (share.ranks[(self._place + way) % count] for way in (step, -step))
                sent = [n for n in wave if distances[n] < min(step, count - step)]
                received = [n for n in wave if step <= distances[n] < 2 * step]
                if sent or received:
                    self._swap(
                        [Message(ahead, *self._slot(number)) for number in sent],
                        [Message(behind, *self._slot(number)) for number in received],
                    )
        except BaseException as error:
            self._swap_failure = error
            raise
        self._wave = wave
        self._sound = {n for n in wave if self._trailer(n) == self._expected_trailer(n)}

    def _fill(self, number: int) -> None:
        self._trailer(number)[:] = bytes(_TRAILER_BYTES)
        if self._read_failure is not None:
            return
        position, count = self._slot(number)[0], 0
        by_file: dict[str, list[Range]] = defaultdict(list)
        for name, start, end in self.share.piece(number):
            by_file[name].append((start, self._buffer[position : position + end - start]))
            position += end - start
        try:
            for name, wanted in by_file.items():
                count += self._read_alone(name, wanted)
        except BaseException as error:
            self._read_failure = error
        else:
            if count == position - self._slot(number)[0]:
                self._trailer(number)[:] = self._expected_trailer(number)

    def _slot(self, number: int) -> Span:
        """Where in the buffer a piece lies, with its trailer."""
        share = self.share
        start = number % share.wave_pieces * (share.piece_bytes + _TRAILER_BYTES)
        size_bytes = min(share.piece_bytes, share.positions[-1] - number * share.piece_bytes)
        return start, start + size_bytes + _TRAILER_BYTES

    def _trailer(self, number: int) -> memoryview:
        end = self._slot(number)[1]
        return self._buffer[end - _TRAILER_BYTES : end]

    def _expected_trailer(self, number: int) -> bytes:
        start, end = self._slot(number)
        named = self._checkpoint + ascii(list(self.share.piece(number))).encode()
        label = hashlib.blake2b(named, digest_size=_LABEL_BYTES).digest()
        return label + crc32c(self._buffer[start : end - _TRAILER_BYTES]).to_bytes(CHECKSUM_BYTES)
