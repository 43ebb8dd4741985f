"""PyTorch's own checkpoint layout: the names of its files, and the bytes around each tensor.

A data file is a series of `torch.save` archives. A contiguous tensor's archive is a head, the
tensor's memory and a tail, and both ends depend on its dtype and shape alone.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nvstore.base.errors import Error

METADATA_NAME = ".metadata"


def data_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def metadata_name(rank: int | None) -> str:
    """A save without collectives leaves one for each rank."""
    return METADATA_NAME if rank is None else f"__{rank}{METADATA_NAME}"


@dataclass(frozen=True, slots=True)
class Frame:
    head: bytes
    size_bytes: int
    tail: bytes

    @property
    def total_bytes(self) -> int:
        return len(self.head) + self.size_bytes + len(self.tail)


@functools.lru_cache(maxsize=4096)
def frame(dtype: torch.dtype, shape: tuple[int, ...]) -> Frame:
    """The archive has no CRC-32 of the tensor, which `torch.load` would not look at."""
    size_bytes = math.prod(shape) * dtype.itemsize
    untouched = torch.UntypedStorage(size_bytes, device="cpu")  # type: ignore[no-untyped-call]
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(untouched, 0, shape, strides(shape))
    recorder: Any = _Recorder()
    with torch.serialization.skip_data():
        torch.save(tensor, recorder)
    if recorder.gaps != ([size_bytes] if size_bytes else []):
        raise Error(f"PyTorch {torch.__version__} saves tensors in a way that is not supported")
    return Frame(bytes(recorder.parts[0]), size_bytes, b"".join(recorder.parts[1:]))


def strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Of a contiguous tensor, in elements."""
    return tuple(math.prod(max(1, size) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its dtype, shape and elements are all there is to it."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not special


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor's memory is, as it stands, what its archive holds."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


class _Recorder:
    def __init__(self) -> None:
        self.parts = [bytearray()]
        self.gaps: list[int] = []

    def write(self, data: bytes) -> int:
        self.parts[-1] += data
        return len(data)

    def seek(self, distance: int, _whence: int) -> None:
        self.gaps.append(distance)
        self.parts.append(bytearray())

    def flush(self) -> None:
        pass
