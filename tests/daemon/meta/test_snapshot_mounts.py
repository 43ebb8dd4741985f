"""Snapshots as real mounts see them."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rig import eventually, stopped


def test_a_mounted_snapshot_is_read_only_and_stays_as_it_was(cluster, volume, mount_volume):
    volume.write("/file", b"before")
    cluster.admin.create_snapshot(volume.name, "base")
    frozen = mount_volume(name=f"{volume.name}@base")
    volume.write("/file", b"after")
    volume.write("/newer", b"after")
    assert (os.listdir(frozen), (frozen / "file").read_bytes()) == (["file"], b"before")
    for change in ((frozen / "new").touch, (frozen / "file").unlink):
        with pytest.raises(OSError) as refused:
            change()
        assert refused.value.errno == errno.EROFS


def test_the_kernel_answers_alone_what_it_has_seen_of_a_snapshot(cluster, volume, mount_volume):
    names = [f"{number:04}" for number in range(1500)]
    volume.write_many({f"/set/{name}": name.encode() for name in names})
    volume.symlink("set/0007", "/link")
    cluster.admin.create_snapshot(volume.name, "base")
    frozen = mount_volume(name=f"{volume.name}@base")

    def look():
        facts = os.listdir(directory), os.readlink(frozen / "link"), (frozen / "link").stat()
        return *facts, (frozen / "absent").exists(), os.pread(file, 9, 0)

    directory, file = (os.open(frozen / name, os.O_RDONLY) for name in ("set", "link"))
    try:
        seen = look()
        with ThreadPoolExecutor(1) as pool, stopped(cluster.mount_pid(frozen)):
            assert pool.submit(look).result(timeout=10) == seen
    finally:
        os.close(directory)
        os.close(file)
    assert (seen[0], seen[1], *seen[3:]) == (names, "set/0007", False, b"0007")


def test_a_restore_reaches_a_live_mount_and_its_open_files(cluster, volume, mount_volume):
    mount = mount_volume()
    (mount / "file").write_bytes(b"before")
    (mount / "removed").write_bytes(b"before")
    cluster.admin.create_snapshot(volume.name, "base")
    (mount / "file").write_bytes(b"after!")
    (mount / "removed").unlink()
    (mount / "newer").write_bytes(b"after!")
    with open(mount / "file", "rb", 0) as changed, open(mount / "newer", "rb", 0) as newer:
        assert changed.read() == b"after!"
        cluster.admin.restore_snapshot(volume.name, "base")
        assert {path.name: path.read_bytes() for path in mount.iterdir()} == {
            "file": b"before",
            "removed": b"before",
        }
        eventually(lambda: os.pread(changed.fileno(), 6, 0) == b"before")
        (mount / "newest").write_bytes(b"other!")
        with pytest.raises(OSError) as stale:
            newer.read()
        assert stale.value.errno == errno.ESTALE
