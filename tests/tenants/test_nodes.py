"""What a node's credential reaches, asked over bare connections as a changed daemon would."""

import importlib
import pkgutil
from dataclasses import replace

import pytest
import trio

import nvstore.protocol
from nvstore.base.address import STORAGE_PORT, Address
from nvstore.base.checksum import BLOCK_BYTES, block_checksums
from nvstore.base.errors import AccessDenied, Busy, Error, Unsupported, WrongKey
from nvstore.base.node_keys import NODE_KEYS
from nvstore.base.units import KIB
from nvstore.protocol import files, grants
from nvstore.protocol.extents import Get, Put, make_key
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.joining import AssignDevice
from nvstore.protocol.nodes import DeviceReport, GetDeviceMap, GetStatus, Heartbeat, ReportDamage
from nvstore.protocol.operating import Drain, Retire
from nvstore.protocol.request import REQUESTS
from nvstore.protocol.upkeep import REPACK_KEYS, Check, ListCopies, Repacked
from nvstore.rpc.client import Channel, Endpoint
from nvstore.rpc.server import Server
from nvstore_daemon.storage import server as storage
from nvstore_daemon.storage.rebuilding import Rebuilder
from nvstore_daemon.storage.tenants import TenantAccess
from tests.healing.rig import fill
from tests.simulation.network import Host
from tests.simulation.runner import simulated
from tests.tenants.test_access import contents, example

for module in pkgutil.iter_modules(nvstore.protocol.__path__):
    importlib.import_module(f"nvstore.protocol.{module.name}")

ABOUT_ITSELF = {"Heartbeat", "ListOwnDevices", "RetireOwnDevice", "UnlockDevice"}
WHEN_ORDERED = {"ReportDamage", "Get", "GetMany", "Put", "PutMany"}
FREELY = {"GetDeviceMap", "OpenReadQueue"}
"""Each read on a queue takes a grant. A request in none of these must be refused outright."""
OUTRIGHT = "a node's credential only serves its drives"


async def outcome(channel, request, origin, payload=()):
    try:
        await channel.call(request, origin, payload)
    except Error as error:
        assert "internal error" not in str(error)
        return error
    return None


def put_of(device, key, grant=b""):
    checksums = block_checksums([bytes(BLOCK_BYTES)], key, 0)
    return Put(device, key, key, 0, checksums, grant=grant, upkeep=True)


async def extent_of(client, name):
    inode = (await client.stat(name)).inode
    return (await client.call(files.GetMap(inode, 0, 1))).maps[0].extents[0]


def watch_daemons(monkeypatch):
    """Return all that each daemon is told of tokens and other nodes, by its credential."""
    learnt = {}

    def remembered(endpoint):
        learnt[endpoint.cluster.credential] = (made := TenantAccess(endpoint)).passes
        return made

    monkeypatch.setattr(storage, "TenantAccess", remembered)
    return learnt


@simulated(joined=2, layout="3")
async def test_every_request_but_a_node_s_own_is_refused(sim):
    client = await sim.client()
    await client.write("secret", b"of the volume")
    extent, devices = await extent_of(client, "secret"), await sim.devices()
    await trio.sleep(2)
    before, lease = contents(sim), RequestOrigin(client.fs.lease.granted.lease, 1 << 20)
    served, answered = set(), set()
    for node in (None, "node2", "node3"):  # The server, a joined node, and one with the key.
        device = devices[node or "node2"]
        key = next(copy.key for copy in extent.copies if copy.device == device.id)
        put = put_of(device.id, make_key(7, 7))
        aimed = {
            "device": device.id,
            "node": device.node,
            "key": key,
            "keys": (key,),
            "puts": (put,),
            "first_block": 0,
            "ranges": storage.RANGE.pack(0, 0, 1),
        }
        for kind in REQUESTS.values():
            request, name = example(kind), kind.__name__
            if name in ABOUT_ITSELF | WHEN_ORDERED:
                request = replace(request, **{f: aimed[f] for f in aimed if hasattr(request, f)})
            payload = [bytes(BLOCK_BYTES)] if name in ("Put", "PutMany") else []
            channel = sim.channel(sim.files["node1"], node)
            error = await outcome(channel, put if kind is Put else request, lease, payload)
            if isinstance(error, Unsupported) and "does not answer request" in str(error):
                continue
            served.add(name)
            if name in FREELY:
                answered.add(name)
                assert not isinstance(error, AccessDenied), name
            else:
                assert isinstance(error, AccessDenied), (name, node, error)
                assert (OUTRIGHT in str(error)) != (name in ABOUT_ITSELF | WHEN_ORDERED), name
    assert answered == FREELY and contents(sim) == before
    # Only mounts answer the first, and the simulation's daemons count no traffic.
    unserved = {kind.__name__ for kind in REQUESTS.values() if kind.__module__.endswith(".control")}
    assert {kind.__name__ for kind in REQUESTS.values()} - served == unserved | {"GetTraffic"}


