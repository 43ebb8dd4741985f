"""Being a systemd service: reports, the watchdog and the journal. Elsewhere these do nothing."""

import contextlib
import faulthandler
import gc
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator

import trio

_PROGRESS_CHECK_S = 1.0
_PROGRESS_CPU_S = 0.001
_EXTENSION_S = 90
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


def notify(*assignments: str) -> None:
    """As sd_notify(3). It never waits, as the caller has requests to serve."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        address = "\0" + path[1:] if path.startswith("@") else path
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, address)


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Put off the start's timeout for as long as the process works, as in a long recovery.

    This takes a thread, because the work may hold up trio's.
    """
    done = threading.Event()

    def extend_while_working() -> None:
        worked_s = 0.0
        while not done.wait(_PROGRESS_CHECK_S):
            before_s, worked_s = worked_s, time.process_time() - time.thread_time()
            if worked_s - before_s > _PROGRESS_CPU_S:
                notify(f"EXTEND_TIMEOUT_USEC={_EXTENSION_S * 10**6}")

    if "NOTIFY_SOCKET" in os.environ:
        threading.Thread(target=extend_while_working, daemon=True).start()
    try:
        yield
    finally:
        done.set()


async def report_running(status: str) -> None:
    """Report ready, and feed the watchdog from this loop, so that its silence means a hang."""
    period_us = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", "") in ("", str(os.getpid()))
    watched = ours and period_us.isdecimal() and int(period_us) > 0
    if watched:
        faulthandler.enable()  # The watchdog sends SIGABRT, and the log then shows where it hung.
    notify("READY=1", f"STATUS={status}")
    try:
        while watched:
            notify("WATCHDOG=1")
            await trio.sleep(int(period_us) / 4e6)
        await trio.sleep_forever()
    finally:
        notify("STOPPING=1", "STATUS=stopping")


class _JournalFormatter(logging.Formatter):
    """The journal adds the time, and takes each line's priority from its start."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelno, 2)}>"
        return prefix + super().format(record).replace("\n", f"\n{prefix}")


def collect_garbage_seldom() -> None:
    """A batch makes thousands of short-lived objects, and few cycles."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


def log_to_stderr() -> None:
    handler, timed = logging.StreamHandler(), "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(_JournalFormatter() if _has_journal() else logging.Formatter(timed))
    logging.basicConfig(handlers=[handler], level=logging.INFO)


def print_error(line: str) -> None:
    print(f"<{_PRIORITIES[logging.ERROR]}>" * _has_journal() + line, file=sys.stderr)


def _has_journal() -> bool:
    """Children inherit the variable, so it counts only if it names our own stderr."""
    try:
        status = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
