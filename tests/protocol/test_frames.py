import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvstore.base.checksum import crc32c
from nvstore.base.errors import InvalidArgument, ProtocolError
from nvstore.protocol.frames import (
    HEADER_BYTES,
    FrameKind,
    Header,
    RequestOrigin,
    check_body,
    pack_frame,
    unpack_header,
)
from nvstore.protocol.limits import EXTENT_BYTES, MAX_BODY_BYTES

NUMBERS = st.integers(0, 2**64 - 1)
FRAMES = st.tuples(
    st.sampled_from(FrameKind),
    NUMBERS,
    st.binary(max_size=50),
    st.integers(0, EXTENT_BYTES),
    st.integers(0, 0xFFFF),
    st.builds(RequestOrigin, NUMBERS, NUMBERS, NUMBERS),
)
repeatable = settings(derandomize=True, deadline=None, database=None)


def unpack(frame):
    header = unpack_header(frame[:HEADER_BYTES])
    check_body(header, frame[HEADER_BYTES:])
    return header


@repeatable
@given(FRAMES)
def test_a_frame_reads_back(fields):
    kind, call, body, payload_bytes, code, origin = fields
    expected = Header(kind, code, len(body), payload_bytes, crc32c(body), call, origin)
    assert unpack(pack_frame(*fields)) == expected


@settings(repeatable, max_examples=20)
@given(FRAMES)
def test_every_flipped_bit_is_caught(fields):
    frame = pack_frame(*fields)
    for bit in range(8 * len(frame)):
        with pytest.raises(ProtocolError):
            unpack((int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame)))


@pytest.mark.parametrize(
    ("offset", "value"),
    [
        (0, b"\x00"),
        (0, b"\x07"),
        (1, b"\x01"),
        (4, (MAX_BODY_BYTES + 1).to_bytes(4, "little")),
        (8, (EXTENT_BYTES + 1).to_bytes(4, "little")),
    ],
)
def test_an_intact_header_with_an_unknown_kind_or_flag_or_too_long_is_refused(offset, value):
    fields = bytearray(pack_frame(FrameKind.REQUEST, 1)[:-4])
    fields[offset : offset + len(value)] = value
    with pytest.raises(ProtocolError, match=r"unknown kind|over the limit"):
        unpack_header(fields + crc32c(fields).to_bytes(4, "little"))


def test_an_oversized_body_is_not_sent():
    with pytest.raises(InvalidArgument):
        pack_frame(FrameKind.REQUEST, 1, bytes(MAX_BODY_BYTES + 1))
