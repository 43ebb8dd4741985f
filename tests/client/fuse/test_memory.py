import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nvstore.base.units import KIB, MIB
from tests.client.fuse.calls import noise, opened

FILES, PIECE_BYTES, PIECES = 200, 512 * KIB, 2


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * KIB


@pytest.mark.parametrize("threads", [1, FILES])
def test_memory_stays_near_the_buffer_with_hundreds_of_files_open(cluster, mount_volume, threads):
    root, piece = mount_volume("buffer=32M"), noise(PIECE_BYTES)
    idle_bytes = peak_bytes(cluster.mount_pid(root))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(threads) as pool:
        fds = [stack.enter_context(opened(root / str(number))) for number in range(FILES)]
        assert set(pool.map(lambda fd: os.write(fd, piece), fds * PIECES)) == {PIECE_BYTES}
        for offset in range(0, PIECES * PIECE_BYTES, PIECE_BYTES):
            assert all(pool.map(lambda fd, at=offset: os.pread(fd, PIECE_BYTES, at) == piece, fds))
    assert peak_bytes(cluster.mount_pid(root)) - idle_bytes < 2 * 32 * MIB
