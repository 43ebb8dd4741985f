"""Many files, or many ranges of one file, in one call."""

import errno
import mmap
import random
import stat

import pytest

import nvstore
from nvstore.base.units import MIB
from nvstore.extents.devices import Devices


def test_read_many_returns_whole_files_in_order(volume):
    sizes = [0, 1, 5 * MIB, *range(4000, 4100)]
    files = {f"/data/{size}": random.Random(size).randbytes(size) for size in sizes}
    for path, data in files.items():
        volume.write(path, data)
    wanted = random.Random(0).choices(list(files), k=300) + list(files)
    assert volume.read_many(iter(wanted)) == [files[path] for path in wanted]
    assert volume.read_many([]) == []
    with pytest.raises(FileNotFoundError, match="/data/missing"):
        volume.read_many([*wanted, "/data/missing"])
    with pytest.raises(nvstore.InvalidArgument):
        volume.read_many("/data/0")


def test_clients_that_load_one_file_spread_over_its_copies(cluster, volume, monkeypatch):
    volume.write("/one-extent", bytes(4 * MIB))
    call, asked = Devices.call, set()

    def spy(devices, device, *arguments, **options):
        asked.add(device)
        return call(devices, device, *arguments, **options)

    monkeypatch.setattr(Devices, "call", spy)
    for _ in range(30):
        with nvstore.connect(cluster.path) as client:
            client.volume(volume.name).read_into("/one-extent", bytearray(4 * MIB))
    assert len(asked) == 2


def test_ranges_are_written_shared_and_read(volume):
    data = random.Random(0).randbytes(9 * MIB)
    volume.write("/source", data)
    with volume.open("/source") as source, volume.open("/target", "w+b") as target:
        target.lend_ranges([(0, b"head"), (6 * MIB + 4, b"tail")])
        target.copy_ranges(source, [(3, 4, 6 * MIB)])
        first, last = bytearray(5 * MIB), bytearray(b"?" * 10)
        assert target.read_ranges([(1, first), (6 * MIB + 4, last)]) == len(first) + 4
        assert (first, last) == (b"ead" + data[3 : 5 * MIB], b"tail??????")
        with pytest.raises(nvstore.InvalidArgument, match="past the end"):
            target.copy_ranges(source, [(9 * MIB - 1, 0, 2)])
        with pytest.raises(nvstore.InvalidArgument, match="negative"):
            target.lend_ranges([(-1, b"x")])


def test_ranges_are_not_shared_between_volumes(cluster, volume):
    volume.write("/a", b"data")
    with volume.open("/a") as source, cluster.new_volume().open("/b", "wb") as target:
        with pytest.raises(nvstore.Error) as caught:
            target.copy_ranges(source, [(0, 0, 4)])
        assert caught.value.errno == errno.EXDEV


def test_a_held_directory_is_the_same_one_after_a_rename(volume):
    volume.write("/a/file", b"first")
    with volume.open_directory("/a") as held:
        volume.rename("/a", "/b")
        volume.write("/a/file", b"second")
        assert (held.listdir(), held.read("file")) == (["file"], b"first")
    with pytest.raises(nvstore.InvalidArgument, match="closed"):
        held.read("file")
    with pytest.raises(NotADirectoryError):
        volume.open_directory("/a/file")


@pytest.mark.parametrize("call", ["read_into", "write"])
def test_an_error_keeps_no_view_of_the_buffer(volume, call):
    volume.makedirs("/directory")
    with pytest.raises(IsADirectoryError), mmap.mmap(-1, 8 * MIB) as mapped:
        getattr(volume, call)("/directory", mapped)


def test_a_replacement_has_the_mode_it_is_given(volume):
    volume.write("/key", b"old")
    with volume.replacing("/key", mode=0o600) as file:
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert stat.S_IMODE(volume.stat("/key").st_mode) == 0o600
