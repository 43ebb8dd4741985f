"""Removing and moving whole trees."""

import shutil
import stat

from nvstore.api.volume import Volume
from nvstore.base.units import MIB

COPY_BYTES = 32 * MIB


def remove_tree(volume: Volume, path: str, depth: int | None) -> None:
    for entry in volume.scandir(path) if depth != 0 else ():
        if stat.S_ISDIR(entry.stat.st_mode):
            remove_tree(volume, f"{path}/{entry.name}", None if depth is None else depth - 1)
        else:
            volume.remove(f"{path}/{entry.name}")
    volume.rmdir(path)


def carry(origin: Volume, old: str, volume: Volume, new: str) -> None:
    """Move between volumes. Each file is removed only once its copy is durable."""
    mode = origin.lstat(old).st_mode
    if stat.S_ISDIR(mode):
        volume.makedirs(new)
        for name in origin.listdir(old):
            carry(origin, f"{old}/{name}", volume, f"{new}/{name}")
        return origin.rmdir(old)
    if stat.S_ISLNK(mode):
        volume.symlink(origin.readlink(old), new)
    else:
        with origin.open(old) as source, volume.replacing(new, mode=mode & 0o777) as copy:
            shutil.copyfileobj(source, copy, COPY_BYTES)
    return origin.remove(old)
