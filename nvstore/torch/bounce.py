"""Host memory for tensors that cannot meet a socket: those on a GPU, or with gaps in them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from nvstore.base.units import MIB

PIECE_BYTES = 8 * MIB

_SLAB_BYTES = 64 * MIB
_ALIGNMENT_BYTES = 64

_idle: dict[bool, torch.Tensor] = {}
"""One slab of each kind outlives its save: pinning memory takes far longer than filling it."""


class Bounce:
    """Hands out parts of a slab. When none is left, `drain` must finish with all earlier ones."""

    def __init__(self, drain: Callable[[], None]) -> None:
        self._drain = drain
        self._slabs: dict[bool, torch.Tensor] = {}
        self._used_bytes = 0

    def take(self, dtype: torch.dtype, count: int, for_device: torch.device) -> torch.Tensor:
        size_bytes = count * dtype.itemsize
        if self._used_bytes + size_bytes > _SLAB_BYTES:
            self._drain()
            self._used_bytes = 0
        start = self._used_bytes
        self._used_bytes += size_bytes + -size_bytes % _ALIGNMENT_BYTES
        return self._slab(for_device.type == "cuda")[start : start + size_bytes].view(dtype)

    def release(self) -> None:
        """Keep the memory for the next save or load. Nothing may still be using it."""
        _idle.update(self._slabs)
        self._slabs.clear()
        del self._drain  # A cycle through its owner would keep the tensors alive.

    def _slab(self, pinned: bool) -> torch.Tensor:
        if pinned not in self._slabs:
            with contextlib.suppress(KeyError):
                self._slabs[pinned] = _idle.pop(pinned)
        if pinned not in self._slabs:
            self._slabs[pinned] = host_memory(_SLAB_BYTES, pinned)
        return self._slabs[pinned]


def host_memory(size_bytes: int, pinned: bool) -> torch.Tensor:
    with torch.inference_mode(False):  # Or it could not be written again outside that mode.
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from the first of a box that is not empty to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def pieces(
    tensor: torch.Tensor, strides: Sequence[int], most: int, dim: int = 0
) -> Iterator[tuple[int, torch.Tensor]]:
    """Cut a tensor, in order, into views that span up to `most` elements under these strides.

    Each comes with its distance from the first, in elements.
    """
    if span(tensor.shape, strides) <= most:
        yield 0, tensor
        return
    row = span(tensor.shape[dim + 1 :], strides[dim + 1 :])
    rows = max(1, (most - row) // strides[dim] + 1)
    for first in range(0, tensor.shape[dim], rows):
        part = tensor.narrow(dim, first, min(rows, tensor.shape[dim] - first))
        for distance, piece in pieces(part, strides, most, dim + 1):
            yield first * strides[dim] + distance, piece
