"""`nvstore block attach`, `detach` and `list`, and the mount underneath."""

import errno
import json
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nvstore
from nvstore.base.units import GIB, MIB
from nvstore_client.fuse import attaching
from nvstore_daemon.storage.disk import DirectDisk
from tests.block.rig import attached, cleared_away, require_devices, run, server_of, xfs
from tests.rig import eventually, kill, stopped


def size_of(device):
    with open(device, "rb") as opened:
        return opened.seek(0, os.SEEK_END)


def write_direct(device, offset, data, flags=0):
    with mmap.mmap(-1, len(data)) as aligned:
        aligned[:] = data
        descriptor = os.open(device, os.O_WRONLY | os.O_DIRECT | flags)
        try:
            os.pwrite(descriptor, aligned, offset)
        finally:
            os.close(descriptor)


def test_a_device_is_printed_linked_listed_and_detached(cli, volume):
    require_devices()
    device = cli("block", "attach", volume.name, "--sector-size", "4096").strip()
    link = Path("/dev/nvstore", volume.name)
    with cleared_away(device):
        assert link.resolve() == Path(device)
        assert run("blockdev", "--getss", "--getsize64", link).split() == ["4096", str(64 * MIB)]
        assert Path("/sys/block", Path(device).name, "loop/dio").read_text() == "1\n"
        listed = json.loads(cli("block", "list", "--json"))
        (own,) = (one for one in listed if one["volume"] == volume.name)
        assert (own["device"], own["writable"], own["pid"]) == (device, True, server_of(device))
        assert f"process {own['pid']}, {device}" in cli.fails("block", "attach", volume.name)
        with open(device, "wb") as opened:
            opened.write(b"in the page cache")
            with pytest.raises(nvstore.Busy, match=f"in use by .*pid {os.getpid()}"):
                attaching.detach(volume.name)
        assert cli("block", "detach", link) == ""
    assert not os.path.lexists(link)
    with pytest.raises(nvstore.InvalidArgument, match="is not attached"):
        attaching.detach(volume.name)
    with volume.attach() as disk:
        assert disk.read(0, 17) == b"in the page cache"


def test_a_volume_of_files_is_not_attached(cluster):
    files = cluster.new_volume()
    with pytest.raises(nvstore.InvalidArgument, match="not a block"), attached(cluster, files):
        pass
    assert not [*Path("/run/nvstore/block").glob(f"{files.name}.*")]


def test_discards_and_zeroes_return_space_and_a_reader_cannot_write(cluster, volume):
    with attached(cluster, volume) as device:
        write_direct(device, 0, b"x" * 8 * MIB, os.O_DSYNC)
        assert volume.info().used_bytes == 8 * MIB
        run("blkdiscard", "--force", "--offset", MIB, "--length", 2 * MIB, device)
        run("blkdiscard", "--force", "--zeroout", "--offset", 4 * MIB, "--length", MIB, device)
        assert volume.info().used_bytes == 5 * MIB
        with attached(cluster, volume, "ro") as reader, open(reader, "rb") as opened:
            assert Path("/dev/nvstore", volume.name).resolve() == device
            expected = b"".join(byte * MIB for byte in (b"x", b"\0", b"\0", b"x", b"\0", b"x"))
            assert opened.read(6 * MIB) == expected
            with pytest.raises(PermissionError):
                write_direct(reader, 0, bytes(512))


def test_xfs_grows_online_and_its_device_is_not_detached_under_it(cluster):
    volume = cluster.new_volume(size="1G", block=True)
    with attached(cluster, volume) as device:
        run("mkfs.xfs", "-q", device)
        with xfs(device) as top:
            with pytest.raises(nvstore.Busy, match=f"is mounted at {top}; unmount"):
                attaching.detach(str(device))
            cluster.admin.update_volume(volume.name, size="4G")
            eventually(lambda: size_of(device) == 4 * GIB)
            run("xfs_growfs", top)
            assert (found := os.statvfs(top)).f_blocks * found.f_frsize > 3 * GIB
    cluster.admin.delete_volume(volume.name, now=True)


def test_synchronous_writes_survive_a_kill_of_the_mount(cluster, volume):
    with attached(cluster, volume) as device:
        for number in range(20):
            write_direct(device, number * 4096, bytes([number + 1]) * 4096, os.O_SYNC)
        kill(server_of(device))
        with pytest.raises(OSError, match="Input/output"):
            write_direct(device, 0, bytes(4096), os.O_SYNC)
        with attached(cluster, volume) as again, open(again, "rb") as opened:  # It needs no force.
            assert opened.read(20 * 4096) == b"".join(bytes([n + 1]) * 4096 for n in range(20))


def test_a_storage_daemon_starts_beside_a_device_that_does_not_answer(cluster, volume, tmp_path):
    (tmp_path / "device").write_bytes(bytes(MIB))
    with (
        attached(cluster, volume) as device,
        ThreadPoolExecutor() as pool,
        stopped(server_of(device)),
    ):
        pool.submit(DirectDisk, tmp_path / "device").result(timeout=60).close()


def test_a_mount_shows_one_file_whose_bytes_alone_change(cluster, volume):
    top = cluster.mount(volume)
    assert os.listdir(top) == ["disk"]
    with pytest.raises(nvstore.Busy, match=f"{top}.*--force"):
        cluster.mount(volume)
    descriptor = os.open(top / "disk", os.O_RDWR | os.O_SYNC)
    try:
        for refused, code in [
            (lambda: (top / "other").touch(), errno.EPERM),
            (lambda: (top / "disk").unlink(), errno.EPERM),
            (lambda: os.ftruncate(descriptor, 0), errno.EPERM),
            (lambda: os.pwrite(descriptor, b"ab", 64 * MIB - 1), errno.ENOSPC),
            (lambda: os.posix_fallocate(descriptor, 0, 65 * MIB), errno.ENOSPC),
        ]:
            with pytest.raises(OSError, match=os.strerror(code)):
                refused()
        os.pwrite(descriptor, b"end", 64 * MIB - 3)
        assert os.pread(descriptor, 100, 64 * MIB - 4) == b"\0end"
        kill(cluster.mount_pid(top))
    finally:
        with pytest.raises(OSError, match="not connected"):
            os.close(descriptor)
        cluster.unmount(top)
    with volume.attach(force=True) as disk:
        assert disk.read(64 * MIB - 3, 3) == b"end"
