"""Trees whose owner puts symlinks into them while `cp` runs, as a job's user could."""

import os
import stat
from contextlib import suppress

import pytest

from nvstore.api.places import Place
from nvstore_client.copy.engine import Copier
from nvstore_client.copy.trees import LocalTree, Trees
from tests.rig import require


class Interrupted(Trees):
    """Acts once, when the first source is read: the directories have been made by then."""

    def __init__(self, act):
        super().__init__()
        self.acts = [act]

    def of(self, place):
        if place.path.endswith("file") and self.acts:
            self.acts.pop()()
        return super().of(place)

    def read_listed(self, volume, listed):
        self.acts.pop()()
        return super().read_listed(volume, listed)


@pytest.mark.parametrize("size_bytes", [1, 2 << 20])
@pytest.mark.parametrize("local", [False, True])
def test_a_directory_swapped_for_a_symlink_leads_nowhere(volume, tmp_path, local, size_bytes):
    (tmp_path / "source/sub").mkdir(0o711, parents=True)
    (tmp_path / "source/sub/file").write_bytes(bytes(size_bytes))
    tree, top = (LocalTree(), str(tmp_path)) if local else (volume, "")
    tree.makedirs(f"{top}/others")
    tree.chmod(f"{top}/others", 0o750)

    def swap():
        tree.rename(f"{top}/copy/sub", f"{top}/copy/moved")
        tree.symlink("../others", f"{top}/copy/sub")

    sources = Interrupted(swap)
    copy = Copier(sources, tree)
    copy.add(Place(None, str(tmp_path / "source")), Place(None, f"{top}/copy"))
    with suppress(OSError):
        copy.run()
    assert not sources.acts
    assert list(tree.scandir(f"{top}/others")) == []
    assert stat.S_IMODE(tree.stat(f"{top}/others").st_mode) == 0o750


def test_a_local_change_does_not_follow_a_name_in_a_pinned_directory(tmp_path):
    (tmp_path / "others").touch(0o600)
    (tmp_path / "link").symlink_to("others")
    before, tree, link = (tmp_path / "others").stat(), LocalTree(), str(tmp_path / "link")
    tree.pin(str(tmp_path))
    for change in (
        lambda: tree.chmod(link, 0o666),
        lambda: tree.utime(link, ns=(1, 1)),
        lambda: tree.chown(link, 1234, 1234, follow_symlinks=True),
        lambda: tree.setxattr(link, "user.planted", b""),
    ):
        with suppress(OSError):
            change()
    assert (tmp_path / "others").stat() == before
    assert os.listxattr(tmp_path / "others") == []


@pytest.mark.parametrize("size_bytes", [1, 2 << 20])
@pytest.mark.parametrize("local", [False, True])
def test_a_source_swapped_for_a_symlink_gives_no_other_file_away(
    volume, tmp_path, monkeypatch, local, size_bytes
):
    require(os.geteuid() == 0, "root")
    monkeypatch.setattr(Trees, "volume", lambda self, name: volume)
    tree, top = (LocalTree(), str(tmp_path)) if local else (volume, "")

    def put(name, byte, uid):
        with tree.replacing(f"{top}/{name}", mode=0o600) as file:
            file.write(byte * size_bytes)
        tree.chown(f"{top}/{name}", uid, uid, follow_symlinks=False)

    def listed():
        copy = Copier(Trees(), LocalTree())
        source = Place(None if local else volume.name, f"{top}/source")
        copy.add(source, Place(None, str(tmp_path / "copy")))
        return copy

    tree.makedirs(f"{top}/source")
    put("others", b"x", 5678)
    put("source/file", b"1", 1234)
    copy = listed()
    put("source/file", b"2", 1234)  # Its owner may well save it again meanwhile.
    copy.run()
    assert set((tmp_path / "copy/file").read_bytes()) == set(b"2")

    copy = listed()
    tree.remove(f"{top}/source/file")
    tree.symlink("../others", f"{top}/source/file")
    with pytest.raises(OSError, match="another user's"):
        copy.run()
    assert set((tmp_path / "copy/file").read_bytes()) == set(b"2")
