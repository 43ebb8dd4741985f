"""The kernel keeps what it is told, and yet every change is seen by the next call."""

import contextlib
import itertools
import mmap
import multiprocessing
import os
import re
import signal
import time
from pathlib import Path

import pytest

from nvstore.base.units import KIB
from nvstore_client.fuse.kernel import Opcode
from nvstore_client.fuse.kernel_cache import MARGIN_S
from nvstore_client.fuse.reports import PID_XATTR
from tests.client.fuse import calls
from tests.client.fuse.calls import DirectoryStream, noise, opened, outcome
from tests.rig import eventually, stopped

_RECORDING = """
import os
from nvstore_client.fuse.channel import KernelChannel

log = os.open({log!r}, os.O_WRONLY | os.O_APPEND)

def answer(self, *arguments, answer=KernelChannel._answer_here):
    os.write(log, self.buffer[4:5])
    return answer(self, *arguments)

KernelChannel._answer_here = answer
"""
_PAUSING = """
import os, signal
from nvstore_client.fuse.channel import KernelChannel
from nvstore_client.fuse.nodes import KernelNodes

def pause_once(name, paused=set()):
    if name not in paused:
        paused.add(name)
        os.kill(os.getpid(), signal.SIGSTOP)

def entry_out(self, attr, name_ns=0, *more, entry_out=KernelNodes.entry_out, **keywords):
    global sending
    if attr.is_file and name_ns and attr.size == 1:
        pause_once("packing")
    sending = attr.is_file and name_ns and attr.size == 2
    return entry_out(self, attr, name_ns, *more, **keywords)

def reply(self, *arguments, reply=KernelChannel.reply):
    if sending:
        pause_once("sending")
    reply(self, *arguments)

sending, KernelNodes.entry_out, KernelChannel.reply = False, entry_out, reply
"""
_SLOW_CALLER = """
import os
from nvstore_client.fuse import kernel
from nvstore_client.fuse.channel import KernelChannel

held = {{}}

def reply(self, unique, body, error=0, reply=KernelChannel.reply):
    if len(body) == kernel.ENTRY_OUT.size + kernel.ATTR.size and self.caller().node != 1:
        node, _, seconds, _, nanoseconds, _ = kernel.ENTRY_OUT.unpack_from(body)
        if node and node not in held and (seconds or nanoseconds):
            held[node] = lambda: reply(self, unique, body)
            open({flag!r}, "w").close()
            return
    reply(self, unique, body, error)

def expire(self, node, expire=KernelChannel.expire_attributes):
    known = expire(self, node)
    if send := held.get(node):
        held[node] = None
        send()
    return known

KernelChannel.reply, KernelChannel.expire_attributes = reply, expire
"""
_CUT_OFF = """
import os, trio
from nvstore.rpc.client import Channel

async def await_network():
    while os.path.exists({flag!r}):
        await trio.sleep(0.05)

async def call(self, *arguments, call=Channel.call, **keywords):
    await await_network()
    reply = await call(self, *arguments, **keywords)
    await await_network()
    return reply

Channel.call = call
"""
_NEVER_BUSY = """
from nvstore_client.fuse import kernel_cache

kernel_cache._BUSY_S = 0
"""
_STUCK_MKDIR = """
import trio
from nvstore_client.fuse.names import NameOperations

async def make(self, *arguments, **keywords):
    await trio.sleep_forever()

NameOperations._make = make
"""


def server_of(mount):
    return int(os.getxattr(mount, PID_XATTR))


def is_stopped(pid):
    return "State:\tT" in Path(f"/proc/{pid}/status").read_text()


def look(directory, reads=True):
    names = sorted(os.listdir(directory))
    sizes = [outcome(lambda name=name: os.stat(directory / name).st_size) for name in "abc"]
    return names, sizes, reads and (directory / "a").read_bytes()


def test_repeated_calls_are_answered_by_the_kernel(volume, mount_altered, tmp_path_factory):
    (log := tmp_path_factory.mktemp("requests") / "opcodes").touch()
    volume.write("/d/a", b"one")
    volume.write("/d/b", b"three")

    def asks_nothing_but_to_open_and_close():
        look(root / "d", reads=False)  # A read makes the kernel ask for the access time.
        log.write_bytes(b"")
        assert look(root / "d", reads=False) == (["a", "b"], [3, 5, "ENOENT"], False)
        asked = {Opcode.LOOKUP, Opcode.GETATTR, Opcode.READDIRPLUS}
        return Opcode.OPENDIR in log.read_bytes() and asked.isdisjoint(log.read_bytes())

    with mount_altered(_RECORDING.format(log=str(log))) as root:
        eventually(asks_nothing_but_to_open_and_close)
        if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 6):
            for _ in range(4):
                log.write_bytes(b"")
                assert (root / "d/a").read_bytes() == b"one"
                assert Opcode.READ in log.read_bytes()  # From pages, it could mix two versions.


