"""Reading items from one data file, straight into the memory of their tensors where it can."""

import bisect
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, Protocol

import torch
from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from nvstore.api.memory import target_bytes
from nvstore.api.replicas import Need
from nvstore.base.errors import Corrupt, InvalidArgument
from nvstore.base.text import quoted
from nvstore.base.units import KIB, MIB
from nvstore.torch import bounce, layout
from nvstore.torch.layout import Frame

_SMALL_BYTES = 128 * KIB
"""An item up to this size is fetched together with its neighbours, and copied into place."""
_BATCH_BYTES = 512 * MIB
_BATCH_SCRATCH_BYTES = 32 * MIB


class DataFile(Protocol):
    name: str

    def read_ranges(self, wanted: Iterable[tuple[int, Any]]) -> int: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class WantedItem:
    item: ReadItem
    stored: _StorageInfo
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    """With `dtype`, describes the stored tensor, of which the item may want only a part."""

    def frame(self) -> Frame | None:
        """Return the frame that a contiguous tensor would have here, if the lengths agree."""
        if self.dtype is None or self.stored.transform_descriptors:
            return None
        frame = layout.frame(self.dtype, self.shape)
        return frame if frame.total_bytes == self.stored.length else None

    def first_bytes(self) -> int:
        frame = self.frame() if self.stored.length > _SMALL_BYTES else None
        return len(frame.head) if frame else self.stored.length

    def start_bytes(self) -> int:
        """How far into the stored tensor the item's first element is."""
        assert self.dtype is not None
        steps = zip(self.item.storage_offsets, layout.strides(self.shape), strict=True)
        return self.dtype.itemsize * sum(map(math.prod, steps))

    def need(self) -> Need:
        """Return the bytes that loading it reads, unless its archive or its tensor is unusual."""
        name, offset, lengths = self.stored.relative_path, self.stored.offset, self.item.lengths
        body = offset + self.first_bytes()
        if body == offset + self.stored.length or tuple(lengths) == self.shape:
            return Need(name, ((offset, offset + self.stored.length),))
        assert self.dtype is not None
        start = body + self.start_bytes()
        count = bounce.span(lengths, layout.strides(self.shape)) if all(lengths) else 0
        return Need(name, ((offset, body), (start, start + count * self.dtype.itemsize)))


