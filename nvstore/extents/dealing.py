"""Dealing the devices out to the ranks of one save.

A save takes as long as its busiest drive. If each of 24,576 ranks chose two of 1,000 drives for
itself, the busiest would get half as much again as the average. Placements of consecutive turns
come within an eighth, so the coordinator makes them all from its one table.

PyTorch pickles each rank's plan apart, so a large map would also cost ranks times devices. A few
ranks therefore share a **hand**: their placements, and only those devices. That leaves each enough
to go round a failure without asking for the rest of the map.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nvstore.extents.devices import Devices
from nvstore.extents.placement import PlacementTable
from nvstore.extents.runs import lanes_for
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.layout import Layout
from nvstore.protocol.nodes import Device

_MOST_IN_A_WHOLE_MAP = 64
"""A table of more daemons has a writer go round only some of them. Ranks would all pick those."""
_DEVICES_IN_A_HAND, _LEAST_LANES_IN_A_HAND = 16, 3


class Hand(NamedTuple):
    devices: Sequence[Device]
    lanes: bytes
    """The placement of each turn, as numbers in `devices`. Without any, ranks choose as usual."""
    turns: Sequence[int]
    """For each of its ranks: what to set `Devices.turn` to."""
    writers: int
    """What to tell a stream, so that it takes as many lanes as each rank was dealt."""


class DealtTable(PlacementTable):
    """Gives each turn the placement that was dealt for it, unless that will not do."""

    def __init__(self, devices: Sequence[Device], lanes: bytes, width: int) -> None:
        super().__init__(devices)
        self._lanes = [
            [devices[number] for number in lanes[start : start + width]]
            for start in range(0, len(lanes), width)
        ]

    def turn_for(self, number: int, width: int) -> int:
        return number

    def choose(
        self, count: int, turn: int, taken: Sequence[Device] = (), avoided: Iterable[DeviceId] = ()
    ) -> list[Device]:
        lane, avoided = self._lanes[turn % len(self._lanes)], list(avoided)
        if count == len(lane) and not taken and not any(one.id in avoided for one in lane):
            return list(lane)
        return super().choose(count, turn, taken, avoided)


def deal(devices: Devices, layout: Layout, world_size: int) -> Iterator[Hand]:
    """Yield the hands of ranks 0 and up."""
    known, width, table = devices.map.devices, layout.width, devices.table
    each, first, avoided = (
        lanes_for(layout, len(known), world_size),
        devices.turn,
        devices.suspects(),
    )
    devices.turn = (first + world_size * each) % (1 << 32)
    if len(known) <= _MOST_IN_A_WHOLE_MAP or len(table.choose(width, first, (), avoided)) < width:
        yield Hand(known, b"", range(first, first + world_size * each, each), world_size)
        return
    ranks = -(-max(_LEAST_LANES_IN_A_HAND, _DEVICES_IN_A_HAND // width) // each)
    for rank in range(0, world_size, ranks):
        turns = range(first + rank * each, first + (rank + ranks) * each)
        chosen = [device for turn in turns for device in table.choose(width, turn, (), avoided)]
        own = {device.id: device for device in chosen}
        numbers = {id: number for number, id in enumerate(own)}
        yield Hand(
            list(own.values()),
            bytes(numbers[device.id] for device in chosen),
            range(-1, min(ranks, world_size - rank) * each - 1, each),  # A writer counts first.
            _writers_for(layout, len(own), each),
        )


@functools.cache
def _writers_for(layout: Layout, device_count: int, lanes: int) -> int:
    return next(n for n in itertools.count(1) if lanes_for(layout, device_count, n) <= lanes)
