"""Restoring a lost database from nodes that have credentials of their own."""

from dataclasses import replace

import pytest
import trio

from nvstore.base.checksum import block_checksums
from nvstore.base.errors import AccessDenied, WrongKey
from nvstore.protocol import codec
from nvstore.protocol.extents import Put
from nvstore.protocol.operating import BackUpToDevices, ClearAlarm, Drain, Retire
from nvstore.protocol.tenants import RevokeToken
from nvstore.protocol.upkeep import BACKUP_KEY_PREFIX
from nvstore.rpc.client import Endpoint
from nvstore_daemon.meta.backup import records
from nvstore_daemon.meta.backup.keeper import DeviceBackups
from nvstore_daemon.meta.backup.records import Ledger, Name, RecordKind
from nvstore_daemon.meta.backup.search import Search
from nvstore_daemon.storage import server as storage
from tests.backups.rig import come_back, lose_database
from tests.healing.rig import fill
from tests.simulation.network import Host
from tests.simulation.runner import simulate, simulated


def take_no_more_backups(monkeypatch):
    monkeypatch.setattr(DeviceBackups, "_is_due", lambda _: False)


@pytest.mark.parametrize("joined", [0, 4])
def test_nodes_that_joined_or_left_since_the_backup_stay_so(joined, monkeypatch):
    async def scenario(sim):
        client = await sim.client()
        written = await fill(sim, client, 4)
        unused = await sim.invite() if joined else None
        await sim.operate(BackUpToDevices())
        take_no_more_backups(monkeypatch)
        await sim.join("node1")
        superseded = sim.files["node1"]
        for node in ("node1", "node2", "node5", "node6"):
            await sim.join(node)
        await sim.restart("node1", "node2")
        sim.new_disk("node5")
        await sim.start("node5")
        await sim.until(lambda: sim.count("devices WHERE state = 'up' AND credential <> 0") >= 3)
        await sim.operate(Retire((), "node6"))
        await lose_database(sim)
        await sim.restart(*sim.nodes, "node5")
        await come_back(sim, clear=False)
        await sim.until(lambda: sim.count("devices WHERE state = 'up'") == 5)
        await trio.sleep(3)
        await sim.operate(ClearAlarm())
        for revoked in (superseded, sim.files["node6"]):
            with pytest.raises(WrongKey, match="revoked"):
                await sim.channel(revoked).connect()
        if unused:
            with pytest.raises(AccessDenied):
                await unused("late")
        device = (await sim.devices())["node3"].id
        await sim.admin.call(Drain((device,)))
        await sim.until(lambda: not sim.count(f"copies WHERE device = {device}"), 120)
        assert await (await sim.client(token=await sim.new_token())).files() == written

    simulate(scenario, f"joined {joined}", nodes=4, joined=joined, backup_to_devices=True)


@simulated(joined=3, backup_to_devices=True)
async def test_a_restore_after_a_change_of_key_needs_only_the_new_one(sim):
    written, token = await fill(sim, await sim.client(), 4), await sim.new_token()
    await sim.operate(BackUpToDevices())
    await sim.admin.call(RevokeToken(token.token))
    sim.change_keys(new := b"n" * 32, sim.cluster.key)
    await trio.sleep(10)
    sim.change_keys(new)
    await trio.sleep(3)
    await lose_database(sim)
    await sim.restart(*sim.nodes)
    await come_back(sim)
    assert await (await sim.client()).files() == written
    await sim.kill("meta")
    assert token.token in (await read_ledgers(sim)).revoked_tokens
    await sim.start("meta")


async def read_ledgers(sim):
    async with trio.open_nursery() as nursery:
        search = Search(
            Endpoint(sim.cluster, host := Host(sim.network, "meta"), sim.system), nursery
        )
        await search.run(sim.cluster.meta[0])
        found = await search.ledger()
        nursery.cancel_scope.cancel()
    host.die()
    return found


@simulated(joined=3, backup_to_devices=True)
async def test_a_node_cannot_revoke_others_with_a_ledger_of_its_own(sim):
    await fill(sim, await sim.client(), 2)
    token, own = await sim.new_token(), sim.files["node1"]
    await sim.operate(BackUpToDevices())
    forged = Ledger((token.token,), (), (sim.files["node2"].credential,))
    device = (await sim.devices())["node1"].id
    for number, content in enumerate((codec.encode(forged), records.sign_ledger(forged, own.keys))):
        key, blocks = (
            Name(RecordKind.LEDGER, sim.system.now_ns() + number).key,
            records.frame(content),
        )
        put = Put(device, key, key, 0, block_checksums([blocks], key, 0))
        await sim.channel(node="node1").call(put, payload=[blocks])
    await lose_database(sim)
    await come_back(sim)
    await trio.sleep(5)
    assert sim.count("tokens") == 1 and not sim.count("credentials WHERE revoked = 1")


@simulated(joined=3, backup_to_devices=True)
async def test_a_node_that_forges_its_part_of_a_backup_does_not_stop_a_restore(sim, monkeypatch):
    written = await fill(sim, await sim.client(), 2)
    await sim.operate(BackUpToDevices())
    await lose_database(sim)
    get, first_asked = storage._get, {}

    async def forged(devices, tenants, call, request):
        reply = await get(devices, tenants, call, request)
        forger = first_asked.setdefault(request.key, request.device)
        if request.device != forger or not request.key.startswith(BACKUP_KEY_PREFIX):
            return reply
        (blocks,) = call.reply_payload
        blocks[8:16] = b"\xc1forged!"
        return replace(reply, checksums=block_checksums([blocks], request.key, 0))

    monkeypatch.setattr(storage, "_get", forged)
    await sim.restart(*sim.nodes)
    assert "cannot be used" not in await come_back(sim)
    assert first_asked and await (await sim.client()).files() == written
