"""Runs a test in a simulation. The run follows from the test's name, parameters included."""

import functools
import inspect

import trio
import trio.testing
from trio._core import _run as scheduler

from tests.consistency import inconsistencies
from tests.simulation.cluster import Simulation


def simulated(test):
    """Give an async test a booted Simulation as its first argument, and check the database last."""

    async def main(seed, directory, arguments):
        failure = None
        async with trio.open_nursery() as nursery:
            sim = Simulation(directory, seed, nursery)
            try:
                await sim.boot()
                await test(sim, **arguments)
                found = inconsistencies(sim.query)
                assert found.keys() == sim.expected_faults, found
            except Exception as error:  # Raised outside the nursery, so that it is not in a group.
                failure = error
            await sim.shut_down()
            nursery.cancel_scope.cancel()
        if failure is not None:
            raise failure

    @functools.wraps(test)
    def run(request, tmp_path, monkeypatch, caplog, **arguments):
        # Trio shuffles runnable tasks, and offers only these private names to seed that.
        monkeypatch.setattr(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
        scheduler._r.seed(request.node.name)
        clock = trio.testing.MockClock(autojump_threshold=0)
        trio.run(main, request.node.name, tmp_path, arguments, clock=clock)
        assert not [record for record in caplog.records if record.exc_info]

    own = list(inspect.signature(run, follow_wrapped=False).parameters.values())[:-1]
    run.__signature__ = inspect.Signature(
        own + list(inspect.signature(test).parameters.values())[1:]
    )
    return run
