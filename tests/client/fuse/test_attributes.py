"""Times, owners, modes and extended attributes, as the other node sees them."""

import os
import socket
import stat
import struct
import time

import pytest

from tests.client.fuse import calls
from tests.client.fuse.calls import acting_as, opened, outcome

CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


def through_descriptor(function, flags=os.O_RDWR):
    def call(root):
        with opened(root / "d/f", flags) as fd:
            function(fd)

    return call


# For each call, the paths whose ctime ("c") or both mtime and ctime ("mc") it changes.
TIMES = {
    "write": (through_descriptor(lambda fd: os.write(fd, b"x")), {"d/f": "mc"}),
    "empty write": (through_descriptor(lambda fd: os.write(fd, b"")), {}),
    "read": (through_descriptor(lambda fd: os.read(fd, 9)), {}),
    "O_TRUNC": (through_descriptor(int, os.O_WRONLY | os.O_TRUNC), {"d/f": "mc"}),
    "O_CREAT of an old file": (through_descriptor(int, os.O_CREAT), {}),
    "fallocate": (through_descriptor(lambda fd: os.posix_fallocate(fd, 0, 99)), {"d/f": "mc"}),
    "truncate": (lambda r: os.truncate(r / "d/f", 1), {"d/f": "mc"}),
    "chmod": (lambda r: os.chmod(r / "d/f", 0o600), {"d/f": "c"}),
    "chown": (lambda r: os.chown(r / "d/f", os.getuid(), -1), {"d/f": "c"}),
    "setxattr": (lambda r: os.setxattr(r / "d/f", "user.a", b""), {"d/f": "c"}),
    "touch": (lambda r: os.utime(r / "d/f"), {"d/f": "mc"}),
    "mkdir": (lambda r: os.mkdir(r / "d/new"), {"d": "mc"}),
    "symlink": (lambda r: os.symlink("f", r / "d/new"), {"d": "mc"}),
    "link": (lambda r: os.link(r / "d/f", r / "e/new"), {"d/f": "c", "e": "mc"}),
    "unlink": (lambda r: os.unlink(r / "e/twin"), {"d/f": "c", "e": "mc"}),
    "rename": (lambda r: os.rename(r / "e/twin", r / "d/new"), {"d/f": "c", "d": "mc", "e": "mc"}),
    "replace": (lambda r: os.rename(r / "e/g", r / "e/twin"), {"d/f": "c", "e": "mc"}),
    "rename onto a twin": (lambda r: os.rename(r / "d/f", r / "e/twin"), {}),
    "failed rmdir": (lambda r: outcome(os.rmdir, r / "d"), {}),
    "failed link": (lambda r: outcome(os.link, r / "d/f", r / "e/g"), {}),
}


@pytest.mark.parametrize("call", TIMES)
def test_call_changes_exactly_the_times_that_it_should(pair, call):
    a, b = pair
    (a / "d").mkdir()
    (a / "e").mkdir()
    (a / "d/f").write_text("data")
    (a / "e/g").touch()
    os.link(a / "d/f", a / "e/twin")
    before = {path: (b / path).stat() for path in (".", "d", "e", "d/f")}
    function, expected = TIMES[call]
    function(a)
    changed = {
        path: "m" * (new.st_mtime_ns > old.st_mtime_ns) + "c" * (new.st_ctime_ns > old.st_ctime_ns)
        for path, old in before.items()
        for new in [(b / path).stat()]
    }
    assert {path: times for path, times in changed.items() if times} == expected


def test_file_touched_after_another_was_written_is_newer(pair):
    a, b = pair
    (a / "stamp").touch()
    for _ in range(50):
        (a / "source").write_text("new")
        os.utime(a / "stamp")
        assert (b / "stamp").stat().st_mtime_ns >= (b / "source").stat().st_mtime_ns


@pytest.mark.parametrize("time_ns", [0, 1, -1_500_000_001, 2**31 * 10**9 + 7, 2**32 * 10**9 + 9])
def test_times_keep_their_nanoseconds(pair, time_ns):
    (pair[0] / "link").symlink_to("nowhere")
    os.utime(pair[0] / "link", ns=(time_ns + 1, time_ns), follow_symlinks=False)
    found = (pair[1] / "link").lstat()
    assert (found.st_atime_ns, found.st_mtime_ns) == (time_ns + 1, time_ns)


