"""A `dcp.save` by the real coordinator, of ranks that only say that they have stored their part."""

import os
import time
import uuid
import zlib
from collections import defaultdict

import nvstore
from benchmarks.load.crowd import RANKS_PER_HOST
from nvstore.api.coordinated import CoordinatedCheckpoint
from nvstore.api.ranks import find_rank_terms
from nvstore.api.shared import shared_link
from nvstore.base.units import KIB, MIB
from nvstore.extents import placement
from nvstore.extents.keys import LentKeys
from nvstore.extents.runs import lanes_for
from nvstore.fs.assignments import Assignment, Receipt
from nvstore.protocol import codec
from nvstore.protocol.checkpoints import RankRecord, RankState
from nvstore.protocol.extents import DIGEST_BYTES
from nvstore.protocol.key_sets import as_sets
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.nodes import DeviceMap
from nvstore.protocol.runs import Run, Stored, StoredFile, copy_key, pack_sizes

RANK_BYTES = 256 * MIB

_METADATA_BYTES_FOR_EACH_RANK = KIB


class Save:
    """Call `open`, `make_up_results` and `publish`. Only the second asks nothing of the server."""

    def __init__(self, cluster: nvstore.Cluster, volume: str, path: str, world_size: int) -> None:
        self.key_sets: dict[int, list[bytes]] = defaultdict(list)
        """What each device would hold."""
        self._table = placement.PlacementTable(cluster.devices())
        self._receipts: list[Receipt] = []
        rank_terms = find_rank_terms(0, world_size, uuid.uuid4().hex, 3600, 0, 0, False)
        self._round = CoordinatedCheckpoint(shared_link(cluster), volume, path, rank_terms)

    def open(self) -> None:
        self._round.__enter__()

    def make_up_results(self, rank_bytes: int = RANK_BYTES) -> None:
        terms = self._round.assignments[0]
        known = codec.decode(DeviceMap, zlib.decompress(terms.loan.packed_map)).devices
        extents = rank_bytes // EXTENT_BYTES
        lanes = min(extents, lanes_for(terms.layout, len(known), terms.writers))
        for rank in range(self._round.world_size):
            host, now_ns = f"gpu{rank // RANKS_PER_HOST:05}", time.time_ns()
            record = RankRecord(rank, host, RankState.VOTED.value, rank_bytes, now_ns, now_ns)
            contents = Stored((self._run_of(rank, terms, extents, lanes),))
            file = StoredFile(b"__%d_0.distcp" % rank, rank_bytes, contents)
            self._receipts.append(Receipt(terms.loan.lease, terms.round, record, file, ()))

    def publish(self) -> None:
        self._round.commit(self._receipts, {})
        self._round.write(".metadata", bytes(_METADATA_BYTES_FOR_EACH_RANK * len(self._receipts)))
        self._round.__exit__(None, None, None)

    def _run_of(self, rank: int, terms: Assignment, extents: int, lanes: int) -> Run:
        width, id = terms.layout.width, LentKeys(terms.keys, rank).new_run()
        devices = [d.id for n in range(lanes) for d in self._table.choose(width, rank * lanes + n)]
        for place, device in enumerate(devices):
            numbers = range(place // width, extents, lanes)
            self.key_sets[device] += as_sets(copy_key(id, place, number) for number in numbers)
        dealt = bytes(number % lanes for number in range(extents))
        digests = os.urandom(extents * DIGEST_BYTES)
        return Run(0, id, 0, pack_sizes([EXTENT_BYTES] * extents), dealt, digests, tuple(devices))
