"""One run of a mirror: finish the pass that was interrupted, if any, and make a fresh one.

All that has to outlast this process is in the two databases, so it can run on any host, and die at
any point. The order of its steps keeps, at every moment, a snapshot that both ends have.
"""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import trio

from nvstore.base.errors import (
    AccessDenied,
    CopyMissing,
    Corrupt,
    DeviceFailed,
    InvalidArgument,
    LeaseEnded,
    Misplaced,
    NotFound,
    NotPermitted,
    Overtaken,
    Unavailable,
)
from nvstore.fs.filesystem import FileSystem, open_filesystem
from nvstore.fs.settings import Settings
from nvstore.protocol.mirrors import (
    START,
    Base,
    BeginPass,
    Claim,
    ClaimMirror,
    ListBases,
    MakeMirror,
    MirrorPeer,
    PublishPass,
    SettleBases,
    TakeBase,
)
from nvstore.protocol.volumes import CreateVolume, GetVolume, VolumeInfo
from nvstore.rpc.client import Endpoint
from nvstore_client.mirror.transfer import PageSize, PageTransfer, PassTotals

_TRIES = 3
"""In a row that apply no page."""
_REWIND_POLL_S = (0.01, 1.0)
_MAY_PASS = (CopyMissing, Corrupt, DeviceFailed, AccessDenied, Misplaced, LeaseEnded, Overtaken)
"""Copies move, grants expire and devices leave while a page is on its way. A new page knows."""


class WouldDiscard(NotPermitted):
    """The far volume would go back to the snapshot taken at `common_ns`, or with 0 lose all."""

    common_ns = 0


@dataclass(frozen=True, slots=True)
class Route:
    source: Endpoint
    volume: str
    destination: Endpoint
    name: str
    agreed_ns: int | None = None
    """The `WouldDiscard.common_ns` that the user has agreed to."""


async def run(
    route: Route, settings: Settings, tally: PassTotals, size: PageSize | None = None
) -> Base:
    """Return the snapshot that the mirror now shows."""
    async with open_filesystem(route.source, route.volume, settings) as source:
        info = await source.lease.call(GetVolume(route.volume))
        # This changes nothing, but refuses an unfit token before anything is made or discarded.
        far = MirrorPeer(route.destination.cluster.cluster_id, 0, route.name)
        await source.lease.call(SettleBases(far, "", ()))
        async with _open_or_create(route, info, settings) as mirror:
            transfer = PageTransfer(source, mirror, size or PageSize(), tally)
            return await _Run(route, source, mirror, transfer).until_fresh(tally)


@contextlib.asynccontextmanager
async def _open_or_create(
    route: Route, like: VolumeInfo, settings: Settings
) -> AsyncIterator[FileSystem]:
    async with contextlib.AsyncExitStack() as stack:
        far = (route.destination, route.name, settings)
        try:
            mirror = await stack.enter_async_context(open_filesystem(*far))
        except NotFound:
            if route.destination.cluster.token:
                raise
            await _create(route, like, settings)
            mirror = await stack.enter_async_context(open_filesystem(*far))
        if mirror.lease.granted.block != like.block:
            raise InvalidArgument(
                f"only one of '{route.volume}' here and '{route.name}' there is a block volume;"
                " give another name with --as"
            )
        yield mirror


async def _create(route: Route, like: VolumeInfo, settings: Settings) -> None:
    shape = (like.copies, like.size_bytes * like.block, 0, 0, like.data_shards, like.parity_shards)
    async with open_filesystem(route.destination, "", settings) as admin:
        try:
            await admin.lease.call(CreateVolume(route.name, *shape, like.block))
        except InvalidArgument as error:
            raise InvalidArgument(
                f"cannot create '{route.name}' there like its source, so create it first: {error}"
            ) from None


class _Run:
    def __init__(
        self, route: Route, source: FileSystem, mirror: FileSystem, transfer: PageTransfer
    ) -> None:
        self._near, self._far = source.lease, mirror.lease
        self._transfer, self._agreed_ns = transfer, route.agreed_ns
        self._has_key = not route.destination.cluster.token
        cluster_ids = (route.source.cluster.cluster_id, route.destination.cluster.cluster_id)
        self._source = MirrorPeer(cluster_ids[0], self._near.granted.volume, route.volume)
        self._mirror = MirrorPeer(cluster_ids[1], self._far.granted.volume, route.name)
        self._fresh: Base | None = None

    async def until_fresh(self, tally: PassTotals) -> Base:
        tries = 0
        while True:
            claim, pages = await self._claim(), tally.pages
            if self._fresh and self._fresh.name == claim.base:
                return self._fresh
            try:
                target = await self._make_pass(claim)
            except _MAY_PASS as error:
                if (tries := 1 if tally.pages > pages else tries + 1) == _TRIES:
                    if isinstance(error, CopyMissing):
                        raise Corrupt(str(error)) from None
                    raise
                await trio.sleep(tries)
                continue
            if self._fresh and self._fresh.name == target:
                return self._fresh

    async def _claim(self) -> Claim:
        """Bases are listed first, so one that a later claim of another process takes is spared."""
        listed = await self._near.call(ListBases())
        for peer in filter(None, (self._source, listed.upstream)):
            if (peer.cluster, peer.volume_id) == (self._mirror.cluster, self._mirror.volume_id):
                raise InvalidArgument(
                    "a volume cannot be its own mirror; give another cluster, or a name with --as"
                    if peer is self._source
                    else f"'{self._source.name}' is a mirror of that volume; promote it first"
                )
        request = ClaimMirror(self._source, listed.bases)
        if not (claim := await self._far.call(request)).follows:
            await self._make_mirror(claim, listed.bases)
            claim = await self._far.call(request)
        pause_s = _REWIND_POLL_S[0]
        while claim.rewinding:
            await trio.sleep(pause_s := min(2 * pause_s, _REWIND_POLL_S[1]))
            claim = await self._far.call(request)
        if not claim.follows:
            raise Unavailable(f"another process has changed what '{self._mirror.name}' follows")
        own = (self._mirror.cluster, self._mirror.name)
        names = {base.name for base in listed.bases if (base.peer.cluster, base.peer.name) == own}
        await self._settle(claim.base, names - {claim.base, claim.target})
        return claim

    async def _make_mirror(self, claim: Claim, bases: tuple[Base, ...]) -> None:
        if not self._has_key:
            raise AccessDenied(
                f"volume '{self._mirror.name}' there does not follow '{self._source.name}', or they"
                " have lost the snapshot that they shared; run this once with that cluster's key"
            )
        if not (claim.empty or claim.common_ns == self._agreed_ns):
            refusal = WouldDiscard(
                f"volume '{self._mirror.name}' there does not follow '{self._source.name}';"
                " run this again to be asked what it may discard"
            )
            refusal.common_ns = claim.common_ns
            raise refusal
        self._agreed_ns = None
        await self._far.call(MakeMirror(self._source, bases, discard=not claim.empty))

    async def _make_pass(self, claim: Claim) -> str:
        if not claim.target:
            self._fresh = fresh = await self._near.call(TakeBase(self._mirror))
            await self._far.call(BeginPass(fresh.name, fresh.created_ns))
            claim = replace(claim, target=fresh.name, position=START)
        await self._transfer.run(claim)
        await self._far.call(PublishPass(claim.target))
        await self._settle(claim.target, {claim.base})
        return claim.target

    async def _settle(self, shown: str, unneeded: set[str]) -> None:
        await self._near.call(SettleBases(self._mirror, shown, tuple(sorted(unneeded))))
