"""What the kernel may keep of names and attributes, and how a recall takes that back.

The kernel gets only what the mount's own cache holds, and only until shortly before the mount's
right to cache ends. So if the mount is stopped or cut off, the kernel forgets by itself in time.

A recall has to be quicker than that. Expiring an inode's attributes takes no lock, and is done at
once. Dropping a name is harder. It needs the directory's lock, which a `mkdir` holds while it
waits for other mounts to acknowledge, so two mounts would wait for each other. It also unmounts
whatever is mounted on the name and breaks `getcwd` below it, and a recall does not say which of a
directory's names have changed. But every path walk checks the permissions of each directory on its
way, and so asks for attributes that have expired:

    program        kernel                  mount                     server
                                           ◀──────────────────────── recall d
                   ◀──── expire d's attrs  acknowledge ────────────▶
    stat d/f ────▶ GETATTR d ────────────▶ look up the names given ▶
                   ◀──── drop those that changed
                   ◀──── d's attrs
                   LOOKUP d f ───────────▶

Invariant: while the kernel may have an outdated name of a directory, it has no valid attributes of
that directory, and is given none until the name is dropped or its time is up.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from nvstore.base.errors import AccessDenied, Stale
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol.files import Attr
from nvstore.protocol.limits import CACHE_RIGHT_S, STAGING_PREFIX
from nvstore_client.fuse.channel import KernelChannel
from nvstore_client.fuse.kept_pages import KeptPages
from nvstore_client.fuse.nodes import KernelNodes

MARGIN_S = 0.5
"""The kernel starts a timeout when the caller gets to run again, which is within this."""

_PAUSE_S = 0.1
"""A reply that takes longer to pack and send has eaten too much of the margin."""
_BUSY_S = 2.0
"""So long after a recall a directory's names get no time, as the next would have them checked."""
_RETRY_S = 0.002
_FOREVER_NS = 10**18
_MOST_ACLS = 1 << 16


@dataclass(slots=True)
class _Directory:
    names: dict[bytes, tuple[int, float]] = field(default_factory=dict)
    """The inode that the kernel was given for each, or 0, and when it has surely lapsed."""
    recalled: bool = False
    checking: trio.Lock | None = None


