"""Writing one rank's data file, straight from the memory of its tensors."""

import contextlib
import io
from collections.abc import Iterator, Sequence

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from nvstore.api.memory import source_bytes
from nvstore.api.ranges import Copy
from nvstore.base.buffers import Bytes
from nvstore.base.units import MIB
from nvstore.torch import bounce, hashes, layout, sites
from nvstore.torch.hashes import Hashes
from nvstore.torch.sites import RangeFile, Round, Site

_LEND_BYTES = 4 * MIB
"""Each call into the library is a change of threads, so small tensors go together."""


def save_items(
    site: Site, current: Round, items: Sequence[WriteItem], planner: SavePlanner, incremental: bool
) -> list[WriteResult]:
    """Return once they are durable."""
    name, results = layout.data_name(current.rank), []
    with contextlib.ExitStack() as stack:
        previous, known = hashes.open_previous(site, current.rank) if incremental else (None, {})
        if previous is not None:
            stack.callback(previous.discard)
        file = sites.create(current, name)
        stack.callback(file.discard)
        stream = _Stream(file, known if incremental else None)
        for item in items:
            start = stream.size_bytes
            stream.add(planner.resolve_data(item))
            length = stream.size_bytes - start
            results.append(WriteResult(item.index, length, _StorageInfo(name, start, length)))
        stream.finish(previous)
        if incremental:
            encoded = hashes.encode(file.stat(), stream.hashes)
            sites.write_whole(current, hashes.name(current.rank), encoded)
    return results


class _Stream:
    """With `known`, blocks are hashed, and those that the previous file has are not sent."""

    def __init__(self, file: RangeFile, known: Hashes | None) -> None:
        self.size_bytes = 0
        self.hashes: Hashes = {}
        self._file = file
        self._known = known
        self._bounce = bounce.Bounce(self._drain)
        self._waiting: list[tuple[int, Bytes]] = []
        self._waiting_bytes = 0
        self._copies: list[Copy] = []

    def add(self, data: torch.Tensor | io.BytesIO) -> None:
        if isinstance(data, io.BytesIO):
            self._add_run(b"", memoryview(data.getvalue()), b"")
            return
        tensor = data.detach()
        if not layout.is_plain(tensor):
            archive = io.BytesIO()
            torch.save(tensor.cpu().clone(), archive)
            self.add(archive)
            return
        frame = layout.frame(tensor.dtype, tuple(tensor.shape))
        head, left_bytes = frame.head, frame.size_bytes
        for run in self._runs(tensor):
            left_bytes -= len(run)
            self._add_run(head, run, b"" if left_bytes else frame.tail)
            head = b""

    def finish(self, previous: RangeFile | None) -> None:
        self._drain()
        self._bounce.release()
        if previous is not None:
            self._file.copy_ranges(previous, self._copies)

    def _runs(self, tensor: torch.Tensor) -> Iterator[memoryview]:
        if not tensor.numel():
            yield memoryview(b"")
        elif layout.is_flat(tensor):
            yield source_bytes(tensor)
        else:
            most = bounce.PIECE_BYTES // tensor.element_size()
            for _, piece in bounce.pieces(tensor, layout.strides(tensor.shape), most):
                flat = self._bounce.take(piece.dtype, piece.numel(), piece.device)
                flat.view(piece.shape).copy_(piece)
                yield source_bytes(flat)

    def _add_run(self, head: bytes, run: memoryview, tail: bytes) -> None:
        """The head and tail are part of a block, so unchanged neighbours make one long copy."""
        step = hashes.BLOCK_BYTES
        while self._known is not None and len(run) > step:
            self._add_block([head, run[:step]])
            head, run = b"", run[step:]
        self._add_block([head, run, tail])

    def _add_block(self, block: list[Bytes]) -> None:
        if self._known is not None:
            digest = hashes.digest(block)
            self.hashes.setdefault(digest, self.size_bytes)
            if (found := self._known.get(digest)) is not None:
                self._refer(found, sum(map(len, block)))
                return
        for buffer in filter(len, block):
            self._waiting.append((self.size_bytes, buffer))
            self._waiting_bytes += len(buffer)
            self.size_bytes += len(buffer)
        if self._waiting_bytes >= _LEND_BYTES:
            self._lend()

    def _refer(self, start: int, length: int) -> None:
        offset = self.size_bytes
        self.size_bytes += length
        if self._copies:
            last_start, last_offset, last_length = self._copies[-1]
            if (start, offset) == (last_start + last_length, last_offset + last_length):
                self._copies[-1] = (last_start, last_offset, last_length + length)
                return
        self._copies.append((start, offset, length))

    def _lend(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        self._file.lend_ranges(waiting)

    def _drain(self) -> None:
        self._lend()
        self._file.flush()
