import json
import os
import re
import subprocess

import pytest

from nvstore.base.errors import Corrupt, Error, InvalidArgument, NotADirectory, Unsupported
from nvstore.base.units import GIB
from nvstore_client.objects import transfer
from nvstore_client.objects.entries import ObjectEntry
from nvstore_client.objects.prefixes import part_bytes
from nvstore_client.objects.urls import parse_url
from tests.objects.rig import LARGE, contents, fill

ODD = "a b+%41#?ü\\*"
FILES = {"empty": b"", ODD: b"odd", "d/e/small": b"small", "d/two": LARGE[: 2 << 20], "big": LARGE}


def test_a_tree_goes_through_a_bucket_and_a_volume_unchanged(cli, run, bucket, volume, tmp_path):
    source = fill(tmp_path / "source", FILES)
    report = json.loads(cli("cp", "-r", "--json", source, f"{bucket}/in"))
    assert (report["files"], report["size_bytes"]) == (5, sum(map(len, FILES.values())))
    assert bucket.contents("in/") == FILES

    run("cp", "-r", "--verify", f"{bucket}/in", f"{volume.name}:/data/set")
    assert {name: volume.read(f"/data/set/{name}") for name in FILES} == FILES
    run("cp", "-r", "--verify", f"{volume.name}:/data/set", f"{bucket}/out/")
    run("cp", "-r", f"{bucket}/out/set", f"{bucket}/again")
    run("cp", "-r", f"{bucket}/again", tmp_path / "back")
    assert contents(tmp_path / "back") == FILES


def test_the_words_alone_say_where_a_copy_goes(run, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, {"d/f": b"1", "g": b"2"}))
    for words in ("-r d {}/named", "-r d {}/named", "-r d {}/into/", "-r d/. g {}/two", "g {}"):
        run("cp", *words.format(bucket).split())
    assert bucket.names() == ["g", "into/d/f", "named/f", "two/f", "two/g"]

    monkeypatch.chdir(fill(tmp_path / "d", {}))
    for words in ("-r {}/named .", "-r {}/two x", "-r {}/two x", "{}/g named", "{}/g new/name"):
        run("cp", *words.format(bucket).split())
    assert set(contents(".")) == {"f", "named/f", "named/g", "x/f", "x/g", "new/name"}


def test_a_second_run_moves_only_what_changed(run, proxy, bucket, volume, tmp_path):
    source = fill(tmp_path, {"same": b"same", "changes": b"old", "large": LARGE[: 2 << 20]})
    up, down = (source, f"{bucket}/p"), (f"{bucket}/p", f"{volume.name}:/p")
    run("cp", "-r", *up)
    run("cp", "-r", *down)
    before = (source / "changes").stat()
    fill(source, {"changes": b"new", "added": b"added"})
    os.utime(source / "changes", ns=(before.st_atime_ns, before.st_mtime_ns))
    proxy.requests.clear()

    assert run("cp", "-r", *up)["unchanged_files"] == 2
    assert proxy.moved("PUT") == {"p/changes", "p/added"}
    # Both versions are of one size, and here of one second too.
    listed = bucket.client.list_objects_v2(Bucket=bucket.name, Prefix="p/changes")["Contents"][0]
    second_ns = int(listed["LastModified"].timestamp()) * 10**9
    stale_ns = second_ns + volume.stat("/p/changes").st_mtime_ns % 10**9
    volume.utime("/p/changes", ns=(stale_ns, stale_ns))
    run("cp", "-r", *down)
    assert proxy.moved("GET") == {"p/changes", "p/added"}
    assert volume.read("/p/changes") == b"new"
    assert run("cp", "-r", *reversed(down))["unchanged_files"] == 4


def test_update_trusts_sizes_and_times_both_ways(run, bucket, tmp_path):
    source = fill(tmp_path / "source", {"f": b"data"})
    run("cp", "-r", source, f"{bucket}/p")
    subprocess.run(["cp", "-a", source, twin := tmp_path / "twin"], check=True)

    assert run("cp", "-ru", twin, f"{bucket}/p")["unchanged_files"] == 1
    assert run("cp", "-ru", f"{bucket}/p", twin)["unchanged_files"] == 1
    os.utime(twin / "f", (5, 5))
    assert run("cp", "-ru", twin, f"{bucket}/p")["unchanged_files"] == 0
    assert run("cp", "-ru", f"{bucket}/p", source)["unchanged_files"] == 0


def test_verify_mends_a_damaged_copy_and_catches_a_damaged_reply(run, proxy, bucket, tmp_path):
    bucket["p/f"] = b"right"
    run("cp", "-r", f"{bucket}/p", tmp_path)
    status = (tmp_path / "f").stat()
    fill(tmp_path, {"f": b"wrong"})
    os.utime(tmp_path / "f", ns=(status.st_atime_ns, status.st_mtime_ns))
    run("cp", "-r", "--verify", f"{bucket}/p", tmp_path)
    assert contents(tmp_path) == {"f": b"right"}

    faults = iter([bytes.upper])
    proxy.fault = lambda request: next(faults, None) if request.method == "GET" else None
    with pytest.raises(Corrupt, match="differed from its source"):
        run("cp", "--verify", f"{bucket}/p/f", tmp_path / "g")
    assert not (tmp_path / "g").exists()


