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


def test_every_buffer_gets_its_own_block(disk, data):
    reads = [(block, aligned(BLOCK_BYTES)) for block in Random(2).sample(range(BLOCKS), 300)]
    assert disks.read_at_once(disk, reads)
    for block, buffer in reads:
        assert buffer == data[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]


def test_a_short_read_is_not_taken_for_a_whole_one(disk):
    first = (0, aligned(BLOCK_BYTES))
    assert not disks.read_at_once(disk, [first, (BLOCKS - 1, aligned(2 * BLOCK_BYTES))])
    assert disks.read_at_once(disk, [first])


def test_it_declines_where_aio_is_forbidden(disk, monkeypatch):
    def forbidden():
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(disks, "_idle_contexts", [])
    monkeypatch.setattr(disks._aio, "new_context", forbidden)
    assert not disks.read_at_once(disk, [(0, aligned(BLOCK_BYTES))])
