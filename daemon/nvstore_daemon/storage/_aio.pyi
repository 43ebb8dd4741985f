def new_context() -> int:
    """For one thread at a time. It lasts as long as the process."""

def read_all(context: int, descriptor: int, reads: list[tuple[int, memoryview]], /) -> bool:
    """Fill each buffer, of at most 128, from its offset. Return whether all of them are full."""
