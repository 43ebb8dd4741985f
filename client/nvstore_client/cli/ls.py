"""`nvstore ls`: a directory of a volume, with no mount."""

import os
import stat
from collections.abc import Sequence
from typing import Annotated

import typer

from nvstore.api.places import Place
from nvstore.api.tree import DirEntry
from nvstore_client.cli.options import Json
from nvstore_client.cli.output import format_time, print_json, say
from nvstore_client.cli.places import place_argument
from nvstore_client.copy.trees import CopyTree, Trees, stat_or_none

commands = typer.Typer()

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


@commands.command()
def ls(
    place: Annotated[Place, place_argument()],
    long: Annotated[
        bool, typer.Option("--long", "-l", help="Show modes, owners, sizes and times.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List a directory, hidden names included."""
    with Trees() as trees:
        entries = _entries(trees.of(place), place.path)
    if as_json:
        print_json([_as_record(entry) for entry in entries])
    elif long:
        _print_long(entries)
    else:
        for entry in entries:
            say(entry.name)


def _entries(tree: CopyTree, path: str) -> Sequence[DirEntry]:
    followed = stat_or_none(tree, path)
    if followed and stat.S_ISDIR(followed.st_mode):
        return sorted(tree.scandir(path), key=lambda entry: os.fsencode(entry.name))
    own = tree.lstat(path)
    target = tree.readlink(path) if stat.S_ISLNK(own.st_mode) else ""
    return [DirEntry(os.path.basename(path), own, target)]


def _as_record(entry: DirEntry) -> dict[str, object]:
    return {
        "name": entry.name,
        "type": _TYPES.get(stat.S_IFMT(entry.stat.st_mode), "special"),
        "size_bytes": entry.stat.st_size,
        "mode": stat.S_IMODE(entry.stat.st_mode),
        "uid": entry.stat.st_uid,
        "gid": entry.stat.st_gid,
        "mtime_ns": entry.stat.st_mtime_ns,
        "target": entry.target or None,
    }


def _print_long(entries: Sequence[DirEntry]) -> None:
    numbers = [(e.stat.st_nlink, e.stat.st_uid, e.stat.st_gid, e.stat.st_size) for e in entries]
    widths = [len(str(max(column))) for column in zip(*numbers, strict=True)]
    for entry, row in zip(entries, numbers, strict=True):
        aligned = " ".join(f"{number:{width}}" for number, width in zip(row, widths, strict=True))
        name = f"{entry.name} -> {entry.target}" if entry.target else entry.name
        modified = format_time(entry.stat.st_mtime_ns)
        say(f"{stat.filemode(entry.stat.st_mode)} {aligned} {modified} {name}")