def test_every_kind_of_change_is_seen_by_the_next_call(pair):
    def replace(directory):
        (directory / "new").write_bytes(b"replaced")
        (directory / "new").rename(directory / "a")

    changes = [
        replace,
        lambda directory: (directory / "b").unlink(),
        lambda directory: (directory / "c").mkdir(),
        lambda directory: (directory / "b").rename(directory / "c"),
        lambda directory: calls.rename(directory / "a", directory / "b", calls.EXCHANGE),
        lambda directory: (directory / "a").write_bytes(b"two"),
        lambda directory: os.truncate(directory / "b", 1),
    ]
    for number, (change, by) in enumerate(itertools.product(changes, (0, 1))):
        both = [root / str(number) for root in pair]
        both[0].mkdir()
        (both[0] / "a").write_bytes(b"one")
        (both[0] / "b").write_bytes(b"three")
        before, *_ = [look(both[1]) for _ in range(3)]
        change(both[by])
        assert before != look(both[1]) == look(both[0])


def test_readers_that_never_rest_see_each_change_once_it_has_returned(volume, mount_altered, spawn):
    done, last = multiprocessing.Value("i", 0, lock=False), 60

    def watch(sees):
        while (version := done.value) < last:
            assert sees(version), version

    def is_listed(version):
        return max(int(name) for name in os.listdir(root / "d") if name.isdigit()) >= version

    checks = [
        lambda version: os.stat(root / "d/replaced").st_size >= version,
        lambda version: [(root / f"d/{version + ahead}").exists() for ahead in (1, 0)][1],
        lambda version: not (root / f"d/gone{version}").exists(),
        is_listed,
    ]
    volume.write_many((f"/d/gone{version + 1}", b"") for version in range(last))
    volume.write_many({"/d/replaced": b"", "/d/0": b""})
    with mount_altered(_NEVER_BUSY) as root:
        watchers = [spawn(watch, sees) for sees in checks]
        try:
            for version in range(1, last + 1):
                volume.write_many({"/d/replaced": bytes(version), f"/d/{version}": b""})
                volume.remove(f"/d/gone{version}")
                done.value = version
        finally:
            done.value = last
        for watcher in watchers:
            watcher.result()


def test_stopped_mount_answers_nothing_that_has_changed(volume, mount_volume, spawn):
    volume.write("/d/a", b"one")
    volume.write("/d/b", b"three")
    root = mount_volume()

    def look_again(call):
        with opened(root / "d/a", os.O_PATH) as fd:
            yield
            yield call(fd)
            yield call(fd)

    children = [
        spawn(look_again, lambda fd: os.fstat(fd).st_size),
        spawn(look_again, lambda fd: (root / "d/b").exists()),
        spawn(look_again, lambda fd: (root / "d/c").exists()),
    ]
    for child in children:
        child.result()
    assert [child.resume().result() for child in children] == [3, True, False]
    with stopped(server_of(root)):
        volume.rename("/d/b", "/d/c")
        with volume.open("/d/a", "ab") as file:
            file.write(b"more")
        assert [child.resume().is_waiting(0.1) for child in children] == [True] * 3
    assert [child.result() for child in children] == [7, False, True]


def test_mount_that_is_cut_off_answers_nothing_that_has_changed(
    volume, mount_altered, spawn, tmp_path_factory
):
    cut = tmp_path_factory.mktemp("network") / "cut"
    volume.write("/d/a", b"one")
    volume.write("/d/b", b"three")

    def look_again(call):
        with opened(root / "d/a", os.O_RDONLY) as fd:
            yield [call(fd) for _ in range(3)][-1]
            found = call(fd)
        yield found

    with mount_altered(_CUT_OFF.format(flag=str(cut))) as root:
        children = [
            spawn(look_again, lambda fd: os.pread(fd, 9, 0)),
            spawn(look_again, lambda fd: (root / "d/b").exists()),
            spawn(look_again, lambda fd: sorted(os.listdir(root / "d"))),
        ]
        assert [child.result() for child in children] == [b"one", True, ["a", "b"]]
        cut.touch()
        try:
            volume.rename("/d/b", "/d/c")
            with volume.open("/d/a", "r+b") as file:
                file.write(b"two")
            assert [child.resume().is_waiting(0.1) for child in children] == [True] * 3
        finally:
            cut.unlink()
        assert [child.result() for child in children] == [b"two", False, ["a", "c"]]


def test_pause_before_a_reply_does_not_lengthen_its_time(volume, mount_altered, spawn):
    def look_until_renamed(directory, renamed):
        while not renamed.is_set():
            (directory / "f").exists()
        return [(directory / name).exists() for name in "fg"]

    with mount_altered(_PAUSING) as root:
        server = server_of(root)
        for size, moment in enumerate(("packing", "sending"), 1):
            volume.write(f"/{moment}/f", bytes(size))
            child = spawn(look_until_renamed, root / moment, renamed := multiprocessing.Event())
            try:
                eventually(lambda: is_stopped(server))
                volume.rename(f"/{moment}/f", f"/{moment}/g")
                renamed.set()
            finally:
                os.kill(server, signal.SIGCONT)
            assert child.result() == [False, True]


