import os

from nvstore_daemon.storage.drives import identify


def test_a_file_on_a_partition_is_named_by_the_whole_drive(tmp_path):
    number = tmp_path.stat().st_dev
    drive = tmp_path / "devices/nvme0n1"
    for directory in (drive / "device", drive / "nvme0n1p2", tmp_path / "dev/block"):
        directory.mkdir(parents=True)
    (drive / "nvme0n1p2/partition").write_text("2\n")
    (drive / "device/model").write_text("Fast Drive 7      \n")
    (drive / "device/serial").write_text("  S123\x1b\n")
    link = tmp_path / f"dev/block/{os.major(number)}:{os.minor(number)}"
    link.symlink_to(drive / "nvme0n1p2")
    assert identify(tmp_path, tmp_path) == ("Fast Drive 7", "S123\\x1b")
    assert identify(tmp_path / "missing", tmp_path) == ("", "")
