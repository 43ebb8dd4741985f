"""What a storage host asks the metadata server. Its credential gets no lease, so it calls bare."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio

from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Busy, DeviceFailed, Error, NotFound
from nvstore.base.text import printable
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.limits import DEFAULT_IO_TIMEOUT_S
from nvstore.protocol.nodes import Device, DeviceMode, DeviceState
from nvstore.protocol.own_devices import ListOwnDevices, RetireOwnDevice
from nvstore.protocol.request import Request
from nvstore.rpc.client import Channel, Endpoint
from nvstore.rpc.patience import persist

R = TypeVar("R")

_POLL_S = 0.2
_GLANCE_S = 2.0
_FIRST_ANSWER_S = 15.0
_COMING_UP_S = 60.0
_STUCK_S = 20.0


@dataclass(frozen=True, slots=True)
class ServerView:
    cluster: ClusterFile
    node: str

    def devices(self, patience_s: float = _FIRST_ANSWER_S) -> tuple[Device, ...]:
        return self._ask(ListOwnDevices(self.node), patience_s).devices

    def is_served(self, device: Device) -> bool:
        """By a daemon that runs on this key, and not on one that the node had before."""
        return device.is_up and device.credential == self.cluster.credential

    def await_up(self, paths: Collection[Path], new: Collection[DeviceId], remedy: str) -> None:
        """Return once the devices `new` are up, and some device is at each of `paths`."""
        give_up_at = time.monotonic() + _COMING_UP_S
        while True:
            devices = self.devices(DEFAULT_IO_TIMEOUT_S)
            for device in devices:
                if device.id in new and device.state == DeviceState.FAILED:
                    raise DeviceFailed(f"{device.path} has failed: {device.problem}")
            up = [device for device in devices if self.is_served(device)]
            missing = set(map(printable, paths)) - {device.path for device in up}
            if not missing and set(new) <= {device.id for device in up}:
                return
            if time.monotonic() > give_up_at:
                late = min(missing, default="a new drive")
                raise Error(f"{late} is listed in its daemon's config, and is not up; {remedy}")
            time.sleep(_POLL_S)

    def await_any(self) -> None:
        """Give a daemon that has just started time to be heard of, if the server can be asked."""
        give_up_at = time.monotonic() + _FIRST_ANSWER_S
        with contextlib.suppress(Error):
            while time.monotonic() < give_up_at:
                with contextlib.suppress(NotFound):
                    if self.devices(_GLANCE_S):
                        return
                time.sleep(_POLL_S)

    def retire(self, device: Device, progress: Callable[[int], None]) -> None:
        """Return once it is removed. If this raises, a drain still goes on when it can."""
        last, moved_at = None, time.monotonic()
        while True:
            asked_at = time.monotonic()
            load = self._ask(RetireOwnDevice(self.node, device.id), DEFAULT_IO_TIMEOUT_S)
            progress(last.size_bytes - load.size_bytes if last else 0)
            if not load.copies:
                return
            if last is None or load.copies != last.copies or not load.obstacle:
                moved_at = asked_at
            elif asked_at - moved_at > _STUCK_S:
                raise Busy(f"the drain is held up with {load.copies} copies left: {load.obstacle}")
            last = load
            time.sleep(max(_POLL_S, 4 * (time.monotonic() - asked_at)))

    def _ask(self, request: Request[R], patience_s: float) -> R:
        async def ask() -> R:
            async with trio.open_nursery() as nursery:
                meta = Channel(Endpoint(self.cluster), self.cluster.meta, nursery)
                try:
                    call = partial(meta.call, request)
                    return await persist(call, patience_s, "the metadata server")
                except Error as error:  # Raised outside the nursery, so that it is in no group.
                    failure = error
                finally:
                    nursery.cancel_scope.cancel()
            raise failure

        return trio.run(ask)


def in_service(devices: Collection[Device]) -> list[Device]:
    return [device for device in devices if device.mode != DeviceMode.REMOVED]