def test_time_out_of_range_is_clamped(pair):
    os.utime(pair[0], (-(2**40), 2**40))
    found = pair[1].stat()
    assert [time.gmtime(t).tm_year for t in (found.st_atime, found.st_mtime)] == [1677, 2262]


def test_special_files_keep_their_type_and_device(pair):
    calls.require_root()
    a, b = pair
    made = {
        "block": (stat.S_IFBLK | 0o640, os.makedev(4095, 1048575)),
        "character": (stat.S_IFCHR | 0o600, os.makedev(1, 3)),
        "fifo": (stat.S_IFIFO | 0o644, 0),
    }
    for name, (mode, device) in made.items():
        os.mknod(a / name, mode, device)
        assert ((b / name).stat().st_mode, (b / name).stat().st_rdev) == (mode, device)
    with opened(a / "fifo", os.O_RDWR) as fd:
        os.write(fd, b"through")
        assert os.read(fd, 9) == b"through"
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(str(a / "socket"))
        server.listen()
        client.connect(str(a / "socket"))
    assert (b / "socket").is_socket()


def test_change_of_mode_binds_the_other_node_at_once(pair):
    a, b = pair
    calls.require_root()
    (a / "f").write_text("secret")
    os.chown(a / "f", 1001, 2002)
    for mode, member, stranger in [(0o644, "secret", "secret"), (0o640, "secret", "EACCES")]:
        (a / "f").chmod(mode)
        with acting_as(1002, 2001, 2002):
            assert outcome((b / "f").read_text) == member
            assert outcome((b / "f").chmod, 0o666) == "EPERM"
        with acting_as(1002, 2001):
            assert outcome((b / "f").read_text) == stranger
    a.chmod(0o700)
    with acting_as(1001, 2002):
        assert outcome((b / "f").stat) == "EACCES"


def test_sticky_directory_keeps_users_from_each_others_files(pair):
    a, b = pair
    a.chmod(0o1777)
    with acting_as(1001, 2001):
        (a / "theirs").touch()
    with acting_as(1002, 2001):
        (b / "mine").touch()
        assert outcome(os.unlink, b / "theirs") == "EPERM"
        assert outcome(os.rename, b / "mine", b / "theirs") == "EPERM"
        assert outcome(os.rename, b / "theirs", b / "taken") == "EPERM"
        (b / "mine").unlink()


def test_set_group_id_directory_passes_on_its_group(pair):
    a, b = pair
    calls.require_root()
    os.chown(a, 0, 2002)
    a.chmod(0o2777)
    with acting_as(1001, 2001):
        (b / "d").mkdir()
        (b / "d/f").touch()
    found = [(s.st_uid, s.st_gid, s.st_mode & 0o7777) for s in map(os.stat, (a / "d", a / "d/f"))]
    assert found == [(1001, 2002, 0o2755), (1001, 2002, 0o644)]


@pytest.mark.parametrize(
    "change",
    [
        lambda fd: os.write(fd, b"x"),
        lambda fd: os.ftruncate(fd, 1),
        lambda fd: os.posix_fallocate(fd, 0, 99),
        lambda fd: os.fchown(fd, -1, 2002),
    ],
    ids=["write", "truncate", "fallocate", "chown"],
)
def test_changing_a_program_takes_its_privileges_away(pair, change):
    calls.require_root()
    a, b = pair
    (a / "f").write_text("program")
    os.chown(a / "f", 1001, 2001)
    os.setxattr(a / "f", "user.kept", b"")
    with opened(b / "f") as fd:
        (a / "f").chmod(0o6775)
        os.setxattr(a / "f", "security.capability", CAPABILITY)
        with acting_as(1001, 2001, 2002):
            change(fd)
    assert stat.S_IMODE((a / "f").stat().st_mode) == 0o775
    assert os.listxattr(a / "f") == ["user.kept"]


def test_privileges_given_after_the_last_write_stay(pair):
    calls.require_root()
    with opened(pair[0] / "f") as fd:
        os.write(fd, b"program")
        os.setxattr(fd, "security.capability", CAPABILITY)
    assert os.getxattr(pair[1] / "f", "security.capability") == CAPABILITY


def test_trusted_attributes_are_hidden_from_users(pair):
    calls.require_root()
    os.setxattr(pair[0], "trusted.a", b"1")
    os.setxattr(pair[0], b"user.\xff", b"\0\1")
    with acting_as(1001, 2001):
        assert os.listxattr(pair[1]) == ["user.\udcff"]
        assert os.getxattr(pair[1], b"user.\xff") == b"\0\1"
