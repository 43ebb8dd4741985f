"""Which devices get the copies of an extent: a pure function of the device map.

Devices lie side by side on a line, each as long as it has free space, in order of rack and node. A
node or a rack is then one stretch of the line. A choice cuts out the few stretches that it must
avoid, and finds a point on the rest by bisection, so it takes as long among 1,000 devices as 10.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from nvstore.protocol.extents import DeviceId
from nvstore.protocol.nodes import Device

PLACEMENT_TRIES = 5
"""How often a writer stores data whose commit finds it misplaced, before it gives up."""

# Multiples of these irrationals spread evenly over [0, 1) and never fall close together twice
# running, so consecutive extents go to different devices and each device still gets its share.
# Each copy or shard has its own, or those that shared one would crowd the same devices.
_PRIMES = (2, 3, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71)
_STRIDES = (0.6180339887498949, *(math.sqrt(prime) % 1 for prime in _PRIMES))

_DAEMONS_AT_ONCE = 64
_EXTENTS_BEFORE_MOVING = 1024

_Stretch = tuple[int, int]


class PlacementTable:
    """The devices that may be chosen. Build it once for each map."""

    def __init__(self, candidates: Iterable[Device]) -> None:
        ordered = sorted(candidates, key=lambda device: (device.rack, device.node))
        self.node_count = len({device.node for device in ordered})
        self._daemon_count = len({device.addresses for device in ordered})
        roomy, full = [d for d in ordered if d.free_bytes], [d for d in ordered if not d.free_bytes]
        self._lines = (_Line(roomy), _Line(full))

    def turn_for(self, number: int, width: int) -> int:
        """Return the turn of a writer's `number`th extent.

        In a large cluster a writer goes round a few turns for a while, and so needs few sockets.
        """
        if self._daemon_count <= _DAEMONS_AT_ONCE:
            return number
        turns = _DAEMONS_AT_ONCE // width
        return number // _EXTENTS_BEFORE_MOVING * turns + number % turns

    def choose(
        self, count: int, turn: int, taken: Sequence[Device] = (), avoided: Iterable[DeviceId] = ()
    ) -> list[Device]:
        """Return up to `count` devices for this turn, weighted by free space.

        No two share a node, with each other or with `taken`, and they spread as evenly as they can
        over the racks that have room.
        """
        chosen, avoided = list(taken), list(avoided)
        roomy, full = self._lines
        for _ in range(count):
            position = turn * _STRIDES[len(chosen) % len(_STRIDES)] % 1
            device = roomy.pick(position, chosen, avoided) or full.pick(position, chosen, avoided)
            if device is None:
                break
            chosen.append(device)
        return chosen[len(taken) :]


class _Line:
    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._ends = list(itertools.accumulate(device.free_bytes or 1 for device in devices))
        self._of_device: dict[DeviceId, _Stretch] = {}
        self._of_node: dict[str, _Stretch] = {}
        self._of_rack: dict[str, _Stretch] = {}
        for device, own in zip(devices, itertools.pairwise([0, *self._ends]), strict=True):
            self._of_device[device.id] = own
            self._of_node[device.node] = (self._of_node.get(device.node, own)[0], own[1])
            self._of_rack[device.rack] = (self._of_rack.get(device.rack, own)[0], own[1])

    def pick(
        self, position: float, others: Sequence[Device], avoided: Sequence[DeviceId]
    ) -> Device | None:
        barred = [self._of_node.get(device.node) for device in others]
        barred += map(self._of_device.get, avoided)
        racks = Counter(device.rack for device in others if device.rack)
        for most in sorted({0, *racks.values()}):
            crowded = [self._of_rack.get(rack) for rack, held in racks.items() if held > most]
            if device := self._outside(position, sorted(filter(None, barred + crowded))):
                return device
        return None

    def _outside(self, position: float, cut: Sequence[_Stretch]) -> Device | None:
        """Return the device at this share of what is left. The stretches may overlap."""
        left, reached = [], 0
        for start, end in cut:
            if start > reached:
                left.append((reached, start))
            reached = max(reached, end)
        left.append((reached, self._ends[-1] if self._ends else 0))
        length = sum(end - start for start, end in left)
        distance = min(int(position * length), length - 1)
        for start, end in left:
            if 0 <= distance < end - start:
                return self._devices[bisect.bisect(self._ends, start + distance)]
            distance -= end - start
        return None


class RackLimits:
    """How many of an extent's copies the fullest rack holds, when they are spread best."""

    def __init__(self, known: Iterable[Device]) -> None:
        nodes = {(device.rack, device.node) for device in known if device.is_in_pool}
        self._sizes = list(Counter(rack or (node,) for rack, node in nodes).values())
        self._by_width: dict[int, int] = {}

    def for_width(self, width: int) -> int:
        if width not in self._by_width:
            fitting = (n for n in range(1, width) if sum(min(n, s) for s in self._sizes) >= width)
            self._by_width[width] = next(fitting, width)
        return self._by_width[width]
