"""A seeded permutation that takes no memory, so that any part of an epoch is found at once."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8
_LEAST_HALF_BITS = 4


def shuffled(positions: NDArray[np.int64], count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return what stands at these positions in one order of `range(count)`.

    It is a Feistel network on a few more numbers than `count`, applied until each is in range.
    Saved positions rely on it, so it must stay the same from release to release.
    """
    secret = hashlib.blake2b(f"{seed} {epoch}".encode(), digest_size=8 * _ROUNDS).digest()
    keys = np.frombuffer(secret, "<u8")
    half_bits = max(_LEAST_HALF_BITS, -(-(count - 1).bit_length() // 2))
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    numbers, outside = positions.astype(np.uint64), np.arange(len(positions))
    while len(outside):
        left, right = numbers[outside] >> shift, numbers[outside] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ mixed >> np.uint64(64 - half_bits)
        numbers[outside] = left << shift | right
        outside = outside[numbers[outside] >= count]
    return numbers.astype(np.int64)
