import threading

import trio
import trio.testing

from nvstore.base.system import BriefWork, System


def test_brief_work_moves_to_a_thread_when_it_turns_slow_and_back_when_it_is_quick():
    clock = trio.testing.MockClock()

    def job(seconds):
        clock.jump(seconds)
        return threading.current_thread() is threading.main_thread()

    async def main():
        work = BriefWork(System())
        return [await work.run(job, seconds) for seconds in [0.0001] * 3 + [0.1] + [0.0001] * 40]

    inline = trio.run(main, clock=clock)
    assert inline[:5] == [True, True, True, True, False]
    assert inline[-1]
