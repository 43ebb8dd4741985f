"""A clock that jumps to the next event as soon as every task waits.

Trio's MockClock does that too. But trio sleeps by cancelling a scope, and its jump takes a second
turn of the loop. Most of a simulation is waiting for the network, a disk or the next tick, and
this clock wakes those waits directly.
"""

import heapq
import itertools
import math

import trio
from trio.lowlevel import Abort, current_clock, current_task, reschedule, wait_task_rescheduled

_trio_sleep = trio.sleep


class Sleeper:
    """A place for one task to wait, whose time to wake may be brought forward."""

    def __init__(self):
        self._clock = current_clock()
        self._task = None
        self._due = math.inf

    async def wait(self, due):
        assert self._task is None, "two tasks wait in one place"
        self._task, self._due = current_task(), math.inf
        self.wake_by(due)
        await wait_task_rescheduled(self._abort)

    def wake_by(self, due):
        if self._task is not None and due < self._due:
            self._due = due
            self._clock.set_alarm(due, self)

    def ring(self, due):
        """An alarm that was set for an earlier wait does nothing."""
        if (task := self._task) is None or due != self._due:
            return False
        self._task = None
        reschedule(task)
        return True

    def _abort(self, _):
        self._task = None
        return Abort.SUCCEEDED


class SimulatedClock(trio.abc.Clock):
    def __init__(self):
        self._now = 0.0
        self._alarms = []
        self._order = itertools.count()

    def start_clock(self):
        pass

    def current_time(self):
        return self._now

    def set_alarm(self, due, sleeper):
        heapq.heappush(self._alarms, (due, next(self._order), sleeper))

    def deadline_to_sleep_time(self, deadline):
        """Trio asks when no task can run. All that is due at one time wakes in one turn."""
        while self._alarms and (due := self._alarms[0][0]) <= deadline:
            if heapq.heappop(self._alarms)[2].ring(due):
                deadline = max(due, self._now)
        if deadline == math.inf:
            return math.inf
        self._now = max(deadline, self._now)
        return 0


async def sleep(seconds):
    """In place of `trio.sleep`, which other threads still need."""
    if seconds > 0 and isinstance(clock := current_clock(), SimulatedClock):
        await Sleeper().wait(clock.current_time() + seconds)
    else:
        await _trio_sleep(seconds)
