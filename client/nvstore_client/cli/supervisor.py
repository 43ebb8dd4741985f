"""Runs a rank's command so that neither it nor its children outlive the round, or this process."""

import fcntl
import os
import select
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Protocol

from nvstore.base.errors import Error
from nvstore.base.text import quoted

_GRACE_S = 5.0
_FORWARDED = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


class Round(Protocol):
    def fileno(self) -> int: ...
    def check(self) -> None: ...


def run_in_round(command: Sequence[str], environment: Mapping[str, str], round: Round) -> None:
    """Return if the command exits 0. Raise if it fails, or as soon as the round aborts."""
    try:
        # MPI hands its ranks descriptors. Our own, the round's among them, close at exec.
        child = subprocess.Popen(command, env=environment, close_fds=False, start_new_session=True)
    except OSError as error:
        raise Error(f"cannot run {quoted(command[0])}: {error.strerror}", error.errno) from None
    with ExitStack() as stack:
        # The child is reaped last, so that its id names its own group until then.
        stack.callback(child.wait)
        stack.enter_context(_killed_unless_done(child.pid))
        stack.enter_context(_forwarding_signals(child.pid))
        exited = os.pidfd_open(child.pid)
        stack.callback(os.close, exited)
        _wait(child.pid, exited, round)
        ending = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert ending is not None
        if ending.si_code != os.CLD_EXITED:
            cause = f"signal {ending.si_status} ({signal.strsignal(ending.si_status)})"
            raise Error(f"{quoted(command[0])} was killed by {cause}")
        if ending.si_status:
            raise Error(f"{quoted(command[0])} exited with status {ending.si_status}")


def _wait(group: int, exited: int, round: Round) -> None:
    poller = select.poll()
    poller.register(exited, select.POLLIN)
    poller.register(round, select.POLLIN)
    try:
        while exited not in dict(poller.poll()):
            round.check()
    except OSError:
        _signal_group(group, signal.SIGTERM)
        poller.unregister(round)
        poller.poll(_GRACE_S * 1000)
        raise


@contextmanager
def _killed_unless_done(group: int) -> Iterator[None]:
    """Have the kernel kill the group if the block raises, or if this process dies in it.

    Closing one end of a pipe signals the owner of the other. PR_SET_PDEATHSIG would reach the
    command alone, and leave a shell's children running.
    """
    ends = os.pipe()
    try:
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
    finally:
        for end in ends:
            os.close(end)


@contextmanager
def _forwarding_signals(group: int) -> Iterator[None]:
    previous = {
        number: signal.signal(number, lambda received, _: _signal_group(group, received))
        for number in _FORWARDED
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