def test_a_listing_of_many_pages_and_windows_is_copied_whole(
    run, proxy, bucket, volume, monkeypatch
):
    files = {f"{number % 3}/{number}": b"%d" % number for number in range(20)}
    for name, data in files.items():
        bucket[name] = data
    monkeypatch.setattr(transfer, "_WINDOW_ENTRIES", 8)
    monkeypatch.setattr("nvstore_client.objects.s3.PAGE_KEYS", 3)

    assert run("cp", "-r", bucket, f"{volume.name}:/")["files"] == 20
    assert {name: volume.read(name) for name in files} == files
    assert sum("continuation-token" in request.query for request in proxy.requests) == 6


def test_keys_that_are_no_safe_path_are_named_and_left_out(cli, proxy, bucket, tmp_path):
    """The server refuses such keys, so the proxy renames others in its listing."""
    renamed = {
        "k0": "../outside",
        "k1": "/absolute",
        "k2": "a",
        "k3": "a.txt",
        "k4": "a/b",
        "k5": "b//c",
        "k6": "c/../../outside",
        "k7": "escape%1B",
        "k8": "f/.nvstore-control",
        "k9": "x" * 256,
    }
    for name in (*renamed, "a.txt", "a/b", "z"):
        bucket[f"p/{name}"] = b"data"
    bucket["p/zfolder/"] = b""

    def rename(listing):
        listing = re.sub(rb"<Contents><Key>p/a.*?</Contents>", b"", listing)
        return re.sub(rb"(?<=<Key>p/)k\d", lambda key: renamed[key[0].decode()].encode(), listing)

    proxy.fault = lambda request: rename if request.is_listing else None
    command = cli.start("cp", "-r", f"{bucket}/p", tmp_path / "a/b")
    *lines, last = command.communicate()[1].splitlines()

    assert command.returncode == 1
    assert contents(tmp_path) == dict.fromkeys(("a/b/a.txt", "a/b/a/b", "a/b/z"), b"data")
    assert (tmp_path / "a/b/zfolder").is_dir()
    named = {line.removeprefix(f"nvstore: left out {bucket}/p/").split(": ")[0] for line in lines}
    assert named == {*renamed.values(), "escape\\x1b"} - {"a.txt", "a/b", "escape%1B"}
    assert "all but the 8 files" in last


def test_a_link_in_the_destination_is_not_followed(run, bucket, tmp_path):
    bucket["p/d/f"] = bucket["p/g"] = b"new"
    outside = fill(tmp_path / "outside", {"f": b"old"})
    (top := tmp_path / "top").mkdir()
    (top / "d").symlink_to(outside)
    (top / "g").symlink_to(outside / "f")
    with pytest.raises(NotADirectory):
        run("cp", "-r", f"{bucket}/p", top)
    (top / "d").unlink()
    run("cp", "-r", f"{bucket}/p", top)
    assert (contents(outside), contents(top)) == ({"f": b"old"}, {"d/f": b"new", "g": b"new"})


def test_what_cannot_be_an_object_is_named_and_left_out(run, bucket, tmp_path, capsys):
    fill(tmp_path, {"fine": b"1", "line\nbreak": b"2", os.fsdecode(b"\xff"): b"3"})
    (tmp_path / "link").symlink_to("fine")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Unsupported, match="all but the 4 files"):
        run("cp", "-r", tmp_path, f"{bucket}/p")
    assert bucket.names("p/") == ["fine"]
    assert capsys.readouterr().err.count("left out") == 4


def test_pipes_are_read_and_written(cli, bucket, tmp_path):
    fill(tmp_path, {"in": LARGE, "out": b"before"})
    with subprocess.Popen(["cat", tmp_path / "in"], stdout=subprocess.PIPE) as cat:
        cli("cp", "--verify", "/dev/stdin", f"{bucket}/k", stdin=cat.stdout)
    assert "gave nothing" in cli.fails("cp", "/dev/stdin", f"{bucket}/k", stdin=subprocess.PIPE)
    with open(tmp_path / "out", "ab") as out:
        cli("cp", f"{bucket}/k", "/dev/stdout", stdout=out)
    assert (tmp_path / "out").read_bytes() == b"before" + LARGE


def test_a_mistake_is_refused_before_anything_is_copied(run, bucket, tmp_path):
    bucket["d/f"] = b"data"
    for words, cause in [
        ("{b}/d {t}", "pass -r"),
        ("-r {b}/d {b}/none {t}", "no such object"),
        ("-r {b}/d {b}/d/inner", "into itself"),
        ("{b}/d/f {b}/d/f {t}", "would both be"),
    ]:
        with pytest.raises(Error, match=cause):
            run("cp", *words.format(b=bucket, t=tmp_path).split())
    assert (contents(tmp_path), bucket.names()) == ({}, ["d/f"])


@pytest.mark.parametrize("url", ["s3://", "s3://b//k", "s3://b/../k", "s3://key:hunter2@b/k"])
def test_a_bad_url_is_refused_and_its_password_not_repeated(url):
    with pytest.raises(InvalidArgument) as raised:
        parse_url(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("size_bytes", [1, 80_000 << 20, (80_000 << 20) + 1, 700 * GIB, 5120 * GIB])
def test_no_file_has_more_parts_than_a_store_takes(size_bytes):
    size = part_bytes(ObjectEntry("", 0o100644, size_bytes))
    assert size_bytes <= 10_000 * size < size_bytes + 80 * GIB
