"""A caller's buffer or tensor as plain bytes, without copying where its memory allows."""

import ctypes
from typing import Any

from nvstore.base.errors import InvalidArgument


def source_bytes(buffer: Any) -> memoryview:
    """What is not contiguous in host memory is copied there first."""
    if _is_tensor(buffer):
        return _tensor_bytes(buffer.detach().cpu().resolve_conj().resolve_neg().contiguous())
    view = _view(buffer)
    return _flat(view) if view.c_contiguous else memoryview(view.tobytes())


def target_bytes(buffer: Any) -> memoryview:
    if _is_tensor(buffer):
        if buffer.device.type != "cpu" or not buffer.is_contiguous():
            raise InvalidArgument("a tensor to read into must be contiguous, and on the CPU")
        return _tensor_bytes(buffer)
    view = _view(buffer)
    if view.readonly or not view.c_contiguous:
        raise InvalidArgument("a buffer to read into must be writable and contiguous")
    return _flat(view)


def _is_tensor(buffer: Any) -> bool:
    return hasattr(buffer, "data_ptr") and hasattr(buffer, "is_contiguous")


def _tensor_bytes(tensor: Any) -> memoryview:
    size_bytes = tensor.numel() * tensor.element_size()
    if not size_bytes:
        return memoryview(bytearray())
    array: Any = (ctypes.c_ubyte * size_bytes).from_address(tensor.data_ptr())
    array.owner = tensor  # Keeps the memory alive for as long as any view of it.
    return memoryview(array).cast("B")


def _view(buffer: Any) -> memoryview:
    try:
        return memoryview(buffer)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"expected a buffer or a tensor: {error}") from None


def _flat(view: memoryview) -> memoryview:
    return view.cast("B") if view.nbytes else memoryview(bytearray())
