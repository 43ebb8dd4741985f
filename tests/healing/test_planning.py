from nvstore.extents import placement
from nvstore.protocol.extents import Copy, Extent
from nvstore.protocol.nodes import Device
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.ops.moves import Pool


def test_the_repairs_of_a_large_pool_share_one_table_and_spread_over_other_racks(monkeypatch):
    states, tables, table = {0: "failed"}, [], placement.PlacementTable
    pool = Pool(
        [
            Device(n, f"n{n // 10}", f"r{n // 100}", (), "", states.get(n, "up"), 1 << 40, 0)
            for n in range(1000)
        ],
        grace_s=600,
    )
    monkeypatch.setattr(placement, "PlacementTable", lambda known: tables.append(1) or table(known))
    copies = (Copy(b"lost", 0), Copy(b"left", 500))
    extents = [Extent(number.to_bytes(16), 1 << 22, copies, bytes(8)) for number in range(300)]
    targets = [pool.plan(ExtentRow(one, 2, frozenset(), False), {1, 2}).target for one in extents]
    assert len(tables) == 1
    assert len({device.id for device in targets}) > 250
    assert not any(device.rack == "r5" or device.id < 3 for device in targets)
