"""A login is renewed, lapses and is revoked under a mount that uses it."""

import logging
import stat
from dataclasses import replace

import pytest
import trio

from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import AccessDenied, Error, NotADirectory, NotFound, ReadOnly, WrongKey
from nvstore.protocol.files import Create
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.locks import Lock, LockMode, SetLock
from nvstore.protocol.operating import BackUpToDevices
from nvstore.protocol.tenants import RevokeToken
from nvstore.rpc.crowding import Crowded
from nvstore.rpc.dialing import dial_any
from nvstore_daemon.meta.backup.keeper import DeviceBackups
from nvstore_daemon.meta.ops import logins
from tests.backups.rig import come_back, lose_database
from tests.login.rig import LIFE_S, RULE, SingleSignOn
from tests.simulation.runner import simulated

EXCLUSIVE = Lock(1, True, LockMode.EXCLUSIVE)


@pytest.fixture
def site(tmp_path):
    with SingleSignOn(tmp_path) as made:
        yield made


@simulated
async def test_locks_and_open_files_outlast_renewals_and_outages(sim, site):
    await site.start(sim)
    await site.log_in(life_s=15)
    mount, first = await site.mount(), await site.tokens()
    handle = await mount.create("held")
    await mount.call(SetLock(handle.file.inode, EXCLUSIVE))

    for turn in range(6):
        await handle.write(turn, b"%d" % turn)
        await (sim.restart("meta", down_s=6) if turn == 2 else trio.sleep(6))
        if turn == 4:
            site.identity.unlink()
        await trio.sleep(4)
        site.identity.write_text(site.sign(life_s=15))

    await handle.sync()
    other = await sim.client()
    assert await other.read("/ana/held") == b"012345"
    assert (await other.call(SetLock(handle.file.inode, EXCLUSIVE))).lock
    assert await site.tokens() == first


@simulated
async def test_a_login_lapses_with_its_identity_and_comes_back_with_it(sim, site):
    await site.start(sim)
    await site.log_in(life_s=10)
    mount = await site.mount()
    await mount.write("file", data := sim.random.randbytes(300_000))

    await site.lapses(mount, 10 + LIFE_S + 2)
    with pytest.raises(AccessDenied, match=r"login has lapsed.* has expired"):
        await site.mount()

    site.identity.write_text(site.sign())
    await sim.until(lambda: sim.count("tokens"))
    await trio.sleep(1)
    assert await mount.read("file") == data
    await mount.write("more", data)


@simulated
async def test_a_process_that_starts_after_the_lapse_logs_in_by_itself(sim, site):
    await site.start(sim)
    await site.log_in()
    await sim.until(lambda: not sim.count("tokens"))

    await (await site.mount()).write("file", b"data")

    assert await site.tokens() == [ClusterFile.load(site.path).token]


@pytest.mark.parametrize("fate", ["mounted", "idle", "revoked"])
@simulated(backup_to_devices=True)
async def test_a_token_that_a_restore_lost_is_replaced_at_once(sim, site, fate, monkeypatch):
    await site.start(sim, life_s=3600)
    await site.ask(site.sign(), read_only=True)  # So that the backup has the directory.
    await sim.operate(BackUpToDevices())
    monkeypatch.setattr(DeviceBackups, "_is_due", lambda _: False)
    await site.log_in()
    mount = fate == "mounted" and await site.mount()
    if fate == "revoked":
        await sim.admin.call(RevokeToken(ClusterFile.load(site.path).token))

    await lose_database(sim)
    await come_back(sim)
    await trio.sleep(10)

    if fate == "revoked":
        with pytest.raises(AccessDenied, match="an administrator revoked"):
            await site.mount()
    else:
        await (mount or await site.mount()).write("file", b"data")


@simulated
async def test_a_login_waits_its_turn_at_a_crowded_server(sim, site, monkeypatch):
    await site.start(sim)
    await site.log_in()
    await sim.until(lambda: not sim.count("tokens"))
    until = trio.current_time() + 45

    async def crowded(*arguments):
        if trio.current_time() < until:
            notice = Crowded("it has more new connections than it can take")
            notice.return_in_s = until - trio.current_time()
            raise notice
        return await dial_any(*arguments)

    monkeypatch.setattr("nvstore.rpc.client.dial_any", crowded)

    await (await site.mount()).write("file", b"data")


@pytest.mark.parametrize("rule", ["", RULE.replace("write", "read")], ids=["gone", "less"])
@simulated
async def test_a_login_lapses_when_its_rule_goes_or_gives_less(sim, site, rule):
    await site.start(sim)
    await site.log_in()
    mount = await site.mount()

    await site.start(sim, rule)

    await site.lapses(mount)


@simulated
async def test_gaining_a_group_disturbs_nothing(sim, site):
    await site.start(sim, RULE + 'gids = "{gids}"')
    await site.log_in(gids=[5])
    mount, first = await site.mount(), await site.tokens()

    site.identity.write_text(site.sign(gids=[4, 5]))
    await trio.sleep(LIFE_S + 5)

    await mount.write("file", b"data")
    assert await site.tokens() == first


