"""Snapshots as real mounts see them."""

import errno
import os

import pytest

from tests.rig import eventually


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
