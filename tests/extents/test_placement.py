import itertools
from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from nvstore.extents.placement import PlacementTable
from nvstore.protocol.nodes import Device


def choose(devices, count, turn, taken=(), avoided=()):
    return PlacementTable(devices).choose(count, turn, taken, avoided)


def device(number, node, rack="", free=100):
    return Device(number, f"node{node}", rack, (), "", "up", 1000, 1000 - free)


@st.composite
def device_maps(draw):
    racks = draw(st.lists(st.sampled_from(["", "a", "b", "c"]), min_size=1, max_size=6))
    shapes = st.tuples(st.integers(0, len(racks) - 1), st.sampled_from([0, 1, 100, 1000]))
    drawn = draw(st.lists(shapes, max_size=12))
    return [device(n, node, racks[node], free) for n, (node, free) in enumerate(drawn)]


@given(device_maps(), st.integers(1, 3), st.integers(0, 1 << 32), st.integers(0, 1))
def test_copies_go_to_different_nodes_and_to_other_racks_while_those_have_room(
    devices, count, turn, kept
):
    taken = devices[:kept]
    chosen = taken + choose(devices, count, turn, taken)
    assert len(chosen) == len({one.node for one in chosen})
    assert len(chosen) == min(len(taken) + count, len({one.node for one in devices}))
    for position in range(len(taken), len(chosen)):
        racks = {one.rack for one in chosen[:position]} - {""}
        nodes = {one.node for one in chosen[:position]}
        roomy = [d for d in devices if d.node not in nodes and d.used_bytes < d.capacity_bytes]
        if best := [one for one in roomy if one.rack not in racks] or roomy:
            assert chosen[position] in best


@given(st.integers(3, 12), st.integers(0, 1 << 32))
def test_consecutive_extents_go_to_different_devices(count, start):
    devices = [device(number, number) for number in range(count)]
    firsts = [choose(devices, 1, start + turn)[0] for turn in range(50)]
    assert all(one != following for one, following in itertools.pairwise(firsts))


@given(device_maps(), st.integers(0, 1 << 32), st.sets(st.integers(0, 11)))
def test_avoiding_devices_is_the_same_as_not_having_them(devices, turn, avoided):
    others = [one for one in devices if one.id not in avoided]
    assert choose(devices, 3, turn, avoided=avoided) == choose(others, 3, turn)


def test_a_writer_in_a_large_cluster_uses_few_daemons_at_a_time_and_all_in_the_end():
    table = PlacementTable(replace(device(n, n // 10), addresses=(str(n),)) for n in range(1000))

    def used(numbers):
        return {one.id for n in numbers for one in table.choose(2, table.turn_for(n, 2))}

    assert 32 <= len(used(range(1024))) <= 64
    assert len(used(range(0, 1 << 17, 31))) == 1000


def test_devices_fill_in_proportion_to_their_free_space():
    devices = [device(1, 1, free=100), device(2, 2, free=300), device(3, 3, free=600)]
    shares = Counter(choose(devices, 1, turn)[0].id for turn in range(1000))
    assert all(abs(shares[n] - share) < 10 for n, share in {1: 100, 2: 300, 3: 600}.items())