@simulated(joined=3)
async def test_a_node_cannot_speak_for_another_s_device_until_it_is_assigned(sim):
    client, file = await sim.client(), sim.files["node1"]
    written, theirs = await fill(sim, client, 4), (await sim.devices())["node2"]
    report = DeviceReport(theirs.id, "stolen", 1, 1, witness=1 << 40, problem="failed")
    beat = Heartbeat("node1", "", ("node1:1",), "", (report,), joined_ns=file.joined_ns)
    orders = await sim.channel(file).call(beat)
    assert (orders.devices, orders.foreign, orders.passes) == ((), (theirs.id,), None)
    for forged in (replace(beat, node="node2"), replace(beat, joined_ns=0)):
        with pytest.raises(AccessDenied, match="another node's"):
            await sim.channel(file).call(forged)
    assert (await sim.devices())["node2"].daemon == theirs.daemon
    assert (await sim.status()).health == "ok"
    with pytest.raises(Busy, match="is serving"):
        await sim.admin.call(AssignDevice(theirs.id, "node1"))

    await sim.kill("node2")
    await sim.join("node4")
    sim.disks["node4"] = sim.disks.pop("node2")
    await sim.start("node4")
    await trio.sleep(8)
    assert not (await sim.devices())["node2"].is_up
    await sim.admin.call(AssignDevice(theirs.id, "node4"))
    await sim.until(lambda: sim.count("devices WHERE node = 'node4' AND state = 'up'"))
    await sim.kill("node1")
    assert await client.files() == written


@simulated(joined=2)
async def test_nothing_that_a_node_learns_opens_another_daemon(sim, monkeypatch):
    learnt, own, token = watch_daemons(monkeypatch), sim.files["node1"], await sim.new_token()
    await sim.restart("node1")
    await trio.sleep(2)
    passes = learnt[own.credential]
    assert passes.keys() == {token.token, own.key_id, sim.files["node2"].key_id}
    known = {own.key} | {one.secret for one in passes.values()}
    known |= {one.signer[at : at + 32] for one in passes.values() for at in (0, 32)}
    for key in known:
        for posed in (sim.cluster, token, sim.files["node2"]):
            for node in (None, "node2", "node3"):
                with pytest.raises(WrongKey):
                    await sim.channel(replace(posed, key=key), node).connect()


@pytest.mark.parametrize("posed", ["meta", "node2"])
@simulated(joined=2)
async def test_a_node_cannot_answer_at_another_s_address(sim, monkeypatch, posed):
    learnt, own, token = watch_daemons(monkeypatch), sim.files["node1"], await sim.new_token()
    await sim.restart("node1")
    await trio.sleep(2)
    await sim.kill(posed)
    endpoint = Endpoint(own, Host(sim.network, posed), sim.system)
    address = sim.cluster.meta[0] if posed == "meta" else Address(posed, STORAGE_PORT)
    async with trio.open_nursery() as nursery:
        server = Server(endpoint, {}, passes=learnt[own.credential])
        nursery.start_soon(server.serve, await endpoint.network.listen(address))
        for caller in (sim.cluster, token, sim.files["node2"]):
            with pytest.raises(WrongKey):
                await sim.channel(caller, None if posed == "meta" else posed).connect()
            as_itself = Endpoint(caller, Host(sim.network, "bare"), sim.system)
            await Channel(as_itself, [address], nursery, credential=own.credential).connect()
        nursery.cancel_scope.cancel()


