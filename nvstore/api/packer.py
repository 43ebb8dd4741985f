"""Small files that many threads write at once share a pack.

A thousand ranks with a small file each would otherwise cost four requests apiece.
"""

from collections import deque
from dataclasses import dataclass, field

import trio

from nvstore.api.packs import Pack
from nvstore.api.paths import Where
from nvstore.base.errors import Error, LeaseEnded, NoSpace, Unavailable
from nvstore.base.tasks import Promise
from nvstore.base.units import KIB
from nvstore.fs.filesystem import FileSystem

SMALL_BYTES = 256 * KIB

_Topic = tuple[FileSystem, Where]
"""With the umask and the starting directory that the files of a pack have in common."""


@dataclass(slots=True)
class _Shared:
    pack: Pack = field(default_factory=Pack)
    written: Promise[bool] = field(default_factory=Promise)
    sending: trio.CancelScope = field(default_factory=trio.CancelScope)


_waiting: dict[_Topic, deque[_Shared]] = {}
"""A topic is here while one of its packs is in flight. Files that come meanwhile share the next."""


async def write(filesystem: FileSystem, where: Where, data: memoryview) -> bool:
    """Write a durable file. Return False if the pack was given up, perhaps for another's sake."""
    topic = (filesystem, Where(b"", where.umask, where.start))
    if topic not in _waiting:
        _waiting[topic] = deque()
        filesystem.nursery.start_soon(_send_all, topic)
    packs = _waiting[topic]
    data = data[:]  # A view of its own: an interrupted caller releases the other.
    while not packs or packs[-1].written.settled or not packs[-1].pack.add(where.path, data):
        packs.append(_Shared())
    shared = packs[-1]
    try:
        return await shared.written.get()
    except trio.Cancelled:  # The caller may now change its bytes, so the pack must not go on.
        shared.sending.cancel()
        shared.written.resolve(False)
        raise
    finally:
        shared.pack.let_go()


async def _send_all(topic: _Topic) -> None:
    packs = _waiting[topic]
    try:
        while packs:
            shared = packs.popleft()
            try:
                with shared.sending:
                    if not shared.written.settled:
                        await _send(*topic, shared.pack)
                        shared.written.resolve(True)
            except (NoSpace, Unavailable, LeaseEnded) as error:
                for failed in (shared, *packs):  # Each would wait out the same outage in turn.
                    failed.written.reject(error)
                packs.clear()
            except Error:
                shared.written.resolve(False)
    finally:
        del _waiting[topic]


async def _send(filesystem: FileSystem, where: Where, pack: Pack) -> None:
    keys = filesystem.lease.keys.reserve()
    try:
        await pack.store(filesystem, keys)
        await pack.commit(filesystem, where)
    finally:
        keys.close()
