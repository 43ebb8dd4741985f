"""How pyfuse3's workers wait for the kernel.

As shipped, they go through the scheduler several times for each request, which costs more than
answering from the cache does. pyfuse3 reaches trio through one module attribute, meant for
swapping the event loop. What stands in for it here lets a worker go straight on to the next
request, and look for it for a moment before sleeping.
"""

import contextlib
import os
import select
import time
import types
from typing import Any

import trio

from nvstore_client.fuse.library import pyfuse3

_TURN_S = 0.0005
"""Other tasks run at least this often."""
_LINGER_S = 0.00006
"""A program's next call usually comes within this, and waking from sleep takes about as long."""
_LINGER_CREDIT = 8


class Pacer:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._descriptor = -1
        self._turn_ends_at = 0.0
        self._credit = 0
        self._watched = False
        self._reserve = trio.lowlevel.ParkingLot()
        self._busy_task: trio.lowlevel.Task | None = None

    def install(self) -> None:
        lowlevel = {**vars(trio.lowlevel), "wait_readable": self._wait_for_request}
        stand_in = {"Lock": contextlib.nullcontext, "lowlevel": types.SimpleNamespace(**lowlevel)}
        module: Any = pyfuse3
        module.trio = types.SimpleNamespace(**vars(trio) | stand_in)

    def end_turn(self) -> None:
        self._turn_ends_at = 0.0

    def _begin_turn(self) -> None:
        self._turn_ends_at = time.monotonic() + _TURN_S

    def next_is_ready(self) -> bool:
        """Tell whether a request has come, or comes at once, and this turn has time for it."""
        now = time.monotonic()
        if now > self._turn_ends_at:
            return False
        give_up_at = now + _LINGER_S * bool(self._credit)
        while not self._poll.poll(0):
            if time.monotonic() > give_up_at:
                self._credit, self._busy_task = max(0, self._credit - 1), None
                return False
            os.sched_yield()  # The caller may be waiting for this very core.
        self._credit = _LINGER_CREDIT
        return True

    async def _wait_for_request(self, descriptor: int) -> None:
        if self._descriptor != descriptor:
            self._descriptor = descriptor
            self._poll.register(descriptor, select.POLLIN)
        task = trio.lowlevel.current_task()
        if task is self._busy_task:
            if time.monotonic() > self._turn_ends_at:
                await trio.lowlevel.checkpoint()
                self._begin_turn()
            if self.next_is_ready():
                return
        # One worker watches the descriptor, so that requests are taken while others wait.
        while self._watched:
            await self._reserve.park()
        self._watched, slept_at = True, time.monotonic()
        try:
            await trio.lowlevel.wait_readable(descriptor)
        finally:
            self._watched = False
            self._reserve.unpark()
        self._busy_task = task
        self._begin_turn()
        if time.monotonic() - slept_at < _TURN_S:
            self._credit = max(self._credit, 1)