def test_recall_reaches_an_inode_that_the_kernel_is_about_to_make(
    volume, mount_altered, spawn, tmp_path_factory
):
    numbers, held = itertools.count(), tmp_path_factory.mktemp("replies") / "held"

    def sees_the_change():
        path = f"{next(numbers)}/f"  # Names get no time in a directory that has just changed.
        volume.write(path, b"one")
        child = spawn(os.stat, root / path)
        eventually(lambda: held.exists() or not child.is_waiting(0))
        if not held.exists():
            return False
        held.unlink()
        with volume.open(path, "ab") as file:
            file.write(b"more")
        child.result()
        return os.stat(root / path).st_size == 7

    with mount_altered(_SLOW_CALLER.format(flag=str(held))) as root:
        eventually(sees_the_change)


def test_mount_that_waits_in_a_directory_holds_up_no_other(
    volume, mount_altered, mount_volume, spawn
):
    """As when both create in it, and each change waits for the other mount's acknowledgement."""
    other, numbers = mount_volume(), itertools.count()

    def is_not_waited_out():
        volume.write(f"/{(name := str(next(numbers)))}/f", b"")
        assert not (root / name / "new").exists()
        stuck = spawn(os.mkdir, root / name / "own")
        try:
            assert stuck.is_waiting(0.1)
            started = time.monotonic()
            (other / name / "new").mkdir()
            took_s = time.monotonic() - started
        finally:
            stuck.kill()
        assert (root / name / "new").is_dir()
        return took_s < MARGIN_S / 2

    with mount_altered(_STUCK_MKDIR) as root:
        eventually(is_not_waited_out, within_s=60)


def test_change_in_a_directory_leaves_its_other_names_in_place(pair, spawn):
    a, b = pair

    def work_in(name, prepare):
        prepare()
        os.chdir(b / name / "here")
        with opened(b / name / "file") as fd:
            (a / name / "new").touch()
            assert (b / name / "new").exists()
            return os.getcwd(), os.readlink(f"/proc/self/fd/{fd}")

    ways = {
        "found": lambda: (a / "found/here").mkdir(),
        "made": lambda: (b / "made/here").mkdir(),
        "moved": lambda: (b / "moved/old").rename(b / "moved/here"),
    }
    for name in ways:
        (a / name / "old").mkdir(parents=True)
    for name, prepare in ways.items():
        expected = (str(b / name / "here"), str(b / name / "file"))
        assert spawn(work_in, name, prepare).result() == expected


def test_name_that_this_node_moved_is_recalled_at_its_new_place(pair):
    a, b = pair
    for name in ("from", "to"):
        (a / name).mkdir()
    (a / "from/f").touch()
    (b / "from/f").rename(b / "to/g")
    (a / "to/g").unlink()
    assert not (b / "to/g").exists()


@pytest.mark.parametrize("by", [0, 1], ids=["another node", "this node"])
def test_kept_pages_give_way_though_size_and_time_are_the_same(pair, by):
    def rewrite(version):
        with opened(pair[by] / "f") as fd:
            os.write(fd, data := noise(40 * KIB, version))
            os.utime(fd, ns=(5, 5))
        return data

    def keep_pages():
        (pair[1] / "f").chmod(0o755)
        for _ in range(3):
            with (
                opened(pair[1] / "f", os.O_RDONLY) as fd,
                mmap.mmap(fd, 0, prot=mmap.PROT_READ) as view,
            ):
                assert view[:] == os.pread(fd, 99 * KIB, 0)

    rewrite(0)
    keep_pages()
    with opened(pair[1] / "f", os.O_RDONLY) as fd:
        for version in (1, 2):
            data = rewrite(version)
            os.listdir(pair[1])
            assert os.pread(fd, 99 * KIB, 0) == data
    (pair[0] / "f").unlink()
    rewrite(3)
    keep_pages()
    data = rewrite(4)
    with opened(pair[1] / "f", os.O_RDONLY) as fd, mmap.mmap(fd, 0, prot=mmap.PROT_READ) as view:
        assert view[:] == data


def test_kept_listing_gives_way_though_the_time_is_the_same(pair):
    a, b = pair
    (a / "old").touch()
    os.utime(a, ns=(5, 5))
    with DirectoryStream(b) as stream:
        assert list(stream) == ["old"]
        (a / "old").rename(a / "new")
        os.utime(a, ns=(5, 5))
        stream.rewind()
        assert list(stream) == ["new"]
    (a / "new").rename(a / "newer")
    os.utime(a, ns=(5, 5))
    assert os.listdir(b) == ["newer"]


def test_reader_of_a_kept_listing_goes_on_where_it_was_after_a_change(volume, mount_volume):
    names = [f"{number:03}" + "x" * 250 for number in range(200)]
    volume.write_many((f"/d/{name}", b"") for name in names)
    directory = mount_volume() / "d"
    with contextlib.ExitStack() as stack:
        os.listdir(directory)
        slow, quick = (stack.enter_context(DirectoryStream(directory)) for _ in range(2))
        seen = [next(slow)]
        volume.remove(f"/d/{names[0]}")
        assert list(quick) == os.listdir(directory) == names[1:]
        assert seen + list(slow) == names
