import itertools
import struct
from random import Random

import crcmod.predefined
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvstore.base.checksum import BLOCK_BYTES, block_checksums, crc32c

reference = crcmod.predefined.mkCrcFun("crc-32c")
repeatable = settings(derandomize=True, deadline=None, database=None)


def test_crc32c_has_the_standard_check_value():
    assert crc32c(b"123456789") == 0xE3069283


@repeatable
@given(st.binary(max_size=600), st.binary(max_size=600))
def test_crc32c_continues_from_an_earlier_result(first, second):
    assert crc32c(second, crc32c(first)) == reference(first + second)


@repeatable
@given(
    size_blocks=st.sampled_from([0, 1, 3, 17]),
    cuts=st.lists(st.integers(0, 3 * BLOCK_BYTES), max_size=5),
    extent=st.binary(min_size=16, max_size=16),
    shard=st.integers(0, 0xFFFF),
    first_block=st.integers(0, 1 << 20),
)
def test_block_checksums_match_crcmod_however_the_data_is_cut(
    size_blocks, cuts, extent, shard, first_block
):
    data = Random(first_block).randbytes(size_blocks * BLOCK_BYTES)
    buffers = [memoryview(data)[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    expected = [
        reference(extent + struct.pack("<HI", shard, number) + data[start : start + BLOCK_BYTES])
        for number, start in enumerate(range(0, len(data), BLOCK_BYTES), first_block)
    ]
    checksums = block_checksums(buffers, extent, shard, first_block)
    assert checksums == struct.pack(f"<{size_blocks}I", *expected)


def test_part_of_a_block_is_refused():
    with pytest.raises(ValueError, match="whole blocks"):
        block_checksums([bytes(BLOCK_BYTES), b"x"], bytes(16), 0)