class KernelCache:
    def __init__(
        self, filesystem: FileSystem, channel: KernelChannel, nodes: KernelNodes, pages: KeptPages
    ) -> None:
        self._pages = pages
        self._filesystem = filesystem
        self._metadata = filesystem.metadata
        self._cache = filesystem.metadata.cache
        self._channel = channel
        self._nodes = nodes
        self._directories: dict[int, _Directory] = {}
        self._attrs_given_at: dict[int, float] = {}
        self._acls: set[int] = set()
        """The kernel keeps an ACL without a timeout, until its inode's attributes are expired."""
        self._busy_until: dict[int, float] = {}
        self._on_their_way: dict[int, float] = {}
        """Recalled inodes that the kernel may be about to make from a reply, and until when."""
        self._arrived = trio.Event()
        self._now = self._lapses_at = self._sweep_at = 0.0
        self._life_ns = 0
        if not filesystem.frozen:
            self._cache.on_forget = self.expire
            filesystem.lease.finish_recall = self._finish_recall

    def reply(self, unique: int, pack: Callable[[], bytes]) -> None:
        """Send a reply that gives the kernel time. Only `pack` may ask how much.

        A pause of this process before the reply is written would move the time's end by as much.
        """
        self._now = started = trio.current_time()
        if self._filesystem.frozen:
            self._life_ns = _FOREVER_NS
        elif self._metadata.trusted:
            self._lapses_at = self._filesystem.lease.cache_until
            self._life_ns = max(0, int((self._lapses_at - MARGIN_S - started) * 1e9))
        try:
            body = pack()
            if trio.current_time() > started + _PAUSE_S:
                self._life_ns = 0
                body = pack()
        finally:
            life_ns, self._life_ns = self._life_ns, 0
        self._channel.reply(unique, body)
        now = trio.current_time()
        if now > started + _PAUSE_S and 0 < life_ns < _FOREVER_NS:
            self._take_back_late_reply(now)
        elif now > self._sweep_at:
            self._sweep(now)

    @property
    def valid_until(self) -> float:
        """Of what the reply that is being packed gives."""
        return self._now + self._life_ns / 1e9

    def life_of_attr_ns(self, attr: Attr) -> int:
        inode, life_ns = attr.inode, self._life_ns
        if not 0 < life_ns < _FOREVER_NS:
            return life_ns
        if self._cache.attr(inode) is not attr or self._filesystem.is_dirty(inode):
            return 0
        if self.has_doubtful_names(inode) or self._pages.are_behind(attr):
            return 0
        self._attrs_given_at[inode] = self._now
        return life_ns

    def takes_names(self, parent: int) -> bool:
        """Whether names in this node may get time. Those of a checkpoint change with no recall."""
        if not 0 < self._life_ns < _FOREVER_NS:
            return self._life_ns > 0
        inode = self._nodes.inode(parent)
        if self._nodes.node(inode) != parent or self.has_doubtful_names(inode):
            return False
        attr = self._cache.attr(inode)
        return bool(attr and not attr.round and self._busy_until.get(inode, 0) < self._now)

    def life_of_name_ns(self, directory: int, name: bytes, inode: int) -> int:
        """For a directory that `takes_names`. An inode of 0 says that the name is missing."""
        if self._life_ns == _FOREVER_NS:
            return _FOREVER_NS
        if self._cache.child(directory, name) != inode or name.startswith(STAGING_PREFIX):
            return 0
        if (given := self._directories.get(directory)) is None:
            given = self._directories[directory] = _Directory()
        given.names[name] = (inode, self._lapses_at)
        return self._life_ns

    def note_acl(self, inode: int) -> None:
        if len(self._acls) >= _MOST_ACLS:
            while self._acls:
                self._expire_attr(self._acls.pop())
        self._acls.add(inode)

    def note_own_change(self, parent: int, name: bytes) -> None:
        """The kernel has made or removed this name itself, and keeps it for no time."""
        directory = self._nodes.inode(parent)
        if self._nodes.node(directory) != parent:  # A stand-in: see `moves`.
            self.expire(directory)
        elif (given := self._directories.get(directory)) and not given.recalled:
            inode, _ = given.names.pop(name, (0, 0.0))
            if given_at := self._attrs_given_at.get(inode):  # It is no longer on its way.
                self._attrs_given_at[inode] = min(given_at, self._now - MARGIN_S)

    def note_rename(self, old: tuple[int, bytes], new: tuple[int, bytes], exchange: bool) -> None:
        """Each is a parent node and a name. A name that moves takes its time along."""
        moved = []
        for (parent, name), target in ((old, new), (new, old))[: 1 + exchange]:
            given = self._directories.get(self._nodes.inode(parent))
            if given and (known := given.names.get(name)):
                moved.append((self._nodes.inode(target[0]), target[1], known))
        self.note_own_change(*old)
        self.note_own_change(*new)
        for directory, name, known in moved:
            self._directories.setdefault(directory, _Directory()).names[name] = known
            if not self._is_known(directory, name, known[0]):
                self.expire(directory)

    def has_doubtful_names(self, inode: int) -> bool:
        return (given := self._directories.get(inode)) is not None and given.recalled

    async def check_names(self, directory: int) -> None:
        """Return once the kernel has no name of it that had changed when this was called.

        A caller that holds the directory's lock keeps a name from being dropped, and waits it out.
        """
        given = self._directories.get(directory)
        if given is None or not given.recalled:
            return
        given.checking = given.checking or trio.Lock()
        with trio.move_on_at(max((known[1] for known in given.names.values()), default=-math.inf)):
            async with given.checking:
                if given.recalled:
                    await self._drop_changed(directory, given)
        now = trio.current_time()
        given.recalled = any(
            lapses_at > now and not self._is_known(directory, name, inode)
            for name, (inode, lapses_at) in given.names.items()
        )

    def expire(self, inode: int | None) -> None:
        """Take back an inode's attributes and names, or with None those of all."""
        if inode is None:
            for one in {*self._attrs_given_at, *self._directories, *self._acls}:
                self.expire(one)
            return
        now = trio.current_time()
        self._busy_until[inode] = now + _BUSY_S
        if given := self._directories.get(inode):
            given.recalled = True
        self._acls.discard(inode)
        arrives_by = self._attrs_given_at.pop(inode, -math.inf) + MARGIN_S
        if not self._expire_attr(inode) and now < arrives_by:
            if not self._on_their_way:
                self._arrived = trio.Event()
                self._filesystem.nursery.start_soon(self._expire_on_arrival, self._arrived)
            self._on_their_way[inode] = arrives_by
        if now > self._sweep_at:
            self._sweep(now)

    def _expire_attr(self, inode: int) -> bool:
        return self._channel.expire_attributes(self._nodes.node(inode))

    async def _expire_on_arrival(self, arrived: trio.Event) -> None:
        while self._on_their_way:
            await trio.sleep(_RETRY_S)
            now = trio.current_time()
            self._on_their_way = {
                inode: arrives_by
                for inode, arrives_by in self._on_their_way.items()
                if not self._expire_attr(inode) and now < arrives_by
            }
        arrived.set()

    async def _finish_recall(self) -> None:
        if self._on_their_way:
            await self._arrived.wait()

    def _is_known(self, directory: int, name: bytes, inode: int) -> bool:
        """Whether that is so, and the mount will be recalled before it changes."""
        attr = self._metadata.known_attr(directory)
        return bool(attr and not attr.round and self._cache.child(directory, name) == inode)

    async def _drop_changed(self, directory: int, given: _Directory) -> None:
        for name, known in list(given.names.items()):
            if known[1] > trio.current_time() and await self._find(directory, name) != known[0]:
                await self._channel.drop_name(self._nodes.node(directory), name)
                if given.names.get(name) is known:
                    del given.names[name]

    async def _find(self, directory: int, name: bytes) -> int | None:
        if (inode := self._metadata.known_child(directory, name)) is None:
            with contextlib.suppress(Stale, AccessDenied):
                attr = await self._metadata.lookup(directory, name)
                return attr.inode if attr else 0
        return inode

    def _take_back_late_reply(self, now: float) -> None:
        for given in self._directories.values():
            given.names = {
                name: (known[0], now + CACHE_RIGHT_S) for name, known in given.names.items()
            }
        for inode, given_at in self._attrs_given_at.items():
            self._attrs_given_at[inode] = now if given_at == self._now else given_at
        self.expire(None)

    def _sweep(self, now: float) -> None:
        self._sweep_at = now + CACHE_RIGHT_S
        oldest = now - CACHE_RIGHT_S
        self._attrs_given_at = {i: at for i, at in self._attrs_given_at.items() if at > oldest}
        self._busy_until = {i: until for i, until in self._busy_until.items() if until > now}
        for directory, given in list(self._directories.items()):
            given.names = {name: known for name, known in given.names.items() if known[1] > now}
            if not given.names:
                del self._directories[directory]
