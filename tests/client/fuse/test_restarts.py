import contextlib
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

from nvstore.base.units import MIB
from tests.client.fuse.calls import noise, opened, outcome
from tests.rig import stopped


def test_open_files_and_locks_outlast_a_restart_of_every_daemon(own_cluster, spawn):
    cluster = own_cluster()
    volume, data = cluster.new_volume(), noise(6 * MIB)
    a, b = cluster.mount(volume), cluster.mount(volume)

    def wait_for_lock():
        with opened(b / "f") as fd:
            fcntl.lockf(fd, fcntl.LOCK_EX)
            return os.pread(fd, 7 * MIB, 0) == data

    def restart():
        yield
        yield cluster.up()

    restarter = spawn(restart)  # A program started later would wait to close the dirty file.
    restarter.result()
    (a / "removed").write_bytes(data)
    with opened(a / "f") as fd, opened(b / "removed") as removed:
        (a / "removed").unlink()
        fcntl.lockf(fd, fcntl.LOCK_EX)
        waiter = spawn(wait_for_lock)
        assert waiter.is_waiting()
        os.write(fd, data[:MIB])
        cluster.kill("meta1", *cluster.nodes)
        os.write(fd, data[MIB:])
        listing = spawn(os.listdir, b)
        assert listing.is_waiting()
        restarter.resume().result()
        assert listing.result() == ["f"]
        os.fsync(fd)
        assert os.pread(removed, 7 * MIB, 0) == data
        with opened(b / "f") as other:
            assert outcome(fcntl.lockf, other, fcntl.LOCK_SH | fcntl.LOCK_NB) == "EAGAIN"
        assert waiter.is_waiting(0)
    assert waiter.result()


def test_names_are_served_while_many_writers_wait_out_an_outage(own_cluster, spawn):
    cluster = own_cluster(nodes=2)
    root, data = cluster.mount(cluster.new_volume(), "buffer=16M"), noise(MIB)

    def write_at_once():
        with ThreadPoolExecutor(30) as pool:
            return sum(pool.map(lambda name: (root / str(name)).write_bytes(data), range(30)))

    with contextlib.ExitStack() as outage:
        for node in cluster.nodes:
            outage.enter_context(stopped(cluster.pid(node)))
        writers = spawn(write_at_once)
        assert writers.is_waiting(1)
        spawn(os.mkdir, root / "served").result(60)
    assert writers.result() == 30 * MIB
    assert all((root / str(name)).read_bytes() == data for name in range(30))
