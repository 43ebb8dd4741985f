"""Who may stay connected, and what each may ask."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nvstore.base.cluster_file import Credentials
from nvstore.base.errors import AccessDenied, ReadOnly
from nvstore.protocol.request import Access, Request
from nvstore.rpc.handshake import Proved


@dataclass(frozen=True, slots=True)
class Pass:
    """What a server knows of a token."""

    secret: bytes = field(repr=False)
    signer: bytes = field(repr=False)
    """Signs its grants. Its holder never learns this."""
    read_only: bool


class Gate:
    def __init__(self, credentials: Credentials, passes: Mapping[int, Pass]) -> None:
        """`passes` may change at any time."""
        self.cluster = credentials.current()
        self._credentials = credentials
        self._passes = passes

    def reload(self) -> None:
        self.cluster = self._credentials.current()

    def keys_of(self, token: int) -> tuple[bytes, ...]:
        if not token:
            return self.cluster.keys
        return (self._passes[token].secret,) if token in self._passes else ()

    def still_admits(self, proved: Proved) -> bool:
        return proved.key in self.keys_of(proved.token) and proved.encrypted >= self.cluster.tls

    def require_access(self, token: int, kind: type[Request[Any]]) -> None:
        if (held := self._passes.get(token)) is None:
            raise AccessDenied("the token has expired or been revoked; ask for a new one")
        if kind.ACCESS not in (Access.ANY, Access.READ, Access.WRITE):
            raise AccessDenied("this takes the cluster key, and the cluster file has only a token")
        if kind.ACCESS is Access.WRITE and held.read_only:
            raise ReadOnly("the token is read-only")
