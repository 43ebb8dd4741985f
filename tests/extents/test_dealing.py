"""The ranks of a large save load all drives alike, and each is told of only a few."""

from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from nvstore.extents.dealing import DealtTable, deal
from nvstore.extents.placement import PlacementTable
from nvstore.extents.runs import RunPlan, lanes_for
from nvstore.protocol.layout import Layout
from nvstore.protocol.nodes import Device, DeviceMap


def view(known, table, turn):
    return SimpleNamespace(
        map=DeviceMap(tuple(known)),
        by_id={device.id: device for device in known},
        table=table,
        turn=turn,
        suspects=list,
        is_trusted=lambda _: True,
    )


@pytest.mark.parametrize("ranks", [512, 24_573])
def test_each_of_a_thousand_drives_gets_about_its_share(ranks):
    layout = Layout(2)
    random, uses, dealt = Random(1), Counter(), 0
    known = [
        Device(
            random.getrandbits(63), f"n{n // 8}", f"r{n // 80}", (f"a{n}",), "", "up", 15 << 40, 0
        )
        for n in range(1000)
    ]
    for hand in deal(view(known, PlacementTable(known), 12345), layout, ranks):
        assert 10 <= len(hand.devices) <= 32
        table = DealtTable(hand.devices, hand.lanes, layout.width)
        lanes = lanes_for(layout, len(hand.devices), hand.writers)
        for turn in hand.turns:
            own, plan = view(hand.devices, table, turn), RunPlan(bytes(14), layout, lanes)
            for number in range(lanes):
                targets = plan.place(own, [number])[0].targets.values()
                assert len({device.rack for device in targets}) == layout.width
                uses.update(device.id for device in targets)
            dealt += 1
    assert dealt == ranks
    assert max(uses.values()) <= 1.25 * uses.total() / len(known) + 2
