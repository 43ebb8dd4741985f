"""Finalizers that stay quiet when the interpreter has already emptied the modules they use."""

import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def finalizer(method: Callable[[T], None]) -> Callable[[T], None]:
    is_finalizing = sys.is_finalizing

    def finalize(self: T) -> None:
        try:
            method(self)
        except Exception:
            if not is_finalizing():
                raise

    return finalize
