"""Keys. A lease owns every key that starts with its id, and closes them in rising order."""

from typing import Protocol

from nvstore.protocol.extents import Key, LeaseId, make_key


class KeySource(Protocol):
    def new_key(self) -> Key: ...


class KeyRange:
    def __init__(self, lease: LeaseId) -> None:
        self.lease = lease
        self._next_serial = 0
        self._open: dict[int, None] = {}

    @property
    def closed_below(self) -> int:
        """No key below this will be committed, so the server may delete those that were not."""
        return next(iter(self._open), self._next_serial)

    def reserve(self) -> "Reservation":
        serial = self.draw()
        self._open[serial] = None
        return Reservation(self, serial)

    def draw(self, count: int = 1) -> int:
        self._next_serial += count
        return self._next_serial - count

    def close(self, serial: int) -> None:
        self._open.pop(serial, None)


class Reservation:
    """Keeps the keys drawn through it from being collected, until it is closed."""

    __slots__ = ("_keys", "_serial")

    def __init__(self, keys: KeyRange, serial: int) -> None:
        self._keys = keys
        self._serial = serial

    def new_key(self) -> Key:
        return make_key(self._keys.lease, self._keys.draw())

    def close(self) -> None:
        self._keys.close(self._serial)
