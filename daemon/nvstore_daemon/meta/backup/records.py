"""What the metadata server stores on devices, field by field. No I/O.

These are ordinary copies, whose keys say what they are, so that they can be found with no
database. A key has a number that is higher than any the server has seen, and is never used again.
"""

import enum
import hmac
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from nvstore.base import sealing
from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import Corrupt, ProtocolError
from nvstore.base.system import System
from nvstore.base.units import KIB
from nvstore.protocol import codec
from nvstore.protocol.codec import record
from nvstore.protocol.extents import Key
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.upkeep import BACKUP_KEY_PREFIX

PIECE_BYTES = EXTENT_BYTES - 64 * KIB
"""Of the backup's file. What does not compress grows a little, and must still fit a copy."""
SECRET_BYTES = 32

_KEY = struct.Struct(">3sBQI")
_LENGTH = struct.Struct("<I")


class RecordKind(enum.IntEnum):
    PIECE = 1
    MANIFEST = 2
    LEDGER = 3


class Name(NamedTuple):
    """The parts of a key."""

    kind: int
    number: int
    part: int = 0
    """A piece's place in its backup, or how many pieces a manifest has."""

    @property
    def key(self) -> Key:
        return Key(_KEY.pack(BACKUP_KEY_PREFIX, *self))

    @classmethod
    def of(cls, key: Key) -> "Name":
        return cls(*_KEY.unpack(key)[1:])

    @property
    def pieces(self) -> list["Name"]:
        """Those of a manifest."""
        return [Name(RecordKind.PIECE, self.number, part) for part in range(self.part)]


@record
class BackupManifest:
    """Stored after the pieces, and sealed with the cluster key."""

    hold: int
    taken_ns: int
    secret: bytes
    """Seals this backup's pieces, and nothing else."""
    nodes: tuple[str, ...]
    """Those that were up, and so may come to hold the next backup."""


@record
class Ledger:
    """What no backup can know of its own future. Ledgers merge, so none is ever out of date."""

    revoked_tokens: tuple[int, ...] = ()
    ended_holds: tuple[int, ...] = ()
    revoked_credentials: tuple[int, ...] = ()


@record
class _Signed:
    content: bytes
    signatures: tuple[bytes, ...]


@record
class _Sealed:
    versions: tuple[bytes, ...]


def frame(content: bytes) -> bytes:
    """Fill up to whole blocks."""
    padding = bytes(-(_LENGTH.size + len(content)) % BLOCK_BYTES)
    return b"".join((_LENGTH.pack(len(content)), content, padding))


def unframe(blocks: memoryview) -> bytes:
    return bytes(blocks[_LENGTH.size :][: _LENGTH.unpack_from(blocks)[0]])


def seal_manifest(manifest: BackupManifest, keys: Sequence[bytes], system: System) -> bytes:
    return codec.encode(_Sealed(sealing.seal(keys, codec.encode(manifest), system)))


def open_manifest(content: bytes, keys: Sequence[bytes]) -> BackupManifest:
    """Raise WrongKey if it was sealed with none of these."""
    try:
        sealed = codec.decode(_Sealed, content)
    except ProtocolError:
        raise Corrupt("a device holds something else in place of its manifest") from None
    return codec.decode(BackupManifest, sealing.unseal(keys, sealed.versions))


def sign_ledger(ledger: Ledger, keys: Sequence[bytes]) -> bytes:
    content = codec.encode(ledger)
    return codec.encode(_Signed(content, tuple(_signature(key, content) for key in keys)))


def open_ledger(stored: bytes, keys: Sequence[bytes]) -> Ledger:
    """A joined node can put anything on its devices, and must not revoke others that way."""
    signed = codec.decode(_Signed, stored)
    expected = [_signature(key, signed.content) for key in keys]
    if not any(hmac.compare_digest(a, b) for a in expected for b in signed.signatures):
        raise Corrupt("a ledger was not signed with the cluster key")
    return codec.decode(Ledger, signed.content)


def _signature(key: bytes, content: bytes) -> bytes:
    return hmac.digest(key, b"ledger" + content, "sha256")


def seal_piece(data: bytes, secret: bytes, name: Name) -> bytes:
    return AESGCM(secret).encrypt(_nonce(name), zlib.compress(data, 1), name.key)


def open_piece(content: bytes, secret: bytes, name: Name) -> bytes:
    try:
        return zlib.decompress(AESGCM(secret).decrypt(_nonce(name), content, name.key))
    except InvalidTag:
        raise Corrupt(f"piece {name.part} is not the one that was stored") from None


def _nonce(name: Name) -> bytes:
    return name.part.to_bytes(12, "little")
