"""Sending the items of many tasks in one request."""

from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import trio

from nvstore.base.errors import Error
from nvstore.base.tasks import Promise

Topic = TypeVar("Topic", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_ITEMS = 4096


@dataclass(slots=True)
class _Parcel(Generic[Item, Result]):
    items: dict[int, Item] = field(default_factory=dict)
    result: Promise[Result] = field(default_factory=Promise)


class Gatherer(Generic[Topic, Item, Result]):
    """One request for each topic is in flight. Items that arrive meanwhile share the next."""

    def __init__(
        self, send: Callable[[Topic, tuple[Item, ...]], Awaitable[Result]], nursery: trio.Nursery
    ) -> None:
        self._send = send
        self._nursery = nursery
        self._queues: dict[Topic, deque[_Parcel[Item, Result]]] = {}

    def submit(self, topic: Topic, rank: int, item: Item) -> Promise[Result]:
        """Two items of one rank never share a request."""
        if topic not in self._queues:
            self._queues[topic] = deque()
            self._nursery.start_soon(self._run, topic)
        queue = self._queues[topic]
        if not queue or rank in queue[-1].items or len(queue[-1].items) >= _MAX_ITEMS:
            queue.append(_Parcel())
        queue[-1].items[rank] = item
        return queue[-1].result

    async def _run(self, topic: Topic) -> None:
        queue = self._queues[topic]
        while queue:
            parcel = queue.popleft()
            try:
                parcel.result.resolve(await self._send(topic, tuple(parcel.items.values())))
            except Error as error:
                parcel.result.reject(error)
        del self._queues[topic]
