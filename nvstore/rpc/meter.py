"""Where the requests of a process are counted, if anybody is watching."""

from typing import Protocol


class Meter(Protocol):
    """`request` is the name of a class, and `error` that of another or empty."""

    def served(
        self, request: str, seconds: float, received_bytes: int, sent_bytes: int, error: str
    ) -> None: ...

    def called(
        self, request: str, seconds: float, sent_bytes: int, received_bytes: int, error: str
    ) -> None: ...
