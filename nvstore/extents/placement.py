"""Which devices get the copies of an extent: a pure function of the device map."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from nvstore.protocol.nodes import Device

# Multiples of these irrationals spread evenly over [0, 1) and never fall close together twice
# running, so consecutive extents go to different devices and each device still gets its share.
_STRIDES = (0.6180339887498949, 0.41421356237309515, 0.7320508075688772)


def choose(
    candidates: Sequence[Device], count: int, turn: int, taken: Sequence[Device] = ()
) -> list[Device]:
    """Return up to `count` devices for the `turn`th extent, weighted by free space.

    No two share a node, with each other or with `taken`, and they spread as evenly as they can
    over the racks that have room.
    """
    chosen = list(taken)
    for _ in range(count):
        nodes, racks = {d.node for d in chosen}, [d.rack for d in chosen if d.rack]
        candidates = [device for device in candidates if device.node not in nodes]
        best = [device for device in candidates if device.free_bytes] or candidates
        if not best:
            break
        if racks:
            fewest = min(racks.count(device.rack) for device in best)
            best = [device for device in best if racks.count(device.rack) == fewest]
        bounds = list(itertools.accumulate(device.free_bytes or 1 for device in best))
        position = turn * _STRIDES[len(chosen) % len(_STRIDES)] % 1
        chosen.append(best[min(bisect.bisect(bounds, position * bounds[-1]), len(best) - 1)])
    return chosen[len(taken) :]


def most_in_a_rack(pool: Iterable[Device], width: int) -> int:
    """How many of an extent's copies the fullest rack holds, when they are spread best."""
    nodes = {(device.rack, device.node) for device in pool}
    sizes = Counter(rack or (node,) for rack, node in nodes).values()
    fitting = (most for most in range(1, width) if sum(min(most, n) for n in sizes) >= width)
    return next(fitting, width)
