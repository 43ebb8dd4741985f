"""A run repeats a few placements, so any unevenness among those lasts for all of it."""

from collections import Counter

import pytest

from nvstore.extents.placement import PlacementTable
from nvstore.extents.runs import RunPlan, lanes_for
from nvstore.protocol.layout import Layout
from nvstore.protocol.nodes import Device
from nvstore.protocol.runs import MAX_RUN_EXTENTS
from tests.extents.test_dealing import view


@pytest.mark.parametrize("turn", range(0, 1000, 50))
def test_a_run_of_one_copy_loads_eight_drives_about_alike(turn):
    known = [Device(n, f"n{n}", "", (f"a{n}",), "", "up", 1 << 40, 0) for n in range(8)]
    devices, layout = view(known, PlacementTable(known), turn), Layout(1)
    plan, uses = RunPlan(bytes(14), layout, lanes_for(layout)), Counter()
    for number in range(MAX_RUN_EXTENTS):
        uses.update(device.id for device in plan.place(devices, [number])[0].targets.values())
    assert max(uses.values()) <= 1.25 * MAX_RUN_EXTENTS / len(known)
