"""Secrets that cross a connection, which may not be encrypted, go sealed with the cluster key."""

import hmac
from collections.abc import Sequence

from nvstore.base.errors import WrongKey
from nvstore.base.system import System

_NONCE_BYTES = 12


def seal(keys: Sequence[bytes], secret: bytes, system: System) -> tuple[bytes, ...]:
    """Once for each key, since the two ends may be at different stages of changing it."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    nonce = system.random_bytes(_NONCE_BYTES)
    return tuple(nonce + AESGCM(_derived(key)).encrypt(nonce, secret, None) for key in keys)


def unseal(keys: Sequence[bytes], sealed: Sequence[bytes]) -> bytes:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    for key in keys:
        for one in sealed[:2]:
            try:
                return AESGCM(_derived(key)).decrypt(one[:_NONCE_BYTES], one[_NONCE_BYTES:], None)
            except (InvalidTag, ValueError):
                continue
    raise WrongKey("a secret was sealed with another cluster key")


def _derived(key: bytes) -> bytes:
    return hmac.digest(key, b"sealing", "sha256")
