"""Writes that have been taken from the kernel, and wait for room in the buffer.

Each holds its bytes, so many writers at once would use memory without bound. While too much
waits, requests are left in the kernel. In an outage they are taken anyway, so that the calls
that need no storage daemon are still answered.
"""

import trio

from nvstore.base.units import MIB

_MOST_BYTES = 4 * MIB
_STALL_S = 2.0


class Backlog:
    def __init__(self) -> None:
        self._size_bytes = 0
        self._stalled_at = 0.0
        self._waiting = trio.lowlevel.ParkingLot()

    def add(self, size_bytes: int) -> None:
        if not self._size_bytes:
            self._stalled_at = trio.current_time() + _STALL_S
        self._size_bytes += size_bytes

    def remove(self, size_bytes: int) -> None:
        self._size_bytes -= size_bytes
        if self._size_bytes:
            self._stalled_at = trio.current_time() + _STALL_S
        self._waiting.unpark_all()

    async def wait_for_room(self) -> None:
        while self._size_bytes >= _MOST_BYTES and trio.current_time() < self._stalled_at:
            with trio.move_on_at(self._stalled_at):
                await self._waiting.park()
