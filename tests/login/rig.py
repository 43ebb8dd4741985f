"""Logins on the simulated clock, with real identity tokens and a real issuer's keys."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import trio

from nvstore.base import oidc
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.config import ConfigFile
from nvstore.base.errors import AccessDenied
from nvstore.base.logins import IssuerSession, Login
from nvstore.fs.logins import with_token
from nvstore.protocol.joining import GetServerKey
from nvstore.protocol.logins import LogIn
from nvstore.protocol.tenants import ListTokens
from nvstore.rpc.patience import persist
from nvstore_daemon.meta.login.rules import read_issuers
from tests.login.issuers import AUDIENCE, ScriptedIssuer
from tests.simulation.cluster import VOLUME

LIFE_S = 20
RULE = f'subjects = "*"\nvolumes = "{VOLUME}"\nsubdir = "/{{sub}}"\nuid = 1000\nrights = "write"\n'


async def _at_once(function, **_):
    return function()  # The simulated clock would not wait for a thread.


class SingleSignOn(contextlib.ExitStack):
    """An issuer, a simulated cluster that trusts it, and the files of one of its users."""

    def __init__(self, directory):
        super().__init__()
        self.issuer, self._directory = self.enter_context(ScriptedIssuer()), directory
        self.enter_context(mock.patch.object(trio.to_thread, "run_sync", _at_once))
        self.enter_context(mock.patch.object(oidc, "TIMEOUT_S", 120))
        self.path, self.identity = directory / "train.toml", directory / "identity"

    async def start(self, sim, rule=RULE, life_s=LIFE_S):
        """Start the metadata server again, with this rule."""
        self.sim = sim
        table = f'url = "{self.issuer.url}"\naudience = "{AUDIENCE}"\nlifetime = "{life_s}s"\n'
        text = f"[[issuer]]\n{table}" + f"[[issuer.rule]]\n{rule}" * bool(rule)
        (path := self._directory / "meta.toml").write_text(text)
        issuers = read_issuers(ConfigFile(path, ["issuer"]))
        sim.config = replace(sim.config, issuers=issuers)
        await sim.restart("meta")
        own, self._key = sim.config.cluster, (await sim.admin.call(GetServerKey())).key
        self.guest = ClusterFile.guest(own.cluster_id, own.meta, self._key)

    def sign(self, sub="ana", life_s=3600, **claims):
        return self.issuer.sign(sub, exp=self.sim.system.now_ns() // 10**9 + life_s, **claims)

    async def ask(self, identity_token, volume=VOLUME, **terms):
        channel, request = self.sim.channel(self.guest), LogIn(volume, identity_token, **terms)
        try:
            return await persist(lambda: channel.call(request), 120, "the metadata server")
        finally:
            channel.disconnect()

    async def log_in(self, is_session=False, **claims):
        self.identity.write_text(signed := self.sign(**claims))
        if is_session:
            endpoint = self.issuer.document["token_endpoint"]
            IssuerSession(self.issuer.url, "", AUDIENCE, endpoint, "0").save(self.identity)
        login = Login(self._key, VOLUME, False, self.identity, is_session)
        with_token(self.guest, login, await self.ask(signed), self.sim.system.now_ns()).save(
            self.path
        )

    async def mount(self):
        return await self.sim.client(token=ClusterFile.load(self.path), mount=True)

    async def tokens(self):
        return [token.id for token in (await self.sim.admin.call(ListTokens())).tokens]

    async def lapses(self, client, within_s=LIFE_S + 2):
        await self.sim.until(lambda: not self.sim.count("tokens"), within_s)
        await trio.sleep(3)
        with pytest.raises(AccessDenied):
            await client.write("late", b"x")
