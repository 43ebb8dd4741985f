"""Asking elsewhere too when a read is slow. One that is not costs no task and no timer."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import trio

from nvstore.base.buffers import BufferPool
from nvstore.base.errors import Error
from nvstore.base.units import MIB

Read = Callable[[memoryview], Awaitable[None]]

_TICK_S = 0.025
_LEAST_WAIT_S = 0.05
_TIMES_TYPICAL = 8
"""So that a cluster which is slow all over does not get twice the requests."""
_BUFFER_BYTES = 32 * MIB


@dataclass(slots=True, eq=False)
class _Race:
    second: Read
    size_bytes: int
    started: float
    first: trio.CancelScope = field(default_factory=trio.CancelScope)
    result: memoryview | None = None
    over: bool = False


class Hedger:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._buffers = BufferPool(_BUFFER_BYTES)
        self._waiting: dict[_Race, None] = {}
        self._watching = False
        self._typical_s = _LEAST_WAIT_S / _TIMES_TYPICAL

    async def read(self, first: Read, second: Read, into: memoryview) -> bool:
        """Fill `into`, and return whether `second` did. Only an error of `first` is raised."""
        race = _Race(second, len(into), trio.current_time())
        self._waiting[race] = None
        if not self._watching:
            self._watching = True
            self._nursery.start_soon(self._watch)
        try:
            with race.first:
                await first(into)
                self._typical_s += (trio.current_time() - race.started - self._typical_s) / 16
                return False
            assert race.result is not None
            into[:] = race.result
            return True
        finally:
            race.over = True
            self._waiting.pop(race, None)
            if race.result is not None:
                self._buffers.give(race.result)

    async def _watch(self) -> None:
        while self._waiting:
            await trio.sleep(_TICK_S)
            limit = trio.current_time() - max(_LEAST_WAIT_S, _TIMES_TYPICAL * self._typical_s)
            for race in [race for race in self._waiting if race.started < limit]:
                if buffer := self._buffers.try_take(race.size_bytes):
                    del self._waiting[race]
                    self._nursery.start_soon(self._run_second, race, buffer)
        self._watching = False

    async def _run_second(self, race: _Race, buffer: memoryview) -> None:
        """It runs to its end even if it loses: to abandon a reply costs the connection."""
        with contextlib.suppress(Error):
            await race.second(buffer)
            if not race.over:
                race.result = buffer
                race.first.cancel()
                return
        self._buffers.give(buffer)
