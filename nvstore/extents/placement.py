"""Which devices get the copies of an extent: a pure function of the device map."""

import bisect
import itertools
from collections.abc import Sequence

from nvstore.protocol.nodes import Device

# Multiples of these irrationals spread evenly over [0, 1) and never fall close together twice
# running, so consecutive extents go to different devices and each device still gets its share.
_STRIDES = (0.6180339887498949, 0.41421356237309515, 0.7320508075688772)


def choose(
    candidates: Sequence[Device], count: int, turn: int, taken: Sequence[Device] = ()
) -> list[Device]:
    """Return up to `count` devices for the `turn`th extent, weighted by free space.

    No two share a node, with each other or with `taken`, nor a rack while another rack has room.
    """
    chosen = list(taken)
    for _ in range(count):
        nodes, racks = {d.node for d in chosen}, {d.rack for d in chosen if d.rack}
        candidates = [device for device in candidates if device.node not in nodes]
        best = [d for d in candidates if d.rack not in racks and _free(d)] or candidates
        if not best:
            break
        bounds = list(itertools.accumulate(_free(device) or 1 for device in best))
        position = turn * _STRIDES[len(chosen) % len(_STRIDES)] % 1
        chosen.append(best[min(bisect.bisect(bounds, position * bounds[-1]), len(best) - 1)])
    return chosen[len(taken) :]


def _free(device: Device) -> int:
    return max(0, device.capacity_bytes - device.used_bytes)
