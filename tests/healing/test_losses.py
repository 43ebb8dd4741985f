"""What fsck says of bytes that cannot be read."""

import trio

from nvstore.protocol.volumes import CreateSnapshot
from tests.simulation.cluster import VOLUME
from tests.simulation.runner import simulated


@simulated(nodes=1, layout="1")
async def test_bytes_on_a_failed_device_are_not_called_lost_since_it_may_return(sim):
    client = await sim.client(io_timeout_s=2)
    await client.write("file", b"kept")
    sim.disks["node1"].failing.add("flush")
    sim.background(client.write, "other", b"fails the device")
    await trio.sleep(5)
    assert [(loss.path, loss.may_return) for loss in await sim.fsck()] == [(b"/file", True)]
    await sim.restart("node1")
    await trio.sleep(2)
    assert await client.read("file") == b"kept"


@simulated(nodes=1, layout="1")
async def test_a_snapshot_is_named_though_the_live_file_is_open_and_has_no_name(sim):
    client = await sim.client(mount=True)
    await client.write("file", b"in the snapshot")
    await sim.admin.call(CreateSnapshot(VOLUME, "old"))
    await client.open("file")
    await client.remove("file")
    await sim.kill("node1")
    await trio.sleep(6)
    assert [(loss.snapshot, loss.path) for loss in await sim.fsck()] == [("old", b"/file")]
