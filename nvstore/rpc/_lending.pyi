from nvstore.base.buffers import Bytes

def lend(socket: int, buffers: tuple[Bytes, ...], /) -> int | None:
    """Return how many bytes a nonblocking socket took, or None if these must be sent by copy."""
