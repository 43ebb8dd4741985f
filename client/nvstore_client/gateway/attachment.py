"""An attachment that lasts as long as its command, for a unit to hold."""

import functools
import os
import time
from pathlib import Path

from nvstore.base import service
from nvstore.base.errors import Busy
from nvstore_client.fuse import attaching, loop, slots
from nvstore_client.gateway.supervising import Supervised

_RETRY_S = 2


class GatewayAttachment(Supervised):
    def __init__(self, volume: str) -> None:
        self._slot = slots.Slot(slots.SLOTS.resolve() / f"{volume}.foreground")
        super().__init__(volume, self._slot.directory, self._slot.mount_point)

    @property
    def device(self) -> Path | None:
        return self._slot.device()

    def set_up(self, options: str, sector_bytes: int) -> str:
        create = functools.partial(loop.create, sector_bytes=sector_bytes)
        while not self._slot.is_served():
            try:
                with attaching.occupying(self._slot, None, options, create):
                    slots.relink(self.volume)
            except Busy as error:
                # After a power cut this host's earlier lease has yet to end, and a unit that
                # failed now would fail the mounts that wait for it.
                if "NOTIFY_SOCKET" not in os.environ:
                    raise
                service.notify(f"STATUS=waiting: {error}")
                time.sleep(_RETRY_S)
        return f"attached as {self.device}"

    def recover(self) -> None:
        """A device that still works and is in use was left in place, and is held again."""
        try:
            self.take_down()
        except Busy:
            if not self._slot.is_served():
                raise

    def take_down(self) -> bool:
        stored = attaching.vacate(self._slot)
        slots.relink(self.volume)
        return stored
