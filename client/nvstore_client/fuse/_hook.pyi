from collections.abc import Callable

def install(pyfuse3_path: str, buffer: memoryview, receive: Callable[[int], int], /) -> None:
    """`receive` gets the FUSE descriptor. It returns the size of a request that it has put in
    `buffer` for pyfuse3 to answer, 0 once unmounted, or -EINTR if there is none."""

def process(size: int, /) -> None:
    """From within `receive`, have libfuse handle the request in the buffer now."""

def take(
    descriptor: int,
    canned: dict[bytes, bytes | int],
    canned_until: float,
    linger_s: float,
    turn_end: float,
    /,
) -> int:
    """Read requests into the buffer until one is not in `canned`, and return its size.

    `canned` maps an opcode, a node and, for a lookup, the name to a reply or an errno. Returns 0
    if no request comes within `linger_s`, and -1 at `turn_end`. Times are `time.monotonic`'s.
    """
