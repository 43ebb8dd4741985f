"""Issuing and revoking tokens."""

from collections.abc import Sequence

from nvstore.base.cluster_file import KEY_BYTES
from nvstore.base.errors import InvalidArgument, NotADirectory, NotFound
from nvstore.base.text import quoted
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.request import Done
from nvstore.protocol.tenants import CreateToken, ListTokens, RevokeToken, TokenInfo, Tokens
from nvstore_daemon.meta.db import inodes, tokens, volumes
from nvstore_daemon.meta.db import leases as lease_rows
from nvstore_daemon.meta.db.events import TokenChanged
from nvstore_daemon.meta.db.tokens import ANY_USER, TOKENS, Token, note_if_revoked_login
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VolumeRow
from nvstore_daemon.meta.ops import attributes, leases, paths

MAX_TOKENS = 16384

_MAX_GROUPS = 1024
_MAX_SECONDS = 100 * 365 * 86400


def create(tx: Transaction, request: CreateToken, secret: bytes) -> TokenInfo:
    volume = volumes.require(tx.db, request.volume)
    if len(secret) != KEY_BYTES or not 0 <= request.expires_s <= _MAX_SECONDS:
        raise InvalidArgument("a token needs a secret of 32 bytes, and at most 100 years")
    check_scope(volume, request.subdir, request.uid, request.gids)
    tx.enter(volume)
    root = paths.walk(tx, inodes.require(tx, ROOT_INODE), request.subdir)
    if not root.is_directory:
        raise NotADirectory(f"{quoted(request.subdir)} is not a directory")
    scope = (request.read_only, root.inode, request.subdir, request.uid, request.gids)
    add(tx, token := new_token(tx, volume, secret, *scope, request.expires_s))
    return describe(token, volume.name)


def check_scope(volume: VolumeRow, subdir: bytes, uid: int | None, gids: Sequence[int]) -> None:
    attributes.check_ids(uid, *gids)
    if len(gids) > _MAX_GROUPS * (uid is not None):
        raise InvalidArgument(f"groups need a user, who can have up to {_MAX_GROUPS}")
    if volume.block and (subdir or uid is not None):
        raise InvalidArgument("a block volume has no directories or users to limit a token to")


def new_token(
    tx: Transaction,
    volume: VolumeRow,
    secret: bytes,
    read_only: bool,
    root: int,
    subdir: bytes,
    uid: int | None,
    gids: Sequence[int],
    life_s: float,
) -> Token:
    return Token(
        id=tx.system.random_id(),
        volume=volume.id,
        secret=secret,
        signer=tx.system.random_bytes(KEY_BYTES),
        read_only=int(read_only),
        root=root,
        subdir=subdir,
        uid=ANY_USER if uid is None else uid,
        gids=" ".join(map(str, gids or ([] if uid is None else [uid]))),
        created_ns=tx.now_ns,
        expires_ns=tx.now_ns + int(life_s * 1e9) if life_s else 0,
    )


def add(tx: Transaction, token: Token) -> None:
    if tokens.count(tx.db) >= MAX_TOKENS:
        raise InvalidArgument(f"the cluster has {MAX_TOKENS} tokens; revoke some first")
    TOKENS.save(tx.db, token)
    tx.announce(TokenChanged(token.id, token))


def list_tokens(tx: Transaction, request: ListTokens) -> Tokens:
    names = volumes.names(tx.db)
    found = tokens.oldest_first(tx.db)
    return Tokens(tuple(describe(token, names.get(token.volume, "")) for token in found))


def revoke(tx: Transaction, request: RevokeToken) -> Done:
    note_if_revoked_login(tx.db, request.id, tx.now_ns)
    if not tokens.delete(tx.db, request.id):
        raise NotFound(f"there is no token {request.id:016x}; see `nvstore token list`")
    held = lease_rows.with_token(tx.db, request.id)
    leases.end_soon(tx, held, "lost its token")
    tx.announce(TokenChanged(request.id, None))
    return Done()


def describe(token: Token, volume: str) -> TokenInfo:
    uid = None if token.uid == ANY_USER else token.uid
    times = (token.created_ns, token.expires_ns)
    scope = (bool(token.read_only), token.subdir, uid, token.groups)
    return TokenInfo(token.id, volume, *scope, *times, token.issuer, token.subject)
