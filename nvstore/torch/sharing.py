"""A rank's part in a load whose coordinator has divided the reading. See `api.replicas`."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint.planner import LoadPlanner

from nvstore.api import replicas
from nvstore.api.memory import target_bytes
from nvstore.api.replicas import Exchange, Need, ReplicaShare
from nvstore.base.errors import Error
from nvstore.fs.lent_maps import LentMap, Range, Span
from nvstore.torch import bounce
from nvstore.torch.load_group import LoadGroup
from nvstore.torch.loading import DataFile, Loader, WantedItem


@dataclass(frozen=True, slots=True)
class SharingOrders:
    shares: Sequence[ReplicaShare]
    anyone_shares: bool
    maps: dict[str, LentMap]


def make_orders(
    needs: Sequence[Sequence[Need]],
    may_share: bool,
    map_files: Callable[[Mapping[str, set[Span]]], dict[str, LentMap]],
) -> list[SharingOrders]:
    """Return each rank's, with only the maps of what it reads itself."""
    duties = replicas.assign(needs) if may_share else [replicas.assign([n])[0] for n in needs]
    everything: dict[str, set[Span]] = {}
    for one in duties:
        for name, spans in one.reads.items():
            everything.setdefault(name, set()).update(spans)
    maps = map_files(everything)
    anyone_shares = any(one.shares for one in duties)
    return [
        SharingOrders(
            one.shares,
            anyone_shares,
            {name: maps[name].part(spans) for name, spans in one.reads.items() if name in maps},
        )
        for one in duties
    ]


class Sharing:
    """Making one is a collective. It must end with `finish`, whatever has failed."""

    def __init__(
        self,
        group: LoadGroup,
        shares: Sequence[ReplicaShare],
        checkpoint: bytes,
        open_file: Callable[[str], DataFile],
    ) -> None:
        self._open_file = open_file
        self._open: tuple[str, DataFile] | None = None
        self._exchanges: deque[Exchange] = deque()
        buffers = None
        # A rank that ran out of memory later could not pass on what its peers wait for.
        with contextlib.suppress(MemoryError, RuntimeError):
            buffers = _allocate(max((s.buffer_bytes for s in shares), default=0), group.device)
        if group.all_agree(buffers is not None) and buffers:
            memory, swap = target_bytes(buffers[0]), partial(group.swap, *buffers)
            self._exchanges += (
                Exchange(share, group.rank, checkpoint, memory, swap, self._read_alone)
                for share in shares
            )

    def load(self, by_file: dict[str, list[WantedItem]], planner: LoadPlanner) -> None:
        """Load the items that are shared, and take them out of `by_file`."""
        while self._exchanges:
            exchange = self._exchanges[0]
            for name in dict.fromkeys(name for name, _, _ in exchange.share.spans):
                file, left = _SharedFile(exchange, name), []
                for one in sorted(by_file.pop(name, ()), key=lambda one: one.need().spans):
                    if exchange.share.has(one.need()):
                        # Alone, since a batch would go back for what a wave has left behind.
                        Loader(file, planner).load([one])
                    else:
                        left.append(one)
                if left:
                    by_file[name] = left
            exchange.finish()
            self._exchanges.popleft()

    def finish(self) -> None:
        try:
            for exchange in self._exchanges:
                exchange.finish()
        finally:
            self._exchanges.clear()
            with contextlib.suppress(Error):
                self._close_file()

    def _read_alone(self, name: str, wanted: Sequence[Range]) -> int:
        if self._open is None or self._open[0] != name:
            self._close_file()
            self._open = name, self._open_file(name)
        return self._open[1].read_ranges(wanted)

    def _close_file(self) -> None:
        last, self._open = self._open, None
        if last is not None:
            last[1].close()


class _SharedFile:
    def __init__(self, exchange: Exchange, name: str) -> None:
        self.name = name
        self._exchange = exchange

    def read_ranges(self, wanted: Iterable[tuple[int, Any]]) -> int:
        return self._exchange.read(self.name, wanted)

    def close(self) -> None:
        pass


def _allocate(size_bytes: int, device: torch.device | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return host memory, and memory on the device, which on the CPU is the same."""
    assert device is not None
    host = bounce.host_memory(size_bytes, pinned=device.type == "cuda")
    return host, host.to(device)