class ItemIndex:
    """Finds where items are stored."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._shapes: dict[str, dict[torch.Size, torch.Size]] = {}
        self._needs: dict[tuple[object, ...], Need] = {}

    def find(self, item: ReadItem) -> WantedItem:
        index = item.storage_index
        wanted = WantedItem(item, self._metadata.storage_data[index])
        entry = self._metadata.state_dict_metadata.get(index.fqn)
        if isinstance(entry, TensorStorageMetadata):
            if index.fqn not in self._shapes:
                self._shapes[index.fqn] = {chunk.offsets: chunk.sizes for chunk in entry.chunks}
            if (shape := self._shapes[index.fqn].get(index.offset or torch.Size())) is not None:
                wanted.dtype, wanted.shape = entry.properties.dtype, tuple(shape)
        return wanted

    def needs(self, items: Iterable[ReadItem]) -> list[Need]:
        """Leave out items that are not stored: a planner may yet change them."""
        found = []
        for item in items:
            key = (item.storage_index, *item.storage_offsets, *item.lengths)
            if key not in self._needs and item.storage_index in self._metadata.storage_data:
                self._needs[key] = self.find(item).need()
            if key in self._needs:
                found.append(self._needs[key])
        return found


class Loader:
    """Loads in batches of two passes: the start of each item, then the large tensors."""

    def __init__(self, file: DataFile, planner: LoadPlanner) -> None:
        self._file = file
        self._planner = planner
        self._bounce = bounce.Bounce(self._drain)
        self._reads: list[tuple[int, memoryview]] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._claimed: list[tuple[int, int]] = []
        """The addresses that `_reads` will fill, in order."""

    def load(self, wanted: Sequence[WantedItem]) -> None:
        for batch in _batches(sorted(wanted, key=lambda one: one.stored.offset)):
            started = [self._start(*pair) for pair in zip(batch, self._starts(batch), strict=True)]
            self._drain()
            for one, target in zip(batch, started, strict=True):
                if target is not None:
                    self._planner.commit_tensor(one.item, target)
        self._bounce.release()

    def _starts(self, batch: Sequence[WantedItem]) -> list[memoryview]:
        scratch = memoryview(bytearray(sum(one.first_bytes() for one in batch)))
        starts, used = [], 0
        runs: list[tuple[int, int, int]] = []
        for one in batch:
            offset, start, used = one.stored.offset, used, used + one.first_bytes()
            starts.append(scratch[start:used])
            if runs and runs[-1][0] + start - runs[-1][1] == offset:
                offset, start, _ = runs.pop()
            runs.append((offset, start, used))
        self._read([(offset, scratch[start:end]) for offset, start, end in runs])
        return starts

    def _start(self, one: WantedItem, start: memoryview) -> torch.Tensor | None:
        """Load an item, or queue its reads. Return its tensor if that is yet to be committed."""
        if one.item.type == LoadItemType.BYTE_IO:
            self._planner.load_bytes(one.item, _decoded(one, start))
            return None
        target = self._planner.resolve_tensor(one.item).detach()
        if target.shape != one.item.lengths:
            raise InvalidArgument(
                f"{one.item.storage_index.fqn} has a part of shape {list(one.item.lengths)}"
                f" where {list(target.shape)} is wanted"
            )
        frame = one.frame()
        if not frame or start[: len(frame.head)] != frame.head or not layout.is_plain(target):
            target.copy_(_part(one, self._unpickled(one, start)))
        elif target.numel() and len(start) == frame.total_bytes:
            assert one.dtype is not None
            flat = torch.frombuffer(start[len(frame.head) :][: frame.size_bytes], dtype=torch.uint8)
            # A copy, because the bytes may not be aligned for the dtype.
            target.copy_(_part(one, flat.clone().view(one.dtype).view(one.shape)))
        elif target.numel():
            self._queue(one, one.stored.offset + len(frame.head), target)
            return target
        self._planner.commit_tensor(one.item, target)
        return None

    def _queue(self, one: WantedItem, offset: int, target: torch.Tensor) -> None:
        assert one.dtype is not None
        strides, item_bytes = layout.strides(one.shape), one.dtype.itemsize
        offset += one.start_bytes()
        gapless = bounce.span(target.shape, strides) == target.numel()
        if gapless and target.dtype == one.dtype and layout.is_flat(target):
            self._claim(target.data_ptr(), target.data_ptr() + target.nbytes)
            self._reads.append((offset, target_bytes(target)))
            torch.autograd.graph.increment_version(target)
            return
        for distance, piece in bounce.pieces(target, strides, bounce.PIECE_BYTES // item_bytes):
            flat = self._bounce.take(one.dtype, bounce.span(piece.shape, strides), piece.device)
            self._reads.append((offset + distance * item_bytes, target_bytes(flat)))
            self._copies.append((piece, flat.as_strided(piece.shape, strides)))

    def _claim(self, start: int, end: int) -> None:
        """Two reads at once into tied weights would spoil each other's checksums."""
        after = bisect.bisect_left(self._claimed, (end, 0))
        if after and self._claimed[after - 1][1] > start:
            self._drain()
        bisect.insort(self._claimed, (start, end))

    def _drain(self) -> None:
        self._claimed.clear()
        reads, copies, self._reads, self._copies = self._reads, self._copies, [], []
        self._read(reads)
        for target, source in copies:
            target.copy_(source)

    def _read(self, reads: Sequence[tuple[int, memoryview]]) -> None:
        if reads and self._file.read_ranges(reads) < sum(len(into) for _, into in reads):
            raise Corrupt(f"{quoted(self._file.name)} is shorter than the metadata says")

    def _unpickled(self, one: WantedItem, start: memoryview) -> torch.Tensor:
        if len(start) < one.stored.length:
            head, start = start, memoryview(bytearray(one.stored.length))
            start[: len(head)] = head
            self._read([(one.stored.offset + len(head), start[len(head) :])])
        archive = _decoded(one, start)
        try:
            tensor: torch.Tensor = torch.load(archive, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:
            where = f"{one.item.storage_index.fqn} in {quoted(self._file.name)}"
            raise Corrupt(f"{where} is not a tensor that PyTorch can load") from error
        return tensor


def _batches(wanted: Sequence[WantedItem]) -> Iterator[list[WantedItem]]:
    batch: list[WantedItem] = []
    total_bytes = scratch_bytes = 0
    for one in wanted:
        batch.append(one)
        total_bytes += one.stored.length
        scratch_bytes += one.first_bytes()
        if total_bytes >= _BATCH_BYTES or scratch_bytes >= _BATCH_SCRATCH_BYTES:
            yield batch
            batch, total_bytes, scratch_bytes = [], 0, 0
    if batch:
        yield batch


def _decoded(one: WantedItem, stored: memoryview) -> io.BytesIO:
    archive = io.BytesIO(stored)
    if not one.stored.transform_descriptors:
        return archive
    stream: IO[bytes] = archive
    registry: Any = ExtensionRegistry()
    for extension in registry.from_descriptor_list(one.stored.transform_descriptors):
        if isinstance(extension, StreamTransformExtension):
            stream = extension.transform_from(stream)
    return io.BytesIO(stream.read(-1))


def _part(one: WantedItem, tensor: torch.Tensor) -> torch.Tensor:
    for dim, (start, size) in enumerate(
        zip(one.item.storage_offsets, one.item.lengths, strict=True)
    ):
        if size < tensor.shape[dim]:
            tensor = tensor.narrow(dim, start, size)
    return tensor
