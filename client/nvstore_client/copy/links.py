"""Where a symlink that the user names leads.

`/dev/stdout` and `/dev/fd/N` lead to an entry of `/proc/PID/fd`, which reads like a link to a path
but stands for an open file. That path must not be used: renaming a copy over it would take the
name from the shell's file, lose what `>>` was to keep, and leave the descriptor on a deleted file.
"""

import errno
import os
import re
import stat
from dataclasses import replace

from nvstore.api.places import Place
from nvstore.base.errors import Error, NotFound
from nvstore_client.copy.trees import CopyTree, LocalTree, stat_or_none

_MAX_LINKS = 40
_DESCRIPTOR = re.compile(r"/proc/(?P<process>\d+)(/task/\d+)?/fd/(?P<number>\d{1,9})")


def followed(tree: CopyTree, place: Place) -> Place:
    """Return the place at the end of any links, or the descriptor's entry that they lead to."""
    reached = place
    for _ in range(_MAX_LINKS):
        if is_descriptor(reached):
            own_descriptor(reached)
            return reached
        status = stat_or_none(tree, reached.path, follow=False)
        if status is None and reached is not place:
            raise NotFound(f"{place} is a link to {reached}, which does not exist; name that")
        if status is None or not stat.S_ISLNK(status.st_mode):
            return reached
        target = os.path.join(os.path.dirname(reached.path), tree.readlink(reached.path))
        reached = replace(reached, path=target)
    raise Error(f"{place} leads through too many links", errno.ELOOP)


def is_descriptor(place: Place) -> bool:
    return _match(place) is not None


def own_descriptor(place: Place) -> int | None:
    """Return the number, if the place is an entry for a descriptor of this process."""
    if not (match := _match(place)) or match["process"] != os.readlink("/proc/self"):
        return None
    number = int(match["number"])
    # One that was not inherited is ours, such as a connection to the cluster.
    if not (os.path.lexists(place.path) and os.get_inheritable(number)):
        raise Error(f"descriptor {number} is not open", errno.EBADF)
    return number


def descriptor_behind(place: Place) -> int | None:
    return own_descriptor(followed(LocalTree(), place)) if place.volume is None else None


def _match(place: Place) -> re.Match[str] | None:
    directory, name = os.path.split(place.path)
    if place.volume is not None or not name.isdecimal():
        return None
    return _DESCRIPTOR.fullmatch(os.path.join(os.path.realpath(directory), name))
