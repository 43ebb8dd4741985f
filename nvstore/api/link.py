"""A process's leases on one cluster, taken when first needed and again after a fork.

They share their connections.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, TypeVarTuple

import trio

from nvstore.api import portal
from nvstore.api.finalizers import finalizer
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Error, InvalidArgument
from nvstore.base.tasks import Promise
from nvstore.fs.filesystem import FileSystem, open_filesystem
from nvstore.fs.lease import reach_server
from nvstore.fs.logins import Renewer
from nvstore.fs.settings import Settings
from nvstore.rpc.client import Endpoint
from nvstore.rpc.connections import Connections

log = logging.getLogger(__name__)

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


@dataclass(slots=True)
class _Attachment:
    filesystem: Promise[FileSystem] = field(default_factory=Promise)
    calls: set[trio.CancelScope] = field(default_factory=set)
    opening: trio.CancelScope = field(default_factory=trio.CancelScope)
    closing: trio.Event = field(default_factory=trio.Event)
    closed: trio.Event = field(default_factory=trio.Event)


class _Attachments:
    """Lives in the trio thread."""

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self.portal = portal.current()
        self.connections = Connections(endpoint, self.portal.nursery)
        self._settings = settings
        self._by_volume: dict[str, _Attachment] = {}
        self._ended = False

    def has(self, volume: str) -> bool:
        return volume in self._by_volume

    async def connect(self) -> None:
        await reach_server(self.connections, self._settings)

    async def call(
        self, volume: str, function: Callable[..., Awaitable[T]], arguments: tuple[Any, ...]
    ) -> T:
        if self._ended:
            raise InvalidArgument("the connection to the cluster has been closed")
        attachment = self._by_volume.get(volume)
        if attachment is None:
            attachment = self._by_volume[volume] = _Attachment()
            self.portal.closers.add(self.close)
            self.portal.nursery.start_soon(self._keep, volume, attachment)
        with trio.CancelScope() as scope:
            attachment.calls.add(scope)
            try:
                return await function(await attachment.filesystem.get(), *arguments)
            finally:
                attachment.calls.discard(scope)
        raise Error("the connection to the cluster was closed during the call")

    async def detach(self, volume: str) -> None:
        """Close the lease on a snapshot, or on a volume and its snapshots."""
        await self._close(
            [name for name in self._by_volume if volume in (name, name.partition("@")[0])]
        )

    async def end(self) -> None:
        """Close for good. A call that was started before may run after, and must take no lease."""
        self._ended = True
        await self.close()

    async def close(self) -> None:
        self.portal.closers.discard(self.close)
        await self._close(list(self._by_volume))
        if not self._by_volume:
            self.connections.disconnect()

    async def _close(self, volumes: list[str]) -> None:
        attachments = [self._by_volume.pop(volume) for volume in volumes]
        for attachment in attachments:
            attachment.closing.set()
            if not attachment.filesystem.settled:
                attachment.opening.cancel()
        for attachment in attachments:
            await attachment.closed.wait()

    async def _keep(self, volume: str, attachment: _Attachment) -> None:
        shared, settings = self.connections, self._settings
        try:
            with attachment.opening:
                async with open_filesystem(shared.endpoint, volume, settings, shared) as filesystem:
                    attachment.filesystem.resolve(filesystem)
                    await attachment.closing.wait()
                    self._cancel_calls(attachment)
        except Error as error:
            attachment.filesystem.reject(error)
        except Exception as error:
            log.exception("the client of volume %r failed", volume)
            attachment.filesystem.reject(Error(f"internal error: {error!r}"))
        finally:
            if self._by_volume.get(volume) is attachment:
                del self._by_volume[volume]
            await trio.lowlevel.checkpoint()  # Lets the callers see why it could not be opened.
            self._cancel_calls(attachment)
            attachment.closed.set()

    def _cancel_calls(self, attachment: _Attachment) -> None:
        for scope in attachment.calls:
            scope.cancel()


class ClusterLink:
    """Shared by a Cluster and all that came from it. Its leases end when it is collected."""

    def __init__(self, cluster: ClusterFile, settings: Settings) -> None:
        self.cluster = cluster
        self.settings = settings
        self._by_portal: dict[portal.Portal, _Attachments] = {}
        self.closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ClusterLink, (self.cluster, self.settings)

    @finalizer
    def __del__(self) -> None:
        for own, attachments in self._by_portal.items():
            if portal.is_current(own):
                own.start(attachments.end)

    def connect(self) -> None:
        attachments = self._open_attachments()
        attachments.portal.run(attachments.connect)

    def connections(self) -> Connections:
        """For work in the trio thread that takes no lease. None is made until it is used."""
        attachments = self._open_attachments()
        if self.cluster.login:  # Whoever has the lease keeps the token alive, if it is this one.
            renewer = Renewer(attachments.connections.endpoint, self.settings.connect_timeout_s)
            if renewer.has_lapsed:
                attachments.portal.run(renewer.before_connecting)
        return attachments.connections

    def has_lease(self, volume: str) -> bool:
        return self._open_attachments().has(volume)

    def run(
        self,
        volume: str,
        function: Callable[[FileSystem, *Arguments], Awaitable[T]],
        *arguments: *Arguments,
    ) -> T:
        """Call `function` in the trio thread. With no volume, its lease only administers."""
        attachments = self._open_attachments()
        return attachments.portal.run(attachments.call, volume, function, arguments)

    def begin(
        self,
        volume: str,
        function: Callable[[FileSystem, *Arguments], Awaitable[T]],
        *arguments: *Arguments,
    ) -> Callable[[], T]:
        """Like `run`, but return at once with a function that waits for the result."""
        attachments = self._open_attachments()
        return attachments.portal.begin(attachments.call, volume, function, arguments)

    def start(
        self,
        volume: str,
        function: Callable[[FileSystem, *Arguments], Awaitable[object]],
        *arguments: *Arguments,
    ) -> None:
        """Like `run`, without waiting and without errors."""
        if not self.closed:
            attachments = self._attachments()
            attachments.portal.start(attachments.call, volume, function, arguments)

    def detach(self, volume: str) -> None:
        attachments = self._attachments()
        attachments.portal.run(attachments.detach, volume)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            attachments = self._attachments()
            attachments.portal.run(attachments.end)

    def _open_attachments(self) -> _Attachments:
        if self.closed:
            raise InvalidArgument("the connection to the cluster has been closed")
        return self._attachments()

    def _attachments(self) -> _Attachments:
        own = portal.current()
        return self._by_portal.get(own) or self._by_portal.setdefault(
            own, _Attachments(Endpoint(self.cluster), self.settings)
        )
