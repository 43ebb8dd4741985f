"""Ranks that are threads of one process, whose small files are packed together."""

import gc
import os
import random
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import nvstore
from nvstore.base.units import KIB
from tests.rig import eventually, stopped


def content(rank):
    return random.Random(rank).randbytes(1 + rank * 997 % (200 * KIB))


def in_threads(count, function):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def test_the_small_files_of_many_ranks_share_extents(cluster, volume, mount_volume):
    mount, joined = mount_volume(), threading.Barrier(300)

    def rank(number):
        with volume.checkpoint("/a", rank=number, world_size=300, attempt="one") as ckpt:
            joined.wait()
            ckpt.write(f"rank{number}", content(number))

    in_threads(300, rank)
    expected = [content(number) for number in range(300)]
    assert volume.read_many(f"/a/rank{number}" for number in range(300)) == expected
    assert len(os.listdir(mount / "a")) == 300
    assert (mount / "a/rank299").read_bytes() == expected[299]
    assert volume.stat("/a/rank7").st_mode == stat.S_IFREG | volume.stat("/a").st_mode & 0o666
    assert [one.written_bytes for one in volume.checkpoints.show("/a").round.ranks] == [
        len(data) for data in expected
    ]
    extents = "SELECT count(DISTINCT extent) FROM slices WHERE volume = ?"
    assert cluster.query(extents, volume.info().id)[0][0] < 150
    with pytest.raises(nvstore.Sealed):
        volume.open("/a/rank299", "r+b")


def test_one_refused_file_does_not_fail_its_pack(volume):
    with volume.checkpoint("/a", world_size=1) as ckpt:
        ckpt.write("taken", b"old")
        ckpt.makedirs("directory")
        names = ["taken", "n" * 300, "directory", "twice", "twice", *map(str, range(20))]
        ready = threading.Barrier(len(names))

        def write(index):
            ready.wait()
            try:
                return ckpt.write(names[index], b"new")
            except nvstore.Error as error:
                return type(error).__name__

        results = in_threads(len(names), write)
    assert results == [None, "NameTooLong", "IsADirectory", *[None] * 22]
    assert volume.read_many(f"/a/{name}" for name in ["taken", *names[3:]]) == [b"new"] * 23


def test_a_packed_buffer_is_free_once_it_is_written(volume):
    with volume.checkpoint("/a", world_size=1) as ckpt:
        buffer = bytearray()
        for number in range(20):
            buffer += bytes(20 * KIB)  # Fails while any view of it is held.
            ckpt.write(str(number), buffer)
    assert volume.read("/a/1") == bytes(40 * KIB)


def test_a_packed_file_counts_against_the_quota(cluster):
    small = cluster.new_volume(size=100 * KIB)
    with pytest.raises(nvstore.QuotaExceeded), small.checkpoint("/a", world_size=1) as ckpt:
        ckpt.write("fits", bytes(60 * KIB))
        ckpt.write("does not", bytes(60 * KIB))
    assert small.listdir("/") == []


def test_a_rank_that_leaves_has_voted(volume):
    first, last = (volume.checkpoint("/a", rank=n, world_size=2, attempt="one") for n in (0, 1))
    first.__enter__().write("first", b"1")
    first.leave()
    del first
    with last:
        last.write("last", b"2")
    assert volume.listdir("/a") == ["first", "last"]


def test_a_rank_that_is_dropped_aborts_its_round(volume):
    volume.checkpoint("/a", rank=0, world_size=2, attempt="one").__enter__()
    gc.collect()
    assert "gave up" in eventually(lambda: volume.checkpoints.show("/a").round.outcome.reason)


def test_a_waiting_thread_holds_up_no_other(own_cluster, volume):
    other = own_cluster(nodes=1, size="128M")
    far = other.new_volume(copies=1)
    with ThreadPoolExecutor(9) as pool, stopped(other.pid("meta1")):
        waiting = pool.submit(far.listdir, "/")
        assert list(pool.map(volume.exists, ["/"] * 200)) == [True] * 200
        assert not waiting.done()
        os.kill(other.pid("meta1"), signal.SIGCONT)
    assert waiting.result() == []
