"""File modes, as they apply to the user of a token. Without one, everything is allowed."""

from nvstore.base.errors import AccessDenied
from nvstore.protocol.files import Attr
from nvstore_daemon.meta.db.transaction import Transaction

READ, WRITE, SEARCH = 4, 2, 1


def is_bound(tx: Transaction) -> bool:
    return tx.token is not None and tx.token.uid > 0


def owns(tx: Transaction, attr: Attr) -> bool:
    return tx.token is None or tx.token.uid <= 0 or tx.token.uid == attr.uid


def is_member(tx: Transaction, gid: int) -> bool:
    return tx.token is None or tx.token.uid <= 0 or gid in tx.token.groups


def allow(tx: Transaction, attr: Attr, wanted: int) -> bool:
    if not is_bound(tx):
        return True
    shift = 6 if owns(tx, attr) else 3 if is_member(tx, attr.gid) else 0
    return attr.mode >> shift & wanted == wanted


def allow_data(tx: Transaction, attr: Attr, wanted: int) -> bool:
    """The server sees no `open`. So, as on NFS, an owner may go on after a `chmod`, and whoever
    may run a program may read it."""
    return owns(tx, attr) or allow(tx, attr, wanted) or (wanted == READ and allow(tx, attr, SEARCH))


def require(tx: Transaction, attr: Attr, wanted: int) -> None:
    if not allow(tx, attr, wanted):
        raise denial(tx)


def denial(tx: Transaction) -> AccessDenied:
    return AccessDenied(f"permission denied to user {tx.token.uid if tx.token else 0} of the token")
