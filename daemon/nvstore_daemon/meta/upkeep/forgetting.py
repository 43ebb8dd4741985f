"""Dropping the orders to delete from removed devices, which no heartbeat will ever acknowledge.

A device that does return reports all its keys, and is told to delete those that are unknown.
"""

from functools import partial

from nvstore_daemon.meta.db import backups
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.upkeep.crew import Crew, keep_doing

_STEP_ROWS = 512
_IDLE_S = 30.0
_REST_S = 0.05


async def run(crew: Crew) -> None:
    await keep_doing(partial(_turn, crew))


async def _turn(crew: Crew) -> float:
    return _REST_S if await crew.committer.write(_step, short=False) else _IDLE_S


def _step(tx: Transaction) -> bool:
    oldest = backups.oldest(tx)
    query = "SELECT device, key FROM condemned WHERE device = ? AND backup < ? LIMIT ?"
    for (device,) in tx.db.all("SELECT id FROM devices WHERE mode = 'removed' AND state <> 'up'"):
        if rows := tx.db.all(query, device, oldest, _STEP_ROWS):
            tx.db.run_many("DELETE FROM condemned WHERE device = ? AND key = ?", rows)
            return True
    return False
