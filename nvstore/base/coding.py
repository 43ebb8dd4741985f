"""Reed-Solomon coding with ISA-L's Cauchy matrix. Any K shards give every other one."""

import functools
from collections.abc import Sequence

from nvstore.base import _coding
from nvstore.base.buffers import Bytes

_coefficients = functools.lru_cache(maxsize=1024)(_coding.coefficients)


def derive(
    known: Sequence[int], sources: Sequence[Bytes], wanted: Sequence[int], into: memoryview
) -> None:
    """Compute the same range of the `wanted` shards as `sources` holds of the K `known` ones.

    The shards follow one another in both. `sources` may be cut anywhere.
    """
    _coding.combine(_coefficients(bytes(known), bytes(wanted)), len(known), sources, into)
