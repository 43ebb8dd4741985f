"""Moving many ranges of one file at once. These run in the trio thread."""

import errno
from collections.abc import Iterator, Sequence

import trio

from nvstore.base.errors import Error, InvalidArgument
from nvstore.base.tasks import for_each
from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol.files import CopyRange
from nvstore.protocol.limits import WINDOW_BYTES
from nvstore.protocol.slices import windows

Range = tuple[int, memoryview]
"""An offset in a file, and the memory for the bytes from there on."""

Copy = tuple[int, int, int]
"""An offset in the source, an offset in the target, and a length."""

READS_AT_ONCE = 8
_COPIES_AT_ONCE = 32


async def read(handle: Handle, ranges: Sequence[Range]) -> int:
    counts: list[int] = []

    async def read_part(part: Range) -> None:
        counts.append(await handle.read_into(*part))

    await for_each(read_part, _by_window(ranges), READS_AT_ONCE)
    return sum(counts)


async def lend(handle: Handle, ranges: Sequence[Range]) -> None:
    try:
        for offset, data in ranges:
            await handle.write(offset, data, lent=True)
    except trio.Cancelled:
        await discard(handle)
        raise


async def discard(handle: Handle) -> None:
    if handle.file.writer.dirty:
        handle.file.writer.lose(Error("a write was interrupted", errno.EINTR))


async def share(
    filesystem: FileSystem, source: Handle, target: Handle, copies: Sequence[Copy]
) -> None:
    async def share_one(copy: Copy) -> None:
        start, offset, length = copy
        while length:
            request = CopyRange(source.file.inode, start, target.file.inode, offset, length)
            done = (await filesystem.metadata.call(request)).length
            if not done:
                raise InvalidArgument("a range to copy goes past the end of its file")
            start, offset, length = start + done, offset + done, length - done

    await source.sync()
    await target.sync()
    await for_each(share_one, copies, _COPIES_AT_ONCE)


def _by_window(ranges: Sequence[Range]) -> Iterator[Range]:
    for offset, into in ranges:
        for window in windows(offset, offset + len(into)):
            start = max(window, offset)
            yield start, into[start - offset : window + WINDOW_BYTES - offset]
