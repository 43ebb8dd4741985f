"""The `#NVSTORE` lines of a job's script.

Slurm's controller runs this module on every submission that has one, while it holds its locks. So
it imports little, and asks nothing of the cluster.
"""

import posixpath
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore.base.units import format_size, parse_size
from nvstore_client.objects.urls import parse_url

MARK = "#NVSTORE"
MAX_TRANSFERS = 64
_MAX_CHARACTERS = 8192
_IN_VOLUME = re.compile(r"nvstore://|[\w.-]+(@[\w.-]+)?:(/|$)", re.ASCII)
"""`api.places` knows better, and would bring the whole client with it."""
_FORMS = "size=SIZE, stage_in SOURCE DESTINATION or stage_out SOURCE DESTINATION"


@dataclass(frozen=True, slots=True)
class StagingDirective:
    inward: bool
    inner: str
    """From the top of the job's volume, with a leading slash."""
    outer: str
    """A URL, a place in another volume, or a path on the controller that starts with / or ~/."""
    cluster: str = ""
    profile: str = ""


@dataclass(frozen=True, slots=True)
class Directives:
    size_bytes: int
    transfers: tuple[StagingDirective, ...]


def parse(script: bytes, max_bytes: int) -> Directives:
    """Without `size=`, the size is `max_bytes`. In both, 0 is no limit."""
    size_bytes, transfers = None, []
    for number, line in _lines(script.decode(errors="surrogateescape")):
        try:
            match _words(line):
                case []:
                    pass
                case ["stage_in" | "stage_out" as verb, source, destination, *options]:
                    transfers.append(_transfer(verb == "stage_in", source, destination, options))
                case [setting] if setting.startswith("size="):
                    if size_bytes is not None:
                        raise InvalidArgument("the size is given twice")
                    size_bytes = _size(setting.removeprefix("size="), max_bytes)
                case _:
                    raise InvalidArgument(f"write {_FORMS}")
            if len(transfers) > MAX_TRANSFERS:
                raise InvalidArgument(
                    f"a job stages up to {MAX_TRANSFERS} places; name a directory"
                )
        except InvalidArgument as error:
            raise InvalidArgument(f"{MARK} on line {number}: {error}") from None
    return Directives(size_bytes or max_bytes, tuple(transfers))


def _lines(script: str) -> Iterator[tuple[int, str]]:
    """As Slurm reads them: up to the first command, and joined where one ends in a backslash."""
    in_head, start = True, ""
    for number, line in enumerate(script.split("\n"), 1):
        in_head &= not line or line.startswith("#")
        if not line.startswith(MARK):
            if start and line:
                break
        elif not in_head:  # Slurm would pass over it, and the results would never be staged out.
            raise InvalidArgument(f"{MARK} on line {number} is below the first command; move it up")
        elif line.endswith("\\"):
            start += line[len(MARK) : -1]
        else:
            yield number, start + line[len(MARK) :]
            start = ""
    if start:
        raise InvalidArgument(f"a line of {MARK} ends in a backslash, and no other follows it")


def _words(line: str) -> list[str]:
    """Quotes and backslashes keep a word together, as in a shell. Nothing is expanded."""
    if len(line) > _MAX_CHARACTERS or "\0" in line:
        raise InvalidArgument(f"it has a NUL, or over {_MAX_CHARACTERS} characters")
    try:
        return shlex.split(line)
    except ValueError:
        raise InvalidArgument("a quote is not closed") from None


def _size(text: str, max_bytes: int) -> int:
    size_bytes = parse_size(text)
    if not size_bytes:
        raise InvalidArgument("the size cannot be 0")
    if 0 < max_bytes < size_bytes:
        raise InvalidArgument(f"a job may have up to {format_size(max_bytes)}")
    return size_bytes


def _transfer(inward: bool, source: str, destination: str, options: list[str]) -> StagingDirective:
    inner, outer = (destination, source) if inward else (source, destination)
    settings = {}
    for option in options:
        name, _, settings[name] = option.partition("=")
        if name not in ("cluster", "profile") or not settings[name]:
            raise InvalidArgument(
                "only cluster=FILE and profile=NAME may follow; quote a place that has spaces"
            )
    if not (parse_url(outer) or _IN_VOLUME.match(outer)):
        _require_absolute(outer, "s3://BUCKET/KEY, VOLUME:/PATH or ")
    if "cluster" in settings:
        _require_absolute(settings["cluster"])
    return StagingDirective(inward, _inner(inner), outer, **settings)


def _require_absolute(path: str, others: str = "") -> None:
    if not path.startswith(("/", "~/")):
        raise InvalidArgument(
            f"in place of {quoted(path)}, write {others}a path that starts with / or ~/"
        )


def _inner(path: str) -> str:
    is_elsewhere = path.startswith(("$", "~")) or parse_url(path) or _IN_VOLUME.match(path)
    if is_elsewhere or not path or ".." in path.split("/"):
        raise InvalidArgument(
            f"{quoted(path)} has to be a path in the job's volume, such as 'in' or 'out/model'"
        )
    return posixpath.join("/", path.lstrip("/"))


if __name__ == "__main__":
    try:
        parse(sys.stdin.buffer.read(), int(sys.argv[1]))
    except InvalidArgument as error:
        sys.exit(str(error))
