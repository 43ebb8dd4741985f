"""Small new files that many threads write at once travel as one extent and one request.

A thousand ranks with a small file each would otherwise cost four requests apiece.
"""

from collections import deque
from dataclasses import dataclass, field

import trio

from nvstore.base.errors import Error, LeaseEnded, NoSpace, Unavailable
from nvstore.base.tasks import Promise
from nvstore.base.units import KIB
from nvstore.extents.put import store
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol.extents import split_key
from nvstore.protocol.files import Create
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.packs import MAX_PACKED_FILES, CreatePacked, PackedFile

SMALL_BYTES = 256 * KIB

_Topic = tuple[FileSystem, int, int, int, int]
"""With the directory, mode, user and group that the files of a pack have in common."""


@dataclass(slots=True)
class _Pack:
    files: list[PackedFile] = field(default_factory=list)
    buffers: list[memoryview] = field(default_factory=list)
    size_bytes: int = 0
    created: Promise[bool] = field(default_factory=Promise)
    sending: trio.CancelScope = field(default_factory=trio.CancelScope)

    def has_room(self, size_bytes: int) -> bool:
        fits = len(self.files) < MAX_PACKED_FILES and self.size_bytes + size_bytes <= EXTENT_BYTES
        return fits and not self.created.settled


_waiting: dict[_Topic, deque[_Pack]] = {}
"""A topic is here while one of its packs is in flight. Files that come meanwhile share the next."""


async def create(filesystem: FileSystem, request: Create, data: memoryview) -> bool:
    """Make a durable file. Return False if the pack was given up, perhaps for another's sake."""
    topic = (filesystem, request.parent, request.mode, request.uid, request.gid)
    if topic not in _waiting:
        _waiting[topic] = deque()
        filesystem.nursery.start_soon(_send_all, topic)
    packs = _waiting[topic]
    if not packs or not packs[-1].has_room(len(data)):
        packs.append(_Pack())
    pack = packs[-1]
    pack.files.append(PackedFile(request.name, len(data)))
    pack.buffers.append(data[:])  # A view of its own: an interrupted caller releases the other.
    pack.size_bytes += len(data)
    try:
        return await pack.created.get()
    except trio.Cancelled:  # The caller may now change its bytes, so the pack must not go on.
        pack.sending.cancel()
        pack.created.resolve(False)
        raise
    finally:
        pack.buffers = []


async def _send_all(topic: _Topic) -> None:
    packs = _waiting[topic]
    try:
        while packs:
            pack = packs.popleft()
            try:
                with pack.sending:
                    if not pack.created.settled:
                        await _send(topic, pack)
                        pack.created.resolve(True)
            except (NoSpace, Unavailable, LeaseEnded) as error:
                for failed in (pack, *packs):  # Each would wait out the same outage in turn.
                    failed.created.reject(error)
                packs.clear()
            except Error:
                pack.created.resolve(False)
    finally:
        del _waiting[topic]


async def _send(topic: _Topic, pack: _Pack) -> None:
    filesystem, lease = topic[0], topic[0].lease
    keys = lease.keys.reserve()
    try:
        extent = await store(filesystem.devices, keys, pack.buffers, lease.granted.layout)
        request = CreatePacked(*topic[1:], extent, tuple(pack.files))
        await lease.call(request, only_under=split_key(extent.id)[0])
    finally:
        keys.close()
