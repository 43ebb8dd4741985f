"""A checkpoint whose ranks can exchange messages, so that only rank 0 needs a lease."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, TypeVarTuple

from nvstore.api import identity, paths, portal
from nvstore.api.checkpoint import Checkpoint
from nvstore.api.link import ClusterLink
from nvstore.api.memory import source_bytes
from nvstore.api.paths import Where
from nvstore.api.ranges import Copy
from nvstore.api.ranks import RankTerms, describe_failure
from nvstore.fs.assignments import AssignedRank, Assignment, Receipt
from nvstore.fs.coordinator import Coordinator
from nvstore.fs.filesystem import FileSystem

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class RankFile:
    """The one file that a rank stores. End it with `finish` or `fail`."""

    def __init__(self, rank: AssignedRank) -> None:
        self._rank = rank
        self._portal = portal.current()

    @classmethod
    def begin(cls, link: ClusterLink, assignment: Assignment) -> "RankFile":
        connections, own = link.connections(), portal.current()

        async def begin() -> AssignedRank:
            rank = AssignedRank(connections, assignment, link.settings.io_timeout_s, own.nursery)
            await rank.begin()
            return rank

        return cls(own.run(begin))

    def lend_ranges(self, lent: Iterable[tuple[int, Any]]) -> None:
        """Begin to write each (offset, buffer), in rising order. None may change until `flush`."""
        checked = [(offset, source_bytes(buffer)) for offset, buffer in lent]
        self._run(self._rank.write, checked)

    def flush(self) -> None:
        self._run(self._rank.flush)

    def finish(self, name: str, size_bytes: int, shared: Sequence[Copy]) -> Receipt:
        return self._run(self._rank.finish, os.fsencode(name), size_bytes, shared)

    def fail(self, error: BaseException) -> None:
        self._run(self._rank.fail, describe_failure(error))

    def _run(self, function: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
        return self._portal.run(function, *arguments)


class CoordinatedCheckpoint(Checkpoint):
    """Rank 0's. Leaving the block votes for all ranks, so `commit` their receipts first."""

    def __init__(self, link: ClusterLink, volume: str, path: str, rank_terms: RankTerms) -> None:
        super().__init__(link, volume, Where(os.fsencode(path), identity.umask()), rank_terms)
        self.assignments: list[Assignment] = []
        """Of ranks 1 and up."""
        self._coordinator: Coordinator

    def own_file(self) -> RankFile:
        return RankFile(self._coordinator.own)

    def hold_files(self, directory: str, suffix: str) -> dict[str, os.stat_result]:
        """List such files in a directory of the volume, and keep them for `commit` to share."""
        return self._run(self._hold, Where(os.fsencode(directory) + b"/"), os.fsencode(suffix))

    def commit(self, receipts: Sequence[Receipt], sources: Mapping[int, int]) -> None:
        self._run(lambda _: self._coordinator.commit(receipts, self._umask, sources))

    async def _join(self, filesystem: FileSystem) -> None:
        self._coordinator = coordinator = Coordinator(filesystem, self._portal.nursery)
        self.assignments = await coordinator.open(self._target)
        self._member, self._top = coordinator.member, coordinator.member.round.id

    async def _hold(
        self, filesystem: FileSystem, where: Where, suffix: bytes
    ) -> dict[str, os.stat_result]:
        listing = filesystem.metadata.listing((await paths.resolve(filesystem, where)).inode)
        files = {name: attr async for name, attr in listing if name.endswith(suffix)}
        await self._coordinator.hold(files.values())
        return {os.fsdecode(name): paths.stat_result(attr) for name, attr in files.items()}
