"""Running a few things at once, with one plain error rather than a group."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, TypeVar

import trio

from nvstore.base.errors import Error

T = TypeVar("T")
R = TypeVar("R")


async def for_each(
    function: Callable[[T], Awaitable[object]], items: Iterable[T], at_once: int
) -> None:
    """Call `function` on every item. The first failure cancels the others, and is raised."""
    queue, failures = iter(items), []

    async def work(scope: trio.CancelScope) -> None:
        try:
            for item in queue:
                await function(item)
        except Exception as error:
            failures.append(error)
            scope.cancel()

    if at_once <= 1:
        for item in queue:
            await function(item)
        return
    async with trio.open_nursery() as nursery:
        for _ in range(at_once - 1):
            nursery.start_soon(work, nursery.cancel_scope)
        await work(nursery.cancel_scope)
    if failures:
        raise failures[0]


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


class Promise(Generic[R]):
    """A result, or an Error, that any number of tasks wait for."""

    __slots__ = ("_error", "_settled", "_value")

    def __init__(self) -> None:
        self._settled = trio.Event()
        self._error: Error | None = None

    @property
    def settled(self) -> bool:
        return self._settled.is_set()

    def resolve(self, value: R) -> None:
        if not self.settled:
            self._value = value
            self._settled.set()

    def reject(self, error: Error) -> None:
        if not self.settled:
            self._error = error
            self._settled.set()

    async def get(self) -> R:
        if not self.settled:
            await self._settled.wait()
        if self._error is not None:
            raise self._error.again()
        return self._value
