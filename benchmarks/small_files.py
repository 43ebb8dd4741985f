"""Files of 4 KiB in one directory, from one process: created, read cold, and listed."""

import os
import random
import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import Bench, Figures, Row, seconds
from benchmarks.moosefs import moosefs

FILES = 20_000

_FILE_BYTES = 4096
_MEASURES = {
    "create": "Create",
    "read": "Cold read, in order",
    "shuffled": "Cold read, shuffled",
    "list": "Cold `ls -l`",
}


def run(bench: Bench) -> list[Row]:
    found = bench.alternate(
        nvstore=lambda: _on_nvstore(bench, FILES), moosefs=lambda: _on_moosefs(bench, FILES)
    )
    ours, theirs = found.values()
    return [
        Row(f"{title}, {FILES:,} files", "files/s", ours[key], "MooseFS", theirs[key])
        for key, title in _MEASURES.items()
    ]


def run_growth(bench: Bench) -> list[Row]:
    found = bench.alternate(
        few=lambda: _on_nvstore(bench, FILES), many=lambda: _on_nvstore(bench, 10 * FILES)
    )
    return [
        Row(
            f"{title}, {10 * FILES:,} files",
            "µs a file",
            1e6 / found["many"][key],
            f"{FILES:,} files",
            1e6 / found["few"][key],
        )
        for key, title in _MEASURES.items()
    ]


def _on_nvstore(bench: Bench, count: int) -> Figures:
    with bench.cluster(size="2G") as cluster:
        volume = cluster.new_volume(copies=2)
        return _measure(lambda: cluster.mount(volume), count)


def _on_moosefs(bench: Bench, count: int) -> Figures:
    with moosefs(bench, copies=2, mounts=len(_MEASURES)) as mounts:
        return _measure(iter(mounts).__next__, count)


def _measure(new_mount: Callable[[], Path], count: int) -> Figures:
    """Each measure has a mount of its own, which has never seen the files."""
    in_order = list(range(count))
    shuffled = random.Random(0).sample(in_order, count)
    works: dict[str, Callable[[Path], object]] = {
        "create": lambda directory: _create(directory, in_order),
        "read": lambda directory: _read(directory, in_order),
        "shuffled": lambda directory: _read(directory, shuffled),
        "list": lambda directory: _list(directory, count),
    }
    figures = {}
    for key, work in works.items():
        directory = new_mount() / "files"
        figures[key] = count / seconds(lambda: work(directory))  # noqa: B023 - called at once
    return figures


def _contents(number: int) -> bytes:
    return number.to_bytes(8) * (_FILE_BYTES // 8)


def _create(directory: Path, numbers: list[int]) -> None:
    directory.mkdir()
    for number in numbers:
        with open(f"{directory}/{number:07}", "wb") as file:
            file.write(_contents(number))


def _read(directory: Path, numbers: list[int]) -> None:
    for number in numbers:
        with open(f"{directory}/{number:07}", "rb") as file:
            assert file.read() == _contents(number)


def _list(directory: Path, count: int) -> None:
    listing = subprocess.check_output(["ls", "-l", directory], env=os.environ | {"LC_ALL": "C"})
    assert listing.count(b"\n") == count + 1