@simulated(joined=2, layout="3")
async def test_a_node_and_a_token_together_cannot_make_a_grant(sim, monkeypatch):
    learnt = watch_daemons(monkeypatch)
    await sim.restart("node1")
    await (owner := await sim.client()).write("secret", b"of the first volume")
    await sim.create_volume("other", sim.layout)
    token, extent = await sim.new_token("other"), await extent_of(owner, "secret")
    await trio.sleep(2)
    checker = learnt[sim.files["node1"].credential][token.token].signer
    devices, now_ns = await sim.devices(), sim.system.now_ns()
    credentials = {device.id: device.credential for device in devices.values()}
    (real,) = sim.query("SELECT signer FROM tokens")[0]
    for node in ("node2", "node3"):
        (copy,) = (copy for copy in extent.copies if copy.device == devices[node].id)
        for signer in (checker[:32], checker[32:], bytes(real)):
            issuer = grants.Issuer(signer, now_ns, credentials)
            for grant in (
                issuer.for_extent(extent.id, 1, credentials),
                issuer.for_lease(int.from_bytes(extent.id[:8])),
            ):
                into = [memoryview(bytearray(BLOCK_BYTES))]
                asked = sim.channel(token, node).call(
                    Get(copy.device, copy.key, 0, 1, grant), into=into
                )
                if signer == real:
                    await asked
                else:
                    with pytest.raises(AccessDenied):
                        await asked


@simulated(joined=3, layout="2")
async def test_an_order_lets_a_node_read_and_store_only_what_it_names(sim, monkeypatch):
    orders = []

    async def noted(self, call, request, repack=Rebuilder.repack):
        orders.append((self._peers._endpoint.cluster, request))
        return await repack(self, call, request)

    monkeypatch.setattr(Rebuilder, "repack", noted)
    await sim.restart(*sim.nodes)
    client = await sim.client()
    await client.write("other", b"not in the order")
    await client.write("thin", data := sim.random.randbytes(400 * KIB))
    await client.truncate("thin", 100 * KIB)
    await sim.until(lambda: orders, 300)
    await sim.await_collection()
    assert await client.read("thin") == data[: 100 * KIB]
    (file, order), devices = orders[0], await sim.devices()
    other = await extent_of(client, "other")
    copy = next(copy for copy in other.copies if copy.device != devices[file.node].id)
    peer = sim.channel(file, next(d.node for d in devices.values() if d.id == copy.device))
    for grant in (order.grant, order.sources[0].grant):
        with pytest.raises(AccessDenied):
            await peer.call(Get(copy.device, copy.key, 0, 1, grant))
    last, block = order.first_serial + REPACK_KEYS - 1, [bytes(BLOCK_BYTES)]
    await peer.call(put_of(copy.device, make_key(order.lease, last), order.grant), payload=block)
    for key in (make_key(order.lease, last + 1), make_key(order.lease + 1, last)):
        with pytest.raises(AccessDenied):
            await peer.call(put_of(copy.device, key, order.grant), payload=block)
    with pytest.raises(AccessDenied, match="not ordered"):
        await sim.channel(file).call(ReportDamage(copy.key))
    await sim.channel(file).call(ReportDamage(order.sources[0].copies[0].key))


