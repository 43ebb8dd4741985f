def new_context() -> int:
    """For one thread at a time. It lasts as long as the process."""

def read_all(
    context: int, descriptor: int, pieces: bytes, first: memoryview, second: memoryview, /
) -> bool:
    """Read the pieces, neighbours as one, into two buffers. Return whether all came whole."""
