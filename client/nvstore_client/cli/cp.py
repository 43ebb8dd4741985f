"""`nvstore cp`: between this host, volumes and object stores, in any direction, with no mount."""

import dataclasses
import os
import stat
import sys
import time
from functools import partial
from typing import Annotated, Any

import typer

from nvstore.api.places import Place
from nvstore.base.errors import InvalidArgument, IsADirectory, NotADirectory, Unsupported
from nvstore.protocol.blocks import DISK_NAME
from nvstore_client.cli.options import Json, Yes
from nvstore_client.cli.output import complain, confirm, counted, print_json
from nvstore_client.cli.places import place_or_url_argument
from nvstore_client.copy import disks
from nvstore_client.copy.engine import Copier, is_stream
from nvstore_client.copy.items import last_name, named_item, naming
from nvstore_client.copy.links import descriptor_behind, followed
from nvstore_client.copy.trees import LocalTree, Trees, stat_or_none
from nvstore_client.objects.urls import Url

commands = typer.Typer()


@commands.command()
def cp(
    sources: Annotated[list[Any], place_or_url_argument("SOURCE")],
    destination: Annotated[
        Any, place_or_url_argument("DESTINATION", "The new name, or a directory to copy into.")
    ],
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", "-R", help="Copier directories.")
    ] = False,
    update: Annotated[
        bool,
        typer.Option(
            "--update", "-u", help="Skip files of the same size and time. It resumes a copy."
        ),
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read each copy back, and compare it.")
    ] = False,
    merge: Annotated[bool, typer.Option("--merge", hidden=True)] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Copy files, keeping modes, times, links, holes, extended attributes and, as root, owners.

    A block volume's raw image is VOLUME:/disk. Copying to it replaces all that it holds, whole or
    not at all, and asks first if it holds anything.

    With an object store, only bytes are copied, and the same command resumes. A directory then
    goes into DESTINATION if that ends in a slash, and otherwise takes its name.
    """
    if any(isinstance(place, Url) for place in (*sources, destination)):
        _copy_objects(sources, destination, recursive, update, verify, yes, as_json)
        return
    started = time.monotonic()
    with Trees() as trees:
        copy = Copier(trees, trees.of(destination), update, verify, yes)
        if _is_disk(trees, destination, len(sources)):
            _check(trees, sources[0], destination, recursive)
            files, size_bytes = 1, _copy_image(trees, sources[0], destination, verify, yes)
        else:
            _check_stream(trees, destination, verify, as_json)
            _add_files(trees, copy, sources, destination, recursive)
            copy.run(merge)
            files, size_bytes = copy.file_count, copy.copied_bytes
    if as_json:
        seconds = time.monotonic() - started
        counts = {"files": files, "unchanged_files": copy.unchanged_files}
        print_json({**counts, "size_bytes": size_bytes, "seconds": seconds})
    for what, places in copy.attributes.not_kept.items():
        complain(f"could not keep {what} of {counted(len(places), 'file')}, such as {places[0]}")
    if skipped := copy.special_files:
        raise Unsupported(
            f"copied all but {counted(len(skipped), 'special file')}, such as {skipped[0]};"
            " use 'cp -a' on a mount for pipes, sockets and devices"
        )


def _copy_objects(
    sources: list[Place | Url],
    destination: Place | Url,
    recursive: bool,
    update: bool,
    verify: bool,
    yes: bool,
    as_json: bool,
) -> None:
    from nvstore_client.objects.copying import ObjectCopy
    from nvstore_client.objects.ends import Ends

    started, left_out = time.monotonic(), 0

    def leave_out(place: str, reason: str) -> None:
        nonlocal left_out
        left_out += 1
        complain(f"left out {place}: {reason}")

    with Ends() as ends:
        if isinstance(destination, Place):
            _check_stream(ends, destination, verify, as_json)
        copy = ObjectCopy(ends, leave_out, recursive, update, verify, yes)
        copy.run(sources, destination)
    if as_json:
        print_json({**dataclasses.asdict(copy.totals), "seconds": time.monotonic() - started})
    if left_out:
        raise Unsupported(f"copied all but the {counted(left_out, 'file')} named above")


def _add_files(
    trees: Trees, copy: Copier, sources: list[Place], destination: Place, recursive: bool
) -> None:
    tree, targets = trees.of(destination), dict[str, Place]()
    into = _is_container(trees, destination, len(sources))
    for source in sources:
        name = last_name(source.path) or "."
        target = followed(tree, destination / name if into else destination)
        _check(trees, source, target, recursive)
        if (other := targets.setdefault(target.path, source)) is not source:
            raise InvalidArgument(f"{other} and {source} would both be {target}; copy one")
        copy.add(source, target)
    parent = destination.path if into else os.path.dirname(destination.path.rstrip("/"))
    if parent.strip("/"):
        tree.makedirs(parent)


def _copy_image(trees: Trees, source: Place, disk: Place, verify: bool, yes: bool) -> int:
    item = named_item(trees, source, disk)
    if stat.S_ISDIR(item.stat.st_mode):
        raise IsADirectory(f"{source} is a directory, and {disk} takes a raw image")
    piped = bool(sys.stdin) and os.path.samestat(item.stat, os.fstat(sys.stdin.fileno()))
    ask = partial(confirm, yes=yes, stdin_is_data=piped)
    with naming(item):
        if disk.volume is None:
            return disks.write_device(trees, item, verify, ask)
        return disks.import_image(trees, item, trees.volume(disk.volume), verify, ask)


def _is_disk(trees: Trees, destination: Place, source_count: int) -> bool:
    """A block volume takes one image, and only under its exact name, as that erases it."""
    if destination.volume is None:
        existing = stat_or_none(LocalTree(), destination.path)
        is_device = existing is not None and stat.S_ISBLK(existing.st_mode)
        return is_device and source_count == 1 and descriptor_behind(destination) is None
    if not trees.volume(destination.volume).info().block:
        return False
    disk = Place(destination.volume, "/" + DISK_NAME.decode(), destination.as_url)
    if source_count > 1 or destination != disk:
        raise InvalidArgument(f"'{disk.volume}' is a block volume; copy one image to {disk}")
    return True


def _check_stream(trees: Trees, destination: Place, verify: bool, as_json: bool) -> None:
    tree = trees.of(destination)
    existing = stat_or_none(tree, destination.path)
    if existing is None or not is_stream(followed(tree, destination), existing):
        return
    if verify:
        raise InvalidArgument(f"{destination} cannot be read back; leave out --verify")
    if as_json and descriptor_behind(destination) == 1:
        raise InvalidArgument("the report would be mixed into the copy; leave out --json")


def _is_container(trees: Trees, destination: Place, source_count: int) -> bool:
    """Return whether the sources go into `destination`, and do not take its name."""
    existing = stat_or_none(trees.of(destination), destination.path)
    if existing is None:
        return source_count > 1 or destination.path.endswith("/")
    if source_count > 1 and not stat.S_ISDIR(existing.st_mode):
        raise NotADirectory(f"{destination} is not a directory, so it cannot take several sources")
    return stat.S_ISDIR(existing.st_mode)


def _check(trees: Trees, source: Place, target: Place, recursive: bool) -> None:
    origin = trees.of(source).stat(source.path)
    if stat.S_ISDIR(origin.st_mode) and not recursive:
        raise IsADirectory(f"{source} is a directory; pass -r to copy it")
    if source.volume != target.volume:
        return
    tree = trees.of(target)
    path = os.path.normpath(target.path) if target.volume else os.path.realpath(target.path)
    while True:
        if (found := stat_or_none(tree, path)) and os.path.samestat(found, origin):
            raise InvalidArgument(f"cannot copy {source} onto or into itself; choose another place")
        if path == (path := os.path.dirname(path)):
            return
