"""How the coordinator tells every rank which round to join, without a collective of its own.

A ticket travels in the plan. With plan caching, the planner drops the plan that arrives and hands
the writer the first save's. So a ticket presents itself as it is unpickled, which happens in the
thread that goes on to call `write_data`.
"""

import threading
from dataclasses import astuple, dataclass
from typing import Any

_arrived = threading.local()


@dataclass(frozen=True)
class Ticket:
    attempt: str
    world_size: int
    round_id: int
    prefix: str
    """PyTorch's own writer expects this of a plan, and may be given a cached one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, astuple(self)


def collect() -> Ticket | None:
    """Return the ticket that has reached this thread since the last call."""
    ticket: Ticket | None = vars(_arrived).pop("ticket", None)
    return ticket


def _arrive(*fields: Any) -> Ticket:
    ticket = _arrived.ticket = Ticket(*fields)
    return ticket
