"""A batch of small reads on a real device: in one system call, or one by one without AIO."""

import contextlib
import errno
import os
from random import Random

import pytest

from nvstore.base.buffers import aligned
from nvstore.base.checksum import BLOCK_BYTES
from nvstore_daemon.storage import disk as disks

BLOCKS = 600


@pytest.fixture
def data():
    return Random(1).randbytes(BLOCKS * BLOCK_BYTES)


@pytest.fixture
def disk(data, tmp_path):
    (tmp_path / "device").write_bytes(data)
    with contextlib.closing(disks.DirectDisk(tmp_path / "device")) as opened:
        yield opened


def read(disk, *pieces):
    """Return what lands in two buffers, of 300 blocks and of 2, or None."""
    memory = aligned(302 * BLOCK_BYTES)
    packed = b"".join(disks.PIECE.pack(*piece) for piece in pieces)
    whole = disks.read_at_once(disk, packed, memory[: -2 * BLOCK_BYTES], memory[-2 * BLOCK_BYTES :])
    return bytes(memory) if whole else None


@pytest.mark.parametrize("order", [list, sorted])
def test_every_piece_gets_its_own_block(disk, data, order):
    blocks = Random(2).choices(range(BLOCKS), k=302)
    pieces = order((block, number, 1) for number, block in enumerate(blocks))
    expected = b"".join(data[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES] for block in blocks)
    assert hash(read(disk, *pieces)) == hash(expected)


def test_a_short_read_is_not_taken_for_a_whole_one(disk):
    assert not read(disk, (0, 0, 1), (BLOCKS - 1, 1, 2))
    assert not read(disk, (BLOCKS - 1, 1, 2))
    assert read(disk, (0, 0, 1))


@pytest.mark.parametrize("piece", [(0, 299, 2), (0, 301, 2), (0, 302, 1)])
def test_nothing_is_read_to_outside_the_buffers(disk, piece):
    with pytest.raises(ValueError, match="outside"):
        read(disk, piece)


def test_it_declines_where_aio_is_forbidden(disk, monkeypatch):
    def forbidden():
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(disks, "_idle_contexts", [])
    monkeypatch.setattr(disks._aio, "new_context", forbidden)
    assert not read(disk, (0, 0, 1))
