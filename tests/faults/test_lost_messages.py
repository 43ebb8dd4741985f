"""Metadata requests and replies that are dropped, delayed and repeated."""

import pytest
import trio

from nvstore.base.errors import Error, Unavailable
from nvstore.protocol.files import Commit, Create, Remove, Rename, SetAttr
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.slices import APPEND
from tests.simulation.cluster import NODES
from tests.simulation.network import Fault
from tests.simulation.runner import simulated

LONGER_THAN_A_CONNECTION_WAITS_S = 8.0
FATES = [Fault.DROP, Fault.REPEAT, LONGER_THAN_A_CONNECTION_WAITS_S]


def record(writer, number):
    return (b"%d:%d:" % (writer, number)).ljust(20 + number * 997 % 9000, b"x") + b"\n"


async def append_records(client, writer, count):
    handle = await client.open("log", writable=True)
    for number in range(count):
        await handle.write(APPEND, record(writer, number))
        if number % 3 != 1:
            await handle.sync()
    await handle.sync()


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("reply", [False, True])
@pytest.mark.parametrize("fate", FATES)
@simulated
async def test_every_change_happens_once_whatever_befalls_its_messages(sim, fate, reply, restart):
    client = await sim.client(mount=True)

    async def meddled(request, function, *arguments):
        sent = sim.network.once(request, fate, reply=reply)
        call = sim.background(function, *arguments)
        await sent.wait()
        if restart:
            await sim.restart("meta")
        return await call.get()

    handle = await meddled(Create, client.create, "new")
    await handle.write(APPEND, b"one ")
    await meddled(Commit, handle.sync)
    await meddled(SetAttr, client.truncate, "new", 3)
    await client.write("new", b", two", APPEND)
    await meddled(Rename, client.fs.rename, Rename(ROOT_INODE, b"new", ROOT_INODE, b"log"))
    await client.write("new", b"doomed")
    await meddled(Remove, client.remove, "new")
    await client.write("new", b"kept")
    await trio.sleep(LONGER_THAN_A_CONNECTION_WAITS_S)
    assert await (await sim.client()).files() == {"log": b"one, two", "new": b"kept"}


@pytest.mark.parametrize("run", range(2))
@simulated
async def test_numbered_appends_appear_once_and_whole_through_faults_and_restarts(sim, run):
    clients = [await sim.client(mount=bool(number)) for number in range(3)]
    await clients[0].write("log", b"")
    odds = {None: 85, Fault.DROP: 4, Fault.REPEAT: 6, 0.3: 4, LONGER_THAN_A_CONNECTION_WAITS_S: 1}
    sim.network.meddlers.append(lambda _: sim.random.choices([*odds], [*odds.values()])[0])
    writers = [sim.background(append_records, one, n, 40) for n, one in enumerate(clients)]
    while not all(writer.settled for writer in writers):
        await trio.sleep(sim.random.uniform(0, 4))
        daemons = sim.random.choice([["meta"], [sim.random.choice(NODES)], ["meta", *NODES]])
        await sim.restart(*daemons, down_s=sim.random.random())
    for writer in writers:
        await writer.get()
    sim.network.meddlers.clear()
    await sim.await_collection()
    for client in clients:
        lines = (await client.read("log")).splitlines(keepends=True)
        assert len(lines) == 3 * 40
        for writer in range(3):
            own = [line for line in lines if line.startswith(b"%d:" % writer)]
            assert own == [record(writer, number) for number in range(40)]


@simulated
async def test_a_request_that_was_given_up_cannot_undo_a_later_write(sim):
    client = await sim.client()
    await client.write("file", b"old")
    sim.network.once(SetAttr, 20.0)
    with trio.move_on_after(1):
        await client.truncate("file", 0)
    await client.write("file", b"synced later")
    await trio.sleep(25)
    assert await client.read("file") == b"synced later"


@simulated
async def test_a_commit_that_timed_out_cannot_overwrite_a_later_one(sim):
    client = await sim.client(io_timeout_s=2)
    await client.write("file", b"first")
    sim.network.once(Commit, 7.0)
    with pytest.raises(Unavailable):
        await client.write("file", b"stale")
    await client.write("file", b"final")
    await trio.sleep(10)
    assert await client.read("file") == b"final"
    await sim.await_collection()


@simulated
async def test_a_refusal_is_repeated_though_its_cause_has_gone(sim):
    client, other = await sim.client(), await sim.client()
    refused = sim.network.once(Remove, LONGER_THAN_A_CONNECTION_WAITS_S, reply=True)
    removal = sim.background(client.remove, "file")
    await refused.wait()
    await other.write("file", b"made afterwards")
    with pytest.raises(Error, match="does not exist"):
        await removal.get()
    assert await other.files() == {"file": b"made afterwards"}
