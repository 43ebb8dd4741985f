"""Small files that `cp` sends past a mount end as those that go through it."""

import os
from contextlib import ExitStack

import pytest

from nvstore import NewFile
from nvstore.api.places import Place
from nvstore_client.copy.engine import Copier
from nvstore_client.copy.mounted import Bypass
from nvstore_client.copy.trees import LocalTree, Trees
from tests.acls import DEFAULT, acl
from tests.client.cli.test_cp_attributes import described
from tests.client.fuse.calls import acting_as, require_root


@pytest.fixture
def tree(tmp_path):
    require_root()
    for number in range(20):
        path = tmp_path / "tree" / "ab"[number % 2] / str(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(number))
        os.chown(path, number % 3, number % 5)
        path.chmod(0o640 + number % 8)
    return tmp_path / "tree"


def copy_in_here(source, destination, through_mount):
    with Trees() as trees:
        copy = Copier(trees, LocalTree() if through_mount else trees.of(Place(None, "")))
        copy.add(Place(None, str(source)), Place(None, str(destination)))
        copy.run()


def extents_of(cluster, volume):
    query = f"SELECT count(DISTINCT extent) FROM slices WHERE volume = {volume.info().id}"
    return cluster.query(query)[0][0]


@pytest.mark.parametrize("uid", [None, 77], ids=["the cluster key", "a token"])
def test_the_result_is_the_same_under_the_rights_of_the_mount(
    cluster, volume, mount_volume, tree, tmp_path, uid
):
    volume.makedirs("/sub")
    volume.chmod("/sub", 0o2777)
    volume.setxattr("/sub", DEFAULT, acl("u::rwx,u:9:rwx,g::r-x,m::rwx,o::---"))
    if uid:
        cluster.admin.create_token(volume.name, tmp_path / "token", uid=uid, gids=[78])
    root = mount_volume("subdir=/sub" + f",cluster={tmp_path}/token" * bool(uid))
    for way in ("fast", "slow"):
        (root / way / "a").mkdir(parents=True)
        (root / way / "a/0").symlink_to("replaced")
    assert not (root / "fast/a/2").exists()  # Which the mount now believes.
    copy_in_here(tree, root / "fast", through_mount=False)
    assert extents_of(cluster, volume) == 2
    copy_in_here(tree, root / "slow", through_mount=True)
    assert described(root / "fast") == described(root / "slow")
    assert (root / "fast/a/2").read_text() == "2"


def test_it_goes_past_a_mount_only_where_the_kernel_would_allow_everything(
    cluster, volume, mount_volume
):
    readable = cluster.directory / f"{volume.name}.toml"
    cluster.admin.create_token(volume.name, readable)
    readable.chmod(0o644)
    for name, mode in {"open": 0o777, "closed": 0o755, "sticky": 0o1777}.items():
        volume.makedirs(name)
        volume.chmod(name, mode)
    root, read_only = [
        mount_volume(f"allow_other,cluster={readable},{way}") for way in ("rw", "ro")
    ]

    def is_bypassed(directory):
        files = [NewFile(f"{directory}/{number}", b"", 0o600) for number in range(20)]
        with ExitStack() as closing:
            return Bypass(closing).write(files, LocalTree()._entry) == []

    assert is_bypassed(root / "sticky/../open") and not is_bypassed(read_only / "open")
    with acting_as(1001, 2001):
        assert [is_bypassed(root / name) for name in ("open", "closed", "sticky")] == [1, 0, 0]
        assert (root / "open/0").stat().st_uid == 1001
    readable.write_text(cluster.path.read_text())  # It is no longer what the mount goes by.
    assert not is_bypassed(root / "open")
