"""`nvstored format`."""

import contextlib
import errno
import hashlib
import json
import os
import struct
from pathlib import Path

import pytest

from nvstore.base.system import System
from nvstore.base.units import MIB
from nvstore_daemon.main import main
from nvstore_daemon.storage import signatures
from nvstore_daemon.storage.disk import DirectDisk
from nvstore_daemon.storage.index import read_superblock
from nvstore_daemon.storage.provision import format_device
from tests.daemon.storage.rig import CLUSTER_ID

SIZE_BYTES = 32 * MIB


@pytest.fixture
def image(tmp_path):
    path = tmp_path / "a device.img"
    with path.open("wb") as file:
        file.truncate(SIZE_BYTES)
    return path


@pytest.fixture
def run_format(cluster_file, capsys):
    def run(path, *options, refusal=None):
        status = main(["format", str(path), "--cluster", str(cluster_file), "--json", *options])
        output, errors = capsys.readouterr()
        if refusal is None:
            assert (status, errors) == (0, "")
            return json.loads(output)
        assert (status, output, errors.count("\n")) == (1, "", 1)
        assert refusal in errors
        return None

    return run


def digest(path):
    return hashlib.sha1(Path(path).read_bytes()).digest()


def write_at(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def test_size_makes_a_private_preallocated_file(tmp_path, run_format):
    path = tmp_path / "new.img"
    report = run_format(path, "--size", "64M")
    with contextlib.closing(DirectDisk(path)) as disk:
        assert report["id"] == f"{read_superblock(disk, CLUSTER_ID)[0].device:016x}"
    assert report["path"] == str(path)
    assert 52 * MIB < report["capacity_bytes"] < 64 * MIB
    status = path.stat()
    assert status.st_blocks * 512 >= status.st_size == 64 * MIB
    assert status.st_mode & 0o777 == 0o600


def test_a_file_of_zeros_needs_no_force(image, run_format):
    write_at(image, 5 * MIB, bytes(MIB))
    run_format(image)


def make_partition_table(path, _):
    write_at(path, 446, struct.pack("<B3xB3xII48x", 0, 0x83, 2048, 4096) + b"\x55\xaa")


OCCUPANTS = {
    "file system of type ext4": lambda path, tool: tool("mkfs.ext4", "-q", path),
    "signature of type swap": lambda path, tool: tool("mkswap", path),
    "partition table": make_partition_table,
    "another cluster's": lambda path, _: format_device(Path(path), bytes(16), System()),
    "of this cluster": lambda path, _: format_device(Path(path), CLUSTER_ID, System()),
}


@pytest.mark.parametrize("kind", ["file", "loop"])
@pytest.mark.parametrize("occupant", OCCUPANTS)
def test_what_a_device_holds_is_erased_only_by_force(
    occupant, kind, image, run_format, system_tool, attach_loop
):
    path = attach_loop(image) if kind == "loop" else image
    OCCUPANTS[occupant](path, system_tool)
    before = digest(path)
    run_format(path, refusal=occupant)
    assert digest(path) == before
    run_format(path, "--force")
    assert system_tool("blkid", "--probe", path, check=False) == ""


def test_a_file_with_data_anywhere_is_refused(image, run_format):
    write_at(image, 17 * MIB + 5, b"thesis")
    run_format(image, "--size", "64M", refusal="holds other data")
    assert image.stat().st_size == SIZE_BYTES


def test_without_blkid_a_device_must_be_blank_or_forced(
    image, run_format, system_tool, attach_loop, monkeypatch
):
    device = attach_loop(image)
    system_tool("mkfs.ext4", "-q", device)
    with monkeypatch.context() as patch:
        patch.setattr(signatures.shutil, "which", lambda *_, **__: None)
        run_format(device, refusal="only blkid could identify")
        run_format(device, "--force")
    assert system_tool("blkid", "--probe", device, check=False) == ""


def test_a_mounted_device_and_its_file_are_refused_even_by_force(
    image, tmp_path, run_format, system_tool, attach_loop
):
    device = attach_loop(image)
    system_tool("mkfs.ext4", "-q", device)
    (tmp_path / "mount").mkdir()
    system_tool("mount", device, tmp_path / "mount")
    try:
        run_format(device, "--force", refusal="mounted or in use")
        run_format(image, "--force", refusal=f"in use by {device}")
    finally:
        system_tool("umount", tmp_path / "mount")


def test_a_served_file_is_refused_even_through_a_loop_device(image, run_format, attach_loop):
    with contextlib.closing(DirectDisk(image)):
        run_format(image, "--force", refusal="in use")
        run_format(attach_loop(image), "--force", refusal="in use")


def test_a_file_that_a_program_has_open_is_refused(image, run_format):
    with image.open("rb"):
        run_format(image, "--force", refusal="in use by another program")


def test_a_block_device_takes_no_size(image, run_format, attach_loop):
    run_format(attach_loop(image), "--size", "32M", refusal="leave out --size")


@pytest.mark.parametrize(
    ("name", "options", "refusal"),
    [
        ("new.img", [], "pass --size"),
        ("new.img", ["--size", "1M"], "needs at least 32 MiB"),
        ("new.img", ["--size", "0"], "needs at least 32 MiB"),
        ("new.img", ["--size", "1E"], "pass a smaller --size"),
        ("absent/new.img", ["--size", "32M"], "No such file or directory"),
        (".", [], "neither a block device nor a regular file"),
    ],
)
def test_a_refused_format_leaves_no_file(name, options, refusal, tmp_path, run_format):
    run_format(tmp_path / name, *options, refusal=refusal)
    assert os.listdir(tmp_path) == ["cluster.toml"]


def test_a_format_that_fails_halfway_leaves_no_file(tmp_path, run_format, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(DirectDisk, "flush", fail)
    run_format(tmp_path / "new.img", "--size", "32M", refusal="Input/output error")
    assert os.listdir(tmp_path) == ["cluster.toml"]
