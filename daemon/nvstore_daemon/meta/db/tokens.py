"""Rows of tokens."""

from dataclasses import dataclass, field

from nvstore_daemon.meta.db.rows import Table

ANY_USER = -1


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    volume: int
    secret: bytes = field(repr=False)
    signer: bytes = field(repr=False)
    read_only: int
    root: int
    """The directory that its holder sees as the top."""
    subdir: bytes
    uid: int
    gids: str
    created_ns: int
    expires_ns: int

    @property
    def groups(self) -> tuple[int, ...]:
        return tuple(map(int, self.gids.split()))


TOKENS = Table("tokens", Token, ("id",))
