"""Runs a test in a simulation. The run follows from the test's name, parameters included."""

import functools
import gc
import inspect
import logging
import tempfile
import threading
from pathlib import Path
from random import Random
from unittest import mock

import trio
from trio._core import _run as scheduler

from tests.consistency import inconsistencies
from tests.postgres import database_for_test
from tests.simulation import clock
from tests.simulation.cluster import Simulation

_MEMORY = Path("/dev/shm")


class _Bugs(logging.Handler):
    def __init__(self):
        super().__init__()
        self.found = []

    def emit(self, record):
        if record.exc_info:
            self.found.append(record.exc_info[1])


class _RandomOfThread(threading.local):
    """Trio has one generator for all threads, and the library keeps a loop running in another."""

    def __init__(self, seed):
        own = Random(seed)
        self.random, self.shuffle, self.uniform = own.random, own.shuffle, own.uniform


def simulate(scenario, seed, **shape):
    """Call `scenario` with a booted Simulation, and check the database and the logs last."""

    async def main(directory, url):
        failure = result = None
        async with trio.open_nursery() as nursery:
            sim = Simulation(directory, url, seed, nursery, **shape)
            try:
                await sim.boot()
                result = await scenario(sim)
                found = inconsistencies(sim.query)
                assert found.keys() == sim.expected_faults, found
            except Exception as error:  # Raised outside the nursery, so that it is not in a group.
                failure = error
            await sim.shut_down()
            nursery.cancel_scope.cancel()
        if bugs.found or failure:
            raise (bugs.found or [failure])[0]
        return result

    logging.getLogger().addHandler(bugs := _Bugs())
    gc.disable()  # Collecting an abandoned generator starts a task, at a moment no seed decides.
    try:
        with (
            tempfile.TemporaryDirectory(dir=_MEMORY if _MEMORY.is_dir() else None) as directory,
            database_for_test() as url,
            # Trio shuffles runnable tasks, and offers only these private names to seed that.
            mock.patch.object(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
            mock.patch.object(scheduler, "_r", _RandomOfThread(seed)),
            mock.patch.object(trio, "sleep", clock.sleep),
        ):
            return trio.run(main, Path(directory), url, clock=clock.SimulatedClock())
    finally:
        gc.collect(0)
        gc.enable()
        logging.getLogger().removeHandler(bugs)


def simulated(test=None, **shape):
    """Give an async test a Simulation, of this shape, as its first argument."""
    if test is None:
        return functools.partial(simulated, **shape)

    @functools.wraps(test)
    def run(request, **arguments):
        simulate(functools.partial(test, **arguments), request.node.name, **shape)

    own = list(inspect.signature(run, follow_wrapped=False).parameters.values())[:-1]
    run.__signature__ = inspect.Signature(
        own + list(inspect.signature(test).parameters.values())[1:]
    )
    return run


async def repeat_in_bursts(sim, length_s, *acts):
    """Repeat each `(act, rest_s)` beside the others. Half of its rests are far shorter."""
    until = trio.current_time() + length_s

    async def repeat(act, rest_s):
        random = Random(sim.random.random())
        while trio.current_time() < until:
            await trio.sleep(random.expovariate(1 / rest_s) * random.choice((0.05, 1)))
            await act()

    with trio.fail_after(1000):
        async with trio.open_nursery() as nursery:
            for act, rest_s in acts:
                nursery.start_soon(repeat, act, rest_s)
