"""Checkpoint directories, and the rule that seals them.

Every inode made in a staging directory carries that directory's number as its round. Whether it
may change follows from one row here, so publishing costs the same whatever the round holds.
"""

import dataclasses
import enum

from nvstore.base.errors import Sealed
from nvstore.base.text import quoted
from nvstore.protocol.checkpoints import CheckpointInfo
from nvstore.protocol.files import Attr
from nvstore_daemon.meta.db import inodes
from nvstore_daemon.meta.db.database import value
from nvstore_daemon.meta.db.reclaiming import UNHELD
from nvstore_daemon.meta.db.transaction import VISIBLE, Transaction
from nvstore_daemon.meta.db.versioned import CHECKPOINTS


class Phase(enum.StrEnum):
    STAGING = "staging"
    PUBLISHED = "published"
    EXPIRED = "expired"
    """Past its retention and unlisted. It keeps its name while anything in it is open."""
    RETIRED = "retired"
    """Aborted, replaced or deleted. It has no name, and stays whole while anything is open."""


@dataclasses.dataclass(slots=True)
class CheckpointRecord:
    inode: int
    phase: str
    parent: int
    name: bytes
    attempt: str
    world_size: int
    number: int = 0
    sequence: int = 0
    published_ns: int = 0
    pinned: int = 0

    def info(self) -> CheckpointInfo:
        return CheckpointInfo(
            self.name,
            self.inode,
            self.number,
            self.attempt,
            self.world_size,
            self.published_ns,
            bool(self.pinned),
            self.sequence,
        )


def select(tx: Transaction, where: str, *parameters: object) -> list[CheckpointRecord]:
    return [CheckpointRecord(*row) for row in CHECKPOINTS.select(tx, where, *parameters)]


def around(tx: Transaction, attr: Attr) -> CheckpointRecord | None:
    """Return the checkpoint that an inode is in, or is the top of."""
    found = select(tx, "inode = ?", attr.round) if attr.round else []
    return found[0] if found else None


def is_staging(tx: Transaction, round_id: int) -> bool:
    query = f"SELECT phase FROM checkpoints WHERE {VISIBLE} AND inode = ?"
    return bool(round_id) and value(tx.db, query, *tx.view, round_id) == Phase.STAGING


def topped_by(tx: Transaction, attr: Attr) -> CheckpointRecord | None:
    return around(tx, attr) if attr.round == attr.inode else None


def newest_first(tx: Transaction, parent: int, before: int, limit: int) -> list[CheckpointRecord]:
    where = "parent = ? AND sequence < ? AND phase = 'published' ORDER BY sequence DESC LIMIT ?"
    return select(tx, where, parent, before or (1 << 63) - 1, limit)


def save(tx: Transaction, checkpoint: CheckpointRecord) -> None:
    CHECKPOINTS.put(tx, [dataclasses.astuple(checkpoint)])


def require_unsealed(tx: Transaction, attr: Attr) -> int:
    """Return the open round that an inode is staged in, or 0 if it is an ordinary one."""
    checkpoint = around(tx, attr)
    if checkpoint is None:
        if attr.round and not attr.links and not inodes.find(tx, attr.round):
            raise Sealed("the checkpoint has been removed")
        return 0
    if checkpoint.phase == Phase.STAGING:
        return checkpoint.inode
    if checkpoint.published_ns:
        raise Sealed(f"checkpoint {quoted(checkpoint.name)} is published, and cannot be changed")
    raise Sealed(f"the round of checkpoint {quoted(checkpoint.name)} was aborted")


def require_unpinned(checkpoint: CheckpointRecord) -> None:
    if checkpoint.pinned:
        raise Sealed(
            f"checkpoint {quoted(checkpoint.name)} is pinned; run `nvstore checkpoint unpin` first"
        )


def withdraw(tx: Transaction, attr: Attr) -> None:
    """Allow a removal at this inode, which makes an ordinary directory of its checkpoint."""
    checkpoint = around(tx, attr)
    if checkpoint and checkpoint.phase in (Phase.PUBLISHED, Phase.EXPIRED):
        require_unpinned(checkpoint)
        CHECKPOINTS.delete(tx, "inode = ?", checkpoint.inode)
    elif checkpoint:
        require_unsealed(tx, attr)


def staged_in(tx: Transaction, parent: int) -> list[CheckpointRecord]:
    return select(tx, "parent = ? AND sequence = 0 AND phase = 'staging'", parent)


def any_staged_in(tx: Transaction, parent: int) -> bool:
    return bool(select(tx, "parent = ? AND sequence = 0 AND phase = 'staging' LIMIT 1", parent))


def some_staged(tx: Transaction, limit: int) -> list[CheckpointRecord]:
    return select(tx, "phase = 'staging' LIMIT ?", limit)


def unheld_expired(tx: Transaction) -> list[CheckpointRecord]:
    return select(tx, f"phase = 'expired' AND {UNHELD.format(row='checkpoints')} LIMIT 256")
