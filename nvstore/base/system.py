"""The wall clock, randomness and threads, passed in so that a simulation can replace them.

Durations come from trio's clock, which a simulation replaces at `trio.run`.
"""

import os
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_BRIEF_S = 0.002
_LULL_S = 0.0003


class System:
    def now_ns(self) -> int:
        return time.time_ns()

    def host_name(self) -> str:
        return socket.gethostname()

    def random_bytes(self, count: int) -> bytes:
        return os.urandom(count)

    def random_id(self) -> int:
        """Return a positive number that fits a signed 64-bit column."""
        return int.from_bytes(self.random_bytes(8)) >> 1 or 1

    async def run_blocking(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Run `function` on another thread, to its end, whether or not the caller is cancelled.

        It is lighter than `trio.to_thread`, and has no limit on threads: callers
        bound their own work.
        """
        task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()

        def deliver(result: Any) -> None:
            token.run_sync_soon(trio.lowlevel.reschedule, task, result)

        trio.lowlevel.start_thread_soon(partial(function, *arguments), deliver)
        result: T = await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        return result


class BriefWork:
    """Runs small blocking jobs on the caller's own thread, for as long as they prove quick.

    Waking a thread and being woken by it costs more than a fast drive takes to flush. Every
    other task waits while a job runs, so use this only where they all need that drive anyway.
    """

    def __init__(self, system: System) -> None:
        self._system = system
        self._typical_s = 0.0
        self._ended_at = float("-inf")

    @property
    def is_quick(self) -> bool:
        return self._typical_s < _BRIEF_S

    @property
    def in_lull(self) -> bool:
        """No job has only just ended, so it is not worth waiting for others to share this one."""
        return trio.current_time() - self._ended_at > _LULL_S

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        started = trio.current_time()
        try:
            if self.is_quick:
                return function(*arguments)
            return await self._system.run_blocking(function, *arguments)
        finally:
            self._ended_at = trio.current_time()
            self._typical_s += (self._ended_at - started - self._typical_s) / 8
