from array import array
from collections.abc import Callable

from nvstore.protocol.extents import DeviceId, Key

def sole_parts(part_starts: bytes, rows: list[int], /) -> list[int] | None:
    """Return the part of each row, if each has exactly one."""

def plan(
    parts: bytes,
    sources: bytes,
    copy_starts: bytes,
    copies: bytes,
    wanted: list[int],
    burden_of: Callable[[DeviceId], int | None],
    /,
) -> list[tuple[DeviceId, list[Key], list[bytes], list[int], bytearray, int, list[int]]]:
    """Give each wanted part to the copy whose device has the least burden, counted in blocks.

    A device whose first burden is None gets nothing. Each request is a device, its keys, their
    checksum prefixes, their sources, packed ranges, a size in blocks, and places in `wanted`.
    """

def search(paths: bytes, starts: array[int], wanted: bytes, /) -> int:
    """Return the number of a path among sorted ones, or -1. `starts` are of 64 bits."""
