import itertools
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvstore.base.buffers import split_evenly
from nvstore.base.coding import derive


def multiply(a, b):
    product = 0
    for _ in range(8):
        product ^= a if b & 1 else 0
        a, b = (a << 1) ^ (0x11D if a & 0x80 else 0), b >> 1
    return product


def encoded(k, m, data):
    parity = memoryview(bytearray(len(data) // k * m))
    derive(range(k), [data], range(k, k + m), parity)
    return [b"".join(part) for part in split_evenly([data, parity], len(data) // k)]


def test_parity_is_the_cauchy_code_that_the_format_documents():
    shards = encoded(5, 3, Random(0).randbytes(5 * 70))
    inverse = {a: b for a in range(1, 256) for b in range(1, 256) if multiply(a, b) == 1}
    for row, at in itertools.product(range(5, 8), range(70)):
        expected = 0
        for column in range(5):
            expected ^= multiply(inverse[row ^ column], shards[column][at])
        assert shards[row][at] == expected


@given(st.integers(2, 16), st.integers(1, 4), st.integers(1, 9000), st.integers())
def test_any_k_shards_give_the_others_however_they_are_cut(k, m, size, seed):
    random = Random(seed)
    shards = encoded(k, m, random.randbytes(k * size))
    order = random.sample(range(k + m), k + m)
    sources = b"".join(shards[number] for number in order[:k])
    cuts = sorted(random.choices(range(len(sources) + 1), k=6))
    pieces = [sources[a:b] for a, b in itertools.pairwise([0, *cuts, len(sources)])]
    derive(order[:k], pieces, order[k:], found := memoryview(bytearray(m * size)))
    assert bytes(found) == b"".join(shards[number] for number in order[k:])


@pytest.mark.parametrize(
    ("known", "source_bytes", "wanted", "target_bytes"),
    [
        ([0, 0], 8, [2], 4),
        ([0, 20], 8, [2], 4),
        ([0, 1], 8, [2], 5),
        ([0, 1], 7, [2], 3),
        ([0, 1], 8, [], 0),
        (range(17), 17, [17], 1),
    ],
)
def test_what_does_not_fit_is_refused(known, source_bytes, wanted, target_bytes):
    with pytest.raises(ValueError, match=r"shard numbers|do not fit"):
        derive(known, [bytes(source_bytes)], wanted, memoryview(bytearray(target_bytes)))
