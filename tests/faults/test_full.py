"""A full pool and a full quota: an honest error, old data intact, and the space comes back."""

import errno
import os
from random import Random

import pytest

from nvstore.base.units import MIB
from tests.rig import eventually

DATA = Random(0).randbytes(4 * MIB)


def fill(path):
    """Return the errno that ends it."""
    with pytest.raises(OSError) as refused, open(path, "wb", 0) as file:
        for _ in range(200):
            file.write(DATA)
    return refused.value.errno


def test_a_full_pool_refuses_writes_until_files_are_deleted(own_cluster):
    cluster = own_cluster(size="64M")
    volume = cluster.new_volume()
    mount = cluster.mount(volume)

    def used_bytes():
        return cluster.admin.status().used_bytes

    volume.write("/old", DATA)
    assert fill(mount / "large") == errno.ENOSPC
    with pytest.raises(OSError) as refused:
        volume.write("/old", DATA * 8)
    assert refused.value.errno == errno.ENOSPC
    assert (mount / "old").read_bytes() == DATA
    stored = (mount / "large").read_bytes()
    assert stored == (DATA * 20)[: len(stored)]
    (mount / "large").unlink()
    (mount / "new").write_bytes(DATA * 4)
    (mount / "new").unlink()
    eventually(lambda: used_bytes() < 2.1 * len(DATA))


def test_a_full_quota_refuses_writes_until_files_are_deleted(cluster, volume, mount_volume):
    cluster.admin.update_volume(volume.name, size="16M")
    mount = mount_volume()
    volume.write("/old", DATA)
    assert fill(mount / "large") == errno.EDQUOT
    assert volume.info().used_bytes <= 16 * MIB
    with pytest.raises(OSError) as refused, volume.checkpoint("/step", world_size=1) as checkpoint:
        checkpoint.write("rank0", DATA * 4)
    assert refused.value.errno == errno.EDQUOT
    assert (mount / "old").read_bytes() == DATA
    os.unlink(mount / "large")
    (mount / "new").write_bytes(DATA * 3)
    assert sorted(os.listdir(mount)) == ["new", "old"]