@simulated(joined=3)
async def test_a_node_cannot_pass_off_other_copies_as_what_it_made(sim, monkeypatch):
    client, lies = await sim.client(), []
    await client.write("other", kept := sim.random.randbytes(100 * KIB))
    other = await extent_of(client, "other")

    async def lying(self, call, request):
        lies.append(request)
        return Repacked(replace(other, id=make_key(request.lease, request.first_serial)))

    monkeypatch.setattr(Rebuilder, "repack", lying)
    await sim.restart(*sim.nodes)
    await client.write("thin", data := sim.random.randbytes(400 * KIB))
    await client.truncate("thin", 100 * KIB)
    before = await extent_of(client, "thin")
    await sim.until(lambda: lies, 300)
    await trio.sleep(5)
    assert await extent_of(client, "thin") == before
    assert await (await sim.client()).files() == {"other": kept, "thin": data[: 100 * KIB]}


@pytest.mark.parametrize("joined", [2, 5])
@simulated(nodes=5, layout="2+1", joined=0)
async def test_nodes_move_to_credentials_under_a_token_s_client_and_still_repair(sim, joined):
    client = await sim.client(token=await sim.new_token(), mount=True)
    written = await fill(sim, client, 3, 300 * KIB)
    assert await client.files() == written
    for node in sim.nodes[:joined]:
        await sim.join(node)
        await sim.restart(node)
        written |= await fill(sim, client, 1, 300 * KIB, node)
        assert await client.files() == written
    await sim.until(lambda: sim.count("devices WHERE credential <> 0") == joined)
    await sim.admin.call(Drain(((await sim.devices())["node1"].id,)))
    await sim.until(
        lambda: not sim.count("copies JOIN devices ON id = device WHERE node = 'node1'")
    )
    await sim.kill("node1", "node2")
    assert await client.read_many(written) == list(written.values())


@simulated(nodes=4, joined=3)
async def test_removing_a_node_revokes_its_credential_everywhere_within_seconds(sim, monkeypatch):
    learnt, file = watch_daemons(monkeypatch), sim.files["node1"]
    await sim.restart("node2")
    await trio.sleep(2)
    channels = [sim.channel(file, node) for node in (None, "node2", "node4")]
    for channel in channels:
        await channel.connect()
    await sim.operate(Retire((), "node1"))
    await trio.sleep(3)
    assert NODE_KEYS + file.credential not in learnt[sim.files["node2"].credential]
    for channel in channels:
        with pytest.raises(WrongKey, match="revoked"):
            await channel.call(GetDeviceMap())
    await sim.restart("meta", down_s=1)
    await sim.status()
    await trio.sleep(8)
    assert not sim.count("nodes WHERE name = 'node1'")
    with pytest.raises(WrongKey, match="revoked"):
        await channels[0].connect()


@simulated(joined=3)
async def test_a_joined_daemon_starts_and_serves_while_the_server_is_down(sim):
    device = (await sim.devices())["node1"].id
    await sim.kill("meta")
    await sim.restart("node1")
    assert not (await sim.channel(node="node1").call(Check(device, (), False))).damage


@simulated(nodes=4, joined=3)
async def test_a_change_of_key_reaches_joined_nodes_and_ends_the_old_one(sim):
    tenant = await sim.client(token=await sim.new_token())
    written, old, old_node = await fill(sim, tenant, 4), sim.cluster, sim.files["node1"]
    sim.change_keys(new := b"n" * 32, old.key)
    await trio.sleep(3)
    written |= await fill(sim, await sim.client(token=old), 4, prefix="during")
    sim.change_keys(new)
    await trio.sleep(3)
    await sim.restart("meta", *sim.nodes)
    device = (await sim.devices())["node1"].id
    for file, node, request in (
        (old, "node1", ListCopies(device, b"")),
        (old, None, GetStatus()),
        (old_node, None, GetDeviceMap()),
        (old_node, "node2", GetDeviceMap()),
    ):
        await trio.sleep(1)
        with pytest.raises(WrongKey):
            await sim.channel(file, node).call(request)
    await sim.admin.call(Drain((device,)))
    await sim.until(lambda: not sim.count(f"copies WHERE device = {device}"), 120)
    assert await tenant.files() == written == await (await sim.client()).files()
