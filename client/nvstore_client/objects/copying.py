"""What `nvstore cp` does when one of its places is in an object store.

Where a directory goes depends only on the command's words. `cp -r a b` makes `b/a` once `b` exists,
so the second run of a copy that was cut short would begin another one inside the first.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from nvstore.api.places import Place
from nvstore.base.errors import AccessDenied, InvalidArgument, IsADirectory, NotFound, Unsupported
from nvstore_client.copy.engine import is_stream
from nvstore_client.copy.items import last_name
from nvstore_client.copy.links import followed
from nvstore_client.copy.trees import stat_or_none
from nvstore_client.objects.ends import Ends
from nvstore_client.objects.entries import End, LeaveOut, ObjectEntry
from nvstore_client.objects.streams import StreamFolder
from nvstore_client.objects.transfer import Totals, Transfer
from nvstore_client.objects.urls import Url

AnyPlace = Place | Url


class ObjectCopy:
    def __init__(
        self,
        ends: Ends,
        leave_out: LeaveOut,
        recursive: bool,
        update: bool,
        verify: bool,
        yes: bool,
    ) -> None:
        self.totals = Totals()
        self._ends = ends
        self._leave_out = leave_out
        self._recursive = recursive
        self._yes = yes
        self._transfer = partial(
            Transfer, leave_out=leave_out, update=update, verify=verify, totals=self.totals
        )

    def run(self, sources: Sequence[AnyPlace], destination: AnyPlace) -> None:
        """Check every source before copying any."""
        if isinstance(destination, Place):
            self._check_destination(sources, destination)
        planned, targets = list[Callable[[], None]](), dict[AnyPlace, AnyPlace]()
        for source in sources:
            end, file = self._open_source(source)
            into = len(sources) > 1 or names_container(destination)
            if file and not into and isinstance(destination, Place):
                existing = self._ends.folder(destination).look("")
                into = existing is not None and existing.is_directory
            name = last_name(source.path)
            target = destination / name if into and name else destination
            if (other := targets.setdefault(target, source)) is not source:
                raise InvalidArgument(f"{other} and {source} would both be {target}; copy one")
            if isinstance(source, Url) and isinstance(target, Url):
                _require_apart(source, target)
            if file:
                planned.append(partial(self._copy_file, end, file, target))
            else:
                transfer = self._transfer(end, self._ends.open(target))
                planned.append(partial(transfer.run, end.walk(self._leave_out)))
        for work in planned:
            work()

    def _check_destination(self, sources: Sequence[AnyPlace], destination: Place) -> None:
        if not all(isinstance(source, Url) for source in sources):
            raise InvalidArgument("copy objects and files with a command for each")
        existing = stat_or_none(self._ends.of(destination), destination.path)
        is_block = destination.volume and self._ends.volume(destination.volume).info().block
        if is_block or (existing and stat.S_ISBLK(existing.st_mode)):
            raise Unsupported(f"{destination} is a disk; copy the image to a file, and that to it")

    def _open_source(self, source: AnyPlace) -> tuple[End, ObjectEntry | None]:
        """Return the end, and its entry unless it is a directory."""
        end, file = self._ends.open(source), None
        if isinstance(source, Place):
            status = (tree := self._ends.of(source)).stat(source.path)
            if source.volume is None and is_stream(followed(tree, source), status):
                end = StreamFolder(source, self._ends.workers)
            file = None if stat.S_ISDIR(status.st_mode) else end.look("")
        else:
            # A key may reach what is below `data/`, and not `data` itself.
            with contextlib.suppress(*[AccessDenied] * self._recursive):
                file = None if names_container(source) else end.look("")
            if file and self._recursive and not end.is_empty():
                if file.size_bytes:
                    self._leave_out(end.place(), "other keys need a directory of its name")
                file = None
            elif not file and end.is_empty() and source.key:
                raise NotFound(f"{source}: there is no such object, and none below it")
        if not (file or self._recursive):
            raise IsADirectory(f"{source} is a directory; pass -r to copy it")
        return end, file

    def _copy_file(self, source: End, file: ObjectEntry, target: AnyPlace) -> None:
        parent = None
        if isinstance(target, Url):
            end: End = self._ends.open(target)
            if flaw := end.flaw(""):
                raise InvalidArgument(f"cannot copy {source.place()} to {target}: {flaw}")
            if isinstance(source, StreamFolder):
                source.may_be_empty = lambda: self._yes or not end.look("")
        else:
            target = followed(tree := self._ends.of(target), target)
            existing = stat_or_none(tree, target.path)
            if existing and stat.S_ISDIR(existing.st_mode):
                raise IsADirectory(f"{target} is a directory; move it away first")
            if is_stream(target, existing):
                end = StreamFolder(target, self._ends.workers)
            else:
                end = self._ends.folder(target)
                parent = self._ends.folder(
                    replace(target, path=os.path.dirname(target.path) or ".")
                )
                parent.make_directories([])
        self._transfer(source, end).run_one(file)
        if parent:
            parent.sync()


def names_container(place: AnyPlace) -> bool:
    return os.path.basename(place.path) in ("", ".", "..")


def _require_apart(source: Url, target: Url) -> None:
    top, inner = (str(replace(url, path=url.key)).rstrip("/") + "/" for url in (source, target))
    if inner.startswith(top):
        raise InvalidArgument(f"cannot copy {source} onto or into itself; choose another place")
