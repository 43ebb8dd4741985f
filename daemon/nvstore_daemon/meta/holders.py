"""Getting delegations back, and keeping what is in demand from being delegated again.

    holder                server                 other client
                          ◀───────────────────── look up f        (the operation is undone)
    ◀── renewed: give back
    changes ────────────▶
    give back ──────────▶ ─────────────────────▶ try again

A delegation is never taken from a holder that is silent: it may have told a program that an
exclusive create succeeded. The others try again until it answers, or its lease ends.
"""

import errno

import trio

from nvstore.base.errors import TryAgain
from nvstore_daemon.meta.clients import Client, LiveClients
from nvstore_daemon.meta.db.delegations import WHOLE_VOLUME, DelegatedAway

_WAIT_S = 0.5
_SHARED_S = 10.0
"""For how long an inode that another client wanted is not delegated."""
_WHOLE_VOLUME_S = 1.0
_MOST_SHARED = 1 << 16


class Holders:
    def __init__(self, clients: LiveClients) -> None:
        self.delegations = clients.delegations
        self._clients = clients
        self._shared_until: dict[tuple[int, int], float] = {}

    def is_shared(self, volume: int, inode: int) -> bool:
        now = trio.current_time()
        return any(now < self._shared_until.get((volume, i), now) for i in (inode, WHOLE_VOLUME))

    def ask(self, conflict: DelegatedAway) -> list[Client]:
        """Return the holders that have yet to give back."""
        key, shared = (conflict.volume, conflict.inode), self._shared_until
        shared.pop(key, None)
        pause_s = _SHARED_S if conflict.inode else _WHOLE_VOLUME_S
        shared[key] = trio.current_time() + _WAIT_S + pause_s
        if len(shared) > _MOST_SHARED:
            del shared[next(iter(shared))]
        return list(filter(None, map(self._clients.ask_holder, conflict.holders)))

    async def recall(self, conflict: DelegatedAway) -> TryAgain:
        """Wait a little for the holders, and return the answer for the operation that met them."""
        holders, who = self.ask(conflict), "a mount that has ended"
        with trio.move_on_after(_WAIT_S):
            for client in holders:
                who = f"the mount of process {client.lease.pid} on {client.lease.host}"
                while client.wanted_since is not None:
                    await client.changed.wait()
        remedy = "if it is dead, mount it again or run `nvstore client evict`"
        return TryAgain(f"{who} holds a directory or file, and is silent; {remedy}", errno.EBUSY)
