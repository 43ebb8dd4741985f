"""A volume as the mount and the library use it."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import TypeVar

import trio

from nvstore.base.buffers import Budget
from nvstore.base.errors import Error, LeaseEnded, NotPermitted, ReadOnly
from nvstore.extents.devices import Devices
from nvstore.fs.delegation import Delegation
from nvstore.fs.file import Handle, OpenFile
from nvstore.fs.journal import LostChanges
from nvstore.fs.lease import Lease, cut_off
from nvstore.fs.locks import Locks
from nvstore.fs.metadata import Metadata
from nvstore.fs.readahead import ReadBuffers
from nvstore.fs.rounds import Rounds
from nvstore.fs.settings import Settings
from nvstore.fs.small_reads import SmallReads
from nvstore.fs.writer import WriteBuffers
from nvstore.protocol.files import Attr, CheckWritable, Create, Facts, GetAttr, Rename
from nvstore.protocol.limits import check_label
from nvstore.protocol.request import Request
from nvstore.rpc.client import Endpoint
from nvstore.rpc.connections import Connections

R = TypeVar("R")

_TICK_S = 0.2
_GIVE_BACK_S = 0.5
_SURELY_THERE_S = 1.0
"""The server frees no inode within twice this of when it last had a name."""
_ATTACHMENT_ENDED = "the volume was taken over, or this node was cut off too long; attach it again"


def split_volume(spelled: str) -> tuple[str, str]:
    """Split `VOLUME[@SNAPSHOT]`."""
    volume, at, snapshot = spelled.partition("@")
    return check_label("volume", volume), check_label("snapshot", snapshot) if at else ""


@contextlib.asynccontextmanager
async def open_filesystem(
    endpoint: Endpoint, volume: str, settings: Settings, shared: Connections | None = None
) -> AsyncIterator["FileSystem"]:
    """On the way out, commit what is pending and end the lease. No volume: only administer."""
    name, snapshot = split_volume(volume) if volume else ("", "")
    failure: Exception | None = None
    async with trio.open_nursery() as nursery:
        try:
            connections = shared or Connections(endpoint, nursery)
            lease = Lease(connections, settings, nursery)
            filesystem = FileSystem(connections, lease, settings, bool(snapshot), nursery)
            await lease.open(name, snapshot)
            try:
                yield filesystem
                await filesystem.settle_all()
                await filesystem.give_back_all()
            finally:
                with trio.CancelScope(shield=True):
                    await lease.close()
        except Exception as error:  # Raised outside the nursery, so that it is not in a group.
            failure = error
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure


class FileSystem:
    def __init__(
        self,
        connections: Connections,
        lease: Lease,
        settings: Settings,
        frozen: bool,
        nursery: trio.Nursery,
    ) -> None:
        endpoint = connections.endpoint
        self.connections = connections
        self.lease = lease
        self.frozen = frozen
        self.nursery = nursery
        self._recalled = bool(settings.mount)
        self.metadata = Metadata(lease, bool(settings.mount), frozen)
        self.devices = Devices(endpoint, lease, nursery, connections=connections)
        self.files: dict[int, OpenFile] = {}
        self.small_reads = SmallReads(self.metadata, self.devices, nursery)
        self.locks = Locks(lease, nursery)
        half_bytes = settings.buffer_bytes // 2
        self._reads = ReadBuffers(half_bytes, self.metadata, self.devices, nursery)
        self._writes = WriteBuffers(lease, self.metadata, self.devices, Budget(half_bytes), nursery)
        self.delegation: Delegation | None = None
        if settings.mount and not frozen:
            self.delegation = Delegation(self._writes, settings)
            self.delegation.on_loss = self._changes_lost
        self.rounds = Rounds(
            self.metadata, lease, self.files, endpoint.system, nursery, self.delegation
        )
        lease.on_ended = self._lease_ended
        nursery.start_soon(self._tick)

    def is_dirty(self, inode: int) -> bool:
        file = self.files.get(inode)
        return file is not None and file.writer.dirty

    async def settle(self, inode: int) -> None:
        if self.is_dirty(inode):
            await self.files[inode].settle()

    async def settle_all(self) -> None:
        files = list(self.files.values())
        for file in files:
            file.writer.seal()
        if self.delegation:
            await self.delegation.drain_all()
        for file in files:
            await file.settle()

    async def give_back_all(self) -> None:
        """Delegations that end with their lease keep others waiting until its cache right ends."""
        if self.delegation:
            with trio.move_on_after(_GIVE_BACK_S), contextlib.suppress(Error):
                await self.delegation.give_back()

    async def sync_names(self) -> None:
        """An `fsync` of any directory: all that waits under a delegation becomes durable."""
        if self.delegation:
            earlier = (losses := self.delegation.losses).latest
            await self.delegation.drain_all()
            losses.report_to_sync()
            losses.report_after(earlier)

    async def first_loss(self) -> Error | None:
        """Send all that waits, and return why changes were lost, if they ever were."""
        await self.settle_all()
        return self.delegation.losses.first if self.delegation else None

    async def stat(self, inode: int) -> Attr:
        """Pending writes are committed first, so that the size and the times are final."""
        await self.settle(inode)
        return await self.metadata.attr(inode)

    async def with_own_writes(self, attr: Attr) -> Attr:
        return await self.stat(attr.inode) if self.is_dirty(attr.inode) else attr

    async def after_writes(self, request: Request[R], *inodes: int) -> R:
        """Make a request that must come after what has been written to these inodes."""
        for inode in inodes:
            await self.settle(inode)
        return await self.metadata.call(request)

    async def rename(self, request: Rename) -> Facts:
        """The data of a file is durable before its new name is."""
        drafts = self.delegation and self.delegation.has_drafts
        if drafts or any(file.writer.dirty for file in self.files.values()):
            moved = await self.metadata.lookup(request.parent, request.name)
            if request.exchange or (moved and moved.is_directory):
                await self.settle_all()
            elif moved and self.is_dirty(moved.inode):
                await self.files[moved.inode].writer.drain()
        facts = await self.metadata.call(request)
        for attr in facts.attrs:
            if file := self.files.get(attr.inode):
                file.round = attr.round
        return facts

    async def create(self, request: Create) -> tuple[Attr, Handle]:
        hold = bool(request.name) and not self._recalled
        if delegation := self.delegation:
            facts = await delegation.change(request, drafts=True) or await delegation.send(request)
        else:
            facts = await self.metadata.call(replace(request, hold=hold))
        attr = facts.attrs[0]
        handle = self._add_handle(attr, writable=True, reported=not request.name)
        if not (delegation and delegation.is_pending(attr.inode)):
            handle.drafts_until = 0  # Its directory is shared, and the file may soon be too.
        if hold and not attr.round:
            self.lease.holds.doubt(attr.inode)  # A server that is yet to be upgraded has not.
        return attr, handle

    def try_create(self, request: Create) -> tuple[Attr, Handle] | None:
        """Like `create`, if that takes no waiting."""
        facts = self.delegation and self.delegation.try_change(request, drafts=True)
        return (facts.attrs[0], self._add_handle(facts.attrs[0], writable=True)) if facts else None

    def try_open(self, attr: Attr, writable: bool) -> Handle | None:
        """Like `open` on a mount of a live volume, if that takes no request."""
        granted = self.lease.granted
        if not attr.links or (writable and (granted.block or granted.mirror or attr.round)):
            return None
        return self._add_handle(attr, writable)

    async def open(self, attr: Attr, writable: bool, held: bool = True) -> Handle:
        """Without `held` it costs no request, but a removal can make the handle `Stale`."""
        if writable and self.frozen:
            raise ReadOnly("a snapshot is read-only")
        if writable and self.lease.granted.block:
            file = self.files.get(attr.inode)
            if not (file and file.attachment and file.attachment.writable):
                raise NotPermitted("a block volume is written through an attachment; attach it")
        if writable and (attr.round or self.lease.granted.mirror):
            await self.metadata.call(CheckWritable(attr.inode))
        racing_removal = not attr.links and attr.inode not in self.files
        handle = self._add_handle(attr, writable)
        if racing_removal:
            await self.confirm(handle)
        elif held and not (self._recalled or self.frozen or self.lease.holds.is_safe(attr)):
            await self.confirm(handle, _SURELY_THERE_S)
        return handle

    def open_attachment(self, attr: Attr, writable: bool) -> Handle:
        handle = self._add_handle(attr, writable)
        handle.file.attachment = handle
        return handle

    async def confirm(self, handle: Handle, max_age_s: float = 0) -> None:
        """Return once the server knows that the file is open, and it still exists."""
        try:
            await self.lease.report()
            inode = handle.file.inode
            recent = self.metadata.cache.attr(inode, trio.current_time() - max_age_s)
            if not (max_age_s and recent and recent.links):
                await self.metadata.call(GetAttr(inode))
        except BaseException:
            self.release(handle)
            raise

    async def close(self, handle: Handle) -> None:
        """Release a handle. One that keeps a checkpoint or a snapshot says so at once."""
        self.release(handle)
        file = handle.file
        keeps = (file.round or self.frozen) and not handle.writable
        if keeps and self.lease.holds.is_reported(file.inode):
            await self.lease.report()

    def release(self, handle: Handle) -> None:
        """Close without syncing. What is pending is still committed, and held until it is."""
        file = handle.file
        file.handles.discard(handle)
        if self.delegation and handle.writable:
            self.delegation.seal(file.inode)
        if file.writer.dirty:
            self.nursery.start_soon(self._release_when_settled, file)
        else:
            self._release(file)

    def _add_handle(self, attr: Attr, writable: bool, reported: bool = False) -> Handle:
        file = self.files.get(attr.inode)
        if file is None:
            file = OpenFile(attr, self._reads, self._writes, self._writes_lost, self.delegation)
            self.files[attr.inode] = file
        self.lease.holds.add(attr, reported)
        return Handle(file, writable)

    async def _release_when_settled(self, file: OpenFile) -> None:
        await file.settle()
        self._release(file)

    def _release(self, file: OpenFile) -> None:
        self.lease.holds.remove(file.inode)
        if not file.handles and not file.writer.dirty and self.files.get(file.inode) is file:
            file.readahead.drop_idle(float("inf"))
            del self.files[file.inode]

    def _writes_lost(self, file: OpenFile, error: Error) -> None:
        self.rounds.note_loss(file.round, error)

    def _changes_lost(self, loss: LostChanges) -> None:
        self.rounds.note_loss(loss.round, loss.error)
        for inode in loss.inodes:
            if file := self.files.get(inode):
                file.writer.lose(loss.error)

    def _lease_ended(self) -> None:
        """Others may have taken this client's locks since, so its handles must write no more."""
        if self.delegation:
            self.delegation.end_with_lease(cut_off())
        self.metadata.cache.clear()
        locked = self.locks.forget_all()
        for file in self.files.values():
            if file.attachment:
                file.writer.lose(LeaseEnded(_ATTACHMENT_ENDED))
            elif file.writer.dirty or file.inode in locked:
                file.writer.lose(cut_off())

    async def _tick(self) -> None:
        while True:
            await trio.sleep(_TICK_S)
            self._writes.seal_old()
            self._reads.drop_idle()
