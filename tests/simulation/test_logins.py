"""A user's logins are renewed, lapse and are revoked while daemons crash and the network fails."""

import itertools
from random import Random

import pytest
import trio

from nvstore.base.errors import AccessDenied, Error, NotFound
from nvstore.base.units import KIB
from nvstore.protocol.tenants import RevokeToken
from tests.login.rig import LIFE_S, SingleSignOn
from tests.simulation.nemesis import Nemesis
from tests.simulation.runner import simulate
from tests.simulation.test_promises import SEEDS
from tests.simulation.workloads import read_name, require_same


class LoggedInUser:
    """A write fails only if its token ends. What was synced stays, and a revocation holds."""

    def __init__(self, sim, sign_on):
        self.sim, self.sign_on, self.random = sim, sign_on, Random(sim.random.random())
        self.model, self._names = {}, map("file{}".format, itertools.count())

    async def set_up(self):
        await self.sign_on.start(self.sim)
        await self.sign_on.log_in()
        self.mounts = [await self.sign_on.mount() for _ in range(2)]
        self._last_held = self._held()
        await (await self.sim.client()).write("private", b"another user's")

    async def step(self):
        await self.random.choice([self._write] * 12 + [self._revoke, self._let_lapse])()

    async def verify(self):
        await trio.sleep(LIFE_S)
        for mount in self.mounts:  # Nobody has logged in again for a lapse.
            await mount.write(name := next(self._names), b"last")
            self.model[name] = b"last"
            assert "private" not in await mount.names()
        root = await self.sim.client()
        found = await root.files((await root.lookup("ana")).inode)
        require_same({name: found.get(name) for name in self.model}, self.model, "a user's files")

    def _held(self):
        return {self.sim.endpoints[one.name].credentials.current().token for one in self.mounts}

    async def _write(self):
        writer, reader = self.random.sample(self.mounts, 2)
        name, data = next(self._names), self.random.randbytes(self.random.randrange(90 * KIB))
        if (held := self._held()) != self._last_held:
            self._last_held = held
            await trio.sleep(1.1)  # Until the server has closed the connections of the old token.
        try:
            await writer.write(name, data)
            self.model[name] = data
            found = await read_name(reader, name)
        except Error as error:
            assert not held <= set(await self.sign_on.tokens()), f"with a good token: {error}"
        else:
            require_same(found, data, name)

    async def _revoke(self):
        try:
            for token in (tokens := await self.sign_on.tokens()):
                await self.sim.admin.call(RevokeToken(token))
        except NotFound:  # It has just lapsed.
            return
        if self._held() <= set(tokens):
            await trio.sleep(self.random.choice((0, 3, LIFE_S)))
            with pytest.raises(AccessDenied):
                await self.random.choice(self.mounts).write("revoked", b"x")
            assert not await self.sign_on.tokens(), "a revoked login came back by itself"
        await self.sign_on.log_in()

    async def _let_lapse(self):
        self.sign_on.identity.write_text(self.sign_on.sign(life_s=-1))
        await trio.sleep(self.random.uniform(0, 1.5 * LIFE_S))
        self.sign_on.identity.write_text(self.sign_on.sign())


@pytest.mark.parametrize("seed", range(max(2, SEEDS // 20)), ids="seed-{}".format)
def test_logins_keep_their_promises(seed, tmp_path):
    async def log_in_among_outages(sim):
        await (user := LoggedInUser(sim, sign_on)).set_up()
        nemesis, until = Nemesis(sim, user.mounts), trio.current_time() + 3 * LIFE_S

        async def repeat(act, rest_s):
            while trio.current_time() < until:
                await trio.sleep(sim.random.expovariate(1 / rest_s))
                await act()

        with trio.fail_after(1000):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(repeat, user.step, 1)
                nursery.start_soon(repeat, nemesis.outage, 3)
        await user.verify()
        assert await sim.fsck() == []

    with SingleSignOn(tmp_path) as sign_on:
        simulate(log_in_among_outages, f"seed {seed}")
