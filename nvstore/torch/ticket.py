"""How the ranks and the coordinator of a save talk, without a collective of their own.

A request travels in each local plan, and a ticket in each plan that comes back. With plan caching,
the planner drops the plans that arrive and hands the writer the first save's. So each message
presents itself as it is unpickled, which happens in the thread that goes on to call the writer.

What is left in the plan is inert. A ticket has keys that must be used once, and a cached plan may
be copied or sent again.
"""

import threading
from dataclasses import dataclass
from typing import Any

from nvstore.fs.assignments import Assignment

_arrived = threading.local()


@dataclass(frozen=True)
class PlanPrefix:
    """PyTorch's own writer expects this of a plan, and may be given a cached one."""

    prefix: str

    @classmethod
    def of(cls, rank: int) -> "PlanPrefix":
        return cls(f"__{rank}_")


@dataclass(frozen=True)
class TicketRequest:
    rank: int
    destination: tuple[object, ...]
    """Equal on the ranks that save to one place in one cluster, with one token."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _request_arrives, (self.rank, self.destination)


@dataclass(frozen=True)
class Ticket:
    attempt: str
    world_size: int
    round_id: int
    rank: int
    assignment: Assignment | None = None
    """Without one, the rank joins the round itself."""
    known_hashes: bytes = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return _ticket_arrives, tuple(vars(self).values())


def collect() -> Ticket | None:
    """Return the ticket that has reached this thread since the last call."""
    ticket: Ticket | None = vars(_arrived).pop("ticket", None)
    return ticket


def collect_destinations() -> dict[int, tuple[object, ...]]:
    """Return those of the requests that have reached this thread since the last call, by rank."""
    found: dict[int, tuple[object, ...]] = vars(_arrived).pop("destinations", {})
    return found


def _request_arrives(rank: int, destination: tuple[object, ...]) -> None:
    vars(_arrived).setdefault("destinations", {})[rank] = destination


def _ticket_arrives(*fields: Any) -> PlanPrefix:
    ticket = _arrived.ticket = Ticket(*fields)
    return PlanPrefix.of(ticket.rank)
