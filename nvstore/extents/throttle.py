"""Keeping to a volume's limits. Its clients all draw on one allowance, at the metadata server."""

from collections.abc import Awaitable, Callable

import trio

from nvstore.protocol.nodes import DeviceMap
from nvstore.protocol.tenants import Credit, Draw

_DRAWN_AHEAD_S = 0.02


class Throttle:
    def __init__(self, call: Callable[[Draw], Awaitable[Credit]]) -> None:
        self._call = call
        self._size_bytes = self._operations = 0
        self._drawing = trio.StrictFIFOLock()

    async def spend(self, limits: DeviceMap, size_bytes: int, operations: int) -> None:
        size_bytes *= bool(limits.bytes_per_s)
        operations *= bool(limits.operations_per_s)
        async with self._drawing:
            draw = Draw(
                _lacking(size_bytes - self._size_bytes, limits.bytes_per_s),
                _lacking(operations - self._operations, limits.operations_per_s),
            )
            if draw.size_bytes or draw.operations:
                await trio.sleep((await self._call(draw)).wait_s)
            self._size_bytes += draw.size_bytes - size_bytes
            self._operations += draw.operations - operations


def _lacking(amount: int, per_s: int) -> int:
    return max(amount, int(per_s * _DRAWN_AHEAD_S)) if amount > 0 else 0
