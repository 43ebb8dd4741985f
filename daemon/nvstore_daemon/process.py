"""Running a server as a process: logs, limits and signals."""

import contextlib
import logging
import resource
import signal
from collections.abc import Awaitable, Callable

import trio

log = logging.getLogger(__name__)


def run_server(serve: Callable[..., Awaitable[object]]) -> None:
    """Run `serve(task_status=...)` until SIGTERM or SIGINT, and raise its error if it fails."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # A hard limit can be over the kernel's own.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        trio.run(_serve_until_signalled, serve)
    except BaseExceptionGroup as group:
        raise _lone_cause(group) from None


async def _serve_until_signalled(serve: Callable[..., Awaitable[object]]) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:

            async def stop_on_signal() -> None:
                log.info("stopping on %s", signal.Signals(await anext(signals)).name)
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_on_signal)
            await serve(task_status=trio.TASK_STATUS_IGNORED)
            nursery.cancel_scope.cancel()


def _lone_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
