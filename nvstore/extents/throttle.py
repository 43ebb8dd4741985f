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
            self._size_bytes -= size_bytes
            self._operations -= operations
            while self._size_bytes < 0 or self._operations < 0:
                credit = await self._call(
                    Draw(
                        _lacking(-self._size_bytes, limits.bytes_per_s),
                        _lacking(-self._operations, limits.operations_per_s),
                    )
                )
                self._size_bytes += credit.size_bytes
                self._operations += credit.operations
                await trio.sleep(credit.wait_s)


def _lacking(amount: int, per_s: int) -> int:
    return max(amount, int(per_s * _DRAWN_AHEAD_S)) if amount > 0 else 0