@simulated
async def test_a_revoked_login_stays_so_until_its_owner_logs_in_again(sim, site):
    await site.start(sim)
    await site.log_in()
    mount = await site.mount()

    await sim.admin.call(RevokeToken(*await site.tokens()))
    await sim.restart("meta")
    await trio.sleep(LIFE_S)
    await site.lapses(mount, within_s=0)

    await site.log_in()
    await trio.sleep(3)
    await mount.write("file", b"data")


@simulated
async def test_processes_that_share_a_session_spend_each_refresh_token_once(sim, site):
    spent = []

    def refresh(form):
        spent.append(int(form["refresh_token"]))
        return 200, {"refresh_token": str(len(spent)), "id_token": site.issuer.sign()}

    site.issuer.answers["/token_endpoint"] = refresh
    await site.start(sim)
    await site.log_in(is_session=True)
    first = await site.tokens()
    await trio.sleep(LIFE_S / 2)

    for starting in [sim.background(site.mount) for _ in range(4)]:
        await starting.get()
    assert spent == [0]
    await trio.sleep(LIFE_S)

    assert spent in ([0, 1, 2], [0, 1, 2, 3])
    assert await site.tokens() == first


@simulated
async def test_repeated_logins_share_one_token_and_leave_room_for_others(sim, site, monkeypatch):
    monkeypatch.setattr(logins, "MAX_LOGINS", 3)
    monkeypatch.setattr(logins, "MAX_LOGINS_PER_IDENTITY", 2)
    await site.start(sim, RULE + 'gids = "{gid}"')

    together = [sim.background(site.ask, site.sign(gid=1, jti=str(n))) for n in range(8)]
    assert len({(await one.get()).token.id for one in together}) == 1
    reader = await site.ask(site.sign(gid=1), read_only=True)
    with pytest.raises(AccessDenied, match="this identity has 2 logins"):
        await site.ask(site.sign(gid=2))
    await site.ask(site.sign("bob", gid=1))
    with pytest.raises(AccessDenied, match="the cluster has 3 logins"):
        await site.ask(site.sign("eve", gid=1))

    await site.ask(site.sign(gid=1))
    await sim.new_token()
    assert await (await sim.client()).names() == ["ana", "bob"]
    with pytest.raises(ReadOnly):
        await (await sim.client(token=sim.token_file(reader.token.id, reader.secret))).create("x")


@simulated
async def test_nobody_renews_or_learns_another_identitys_token(sim, site):
    await site.start(sim, RULE.replace("{sub}", ""))
    ana = await site.ask(site.sign("ana"))

    with pytest.raises(AccessDenied, match="other access"):
        await site.ask(site.sign("eve"), token=ana.token.id, access=ana.access)
    assert (await site.ask(site.sign("eve"), token=ana.token.id)).secret != ana.secret


@simulated
async def test_a_directory_is_made_for_its_user_and_never_found_through_a_link(sim, site):
    await site.start(sim, RULE.replace("/{sub}", "/{team}/{sub}"))
    root = await sim.client(mount=True)
    team = await root.mkdir("ml")
    for parent, name in ((team, b"eve"), (ROOT_INODE, b"linked")):
        await root.call(Create(parent, name, stat.S_IFLNK | 0o777, 0, 0, target=b"/"))
    assert await root.lookup("ana", team) is None

    await site.ask(site.sign("ana", team="ml"))
    for sub, name, error in [
        ("eve", "ml", NotADirectory),
        ("ml", "linked", NotADirectory),
        ("eve", "absent", NotFound),
        ("..", "ml", AccessDenied),
    ]:
        with pytest.raises(error):
            await site.ask(site.sign(sub, team=name))

    made = await root.lookup("ana", team)
    assert (made.mode, made.uid, made.gid) == (stat.S_IFDIR | 0o700, 1000, 1000)
    assert (await root.names(), sim.count("tokens")) == (["linked", "ml"], 1)


@simulated
async def test_the_audit_log_has_each_outcome_and_no_secret(sim, site, caplog):
    await site.start(sim)
    caplog.set_level(logging.INFO)

    reply = await site.ask(signed := site.sign())
    for refused in (site.ask(signed, "other"), site.ask(site.sign(aud="elsewhere"))):
        with pytest.raises(Error):
            await refused

    made, unruled, misdirected = [one for one in caplog.messages if "audit: login" in one]
    assert f"of 'ana' at {site.issuer.url} from " in made
    assert f"made token {reply.token.id:016x}, to write train:/ana as user 1000" in made
    assert "failed: no rule gives 'ana' the volume 'other'" in unruled
    assert "failed: the identity token is for another audience" in misdirected
    assert signed.split(".")[2] not in caplog.text


@simulated
async def test_a_server_with_another_key_gets_no_identity_token(sim, site):
    await site.start(sim)
    site.guest = replace(site.guest, key=bytes([9]) + bytes(31))

    with pytest.raises(WrongKey):
        await site.ask(site.sign())

    assert site.issuer.requests == []
