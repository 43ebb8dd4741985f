"""Two simulated clusters, the process that mirrors between them, and what a client sees of each."""

import contextlib
import errno
import functools
import itertools
from dataclasses import replace

import trio

from nvstore.base.errors import Error
from nvstore.fs.settings import Settings
from nvstore.protocol.files import GetXattr, ListXattrs, Seek
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.mirrors import ListMirrors, PromoteMirror
from nvstore.protocol.volumes import DeleteVolume, GetVolume
from nvstore.rpc.client import Endpoint
from nvstore_client.mirror import passes
from nvstore_client.mirror.transfer import PassTotals
from tests.consistency import inconsistencies
from tests.postgres import database_for_test
from tests.simulation.cluster import _CLUSTER, VOLUME, Simulation
from tests.simulation.network import Host
from tests.simulation.runner import simulated

COPY = "copy"


class Link:
    """From a volume to its mirror. Either end may have a token's file in place of the key."""

    def __init__(self, near, far, volume=VOLUME, name=COPY):
        self.near, self.far, self.volume, self.name = near, far, volume, name
        self.near_file = self.far_file = _CLUSTER
        self.settings, self.size = Settings(), None
        self._hosts, self._scope = [], trio.CancelScope()

    def back(self):
        return Link(self.far, self.near, self.name, self.volume)

    async def run(self, agreed_ns=None):
        """Return the bytes that it sent, or None if it was killed."""
        ends = ((self.near, self.near_file), (self.far, self.far_file))
        hosts = self._hosts = [Host(sim.network, "runner") for sim, _ in ends]
        source, destination = (
            Endpoint(file, host, sim.system) for (sim, file), host in zip(ends, hosts, strict=True)
        )
        route, tally = (
            passes.Route(source, self.volume, destination, self.name, agreed_ns),
            PassTotals(),
        )
        try:
            with trio.CancelScope() as self._scope:
                await passes.run(route, self.settings, tally, self.size)
                return tally.sent_bytes
        finally:
            for host in hosts:
                host.die()

    async def run_and_agree(self):
        try:
            return await self.run()
        except passes.WouldDiscard as refusal:
            return await self.run(refusal.common_ns)

    def kill(self):
        for host in self._hosts:
            host.die()
        self._scope.cancel()

    async def kill_at(self, request, count=1, reply=False, agreed_ns=None):
        """Run until this request, or its reply, has been sent so many times."""
        left = itertools.count(count - 1, -1)

        def meddle(message):
            if (message.request, message.is_reply) == (request, reply) and not next(left):
                self.kill()

        for sim in {self.near, self.far}:
            sim.network.meddlers.append(meddle)
        try:
            assert await self.run(agreed_ns) is None
        finally:
            for sim in {self.near, self.far}:
                sim.network.meddlers.remove(meddle)
        await trio.sleep(0.1)

    async def info(self):
        listed = (await self.far.admin.call(ListMirrors())).mirrors
        return next(one for one in listed if one.volume == self.name and one.role != "source")

    async def promote(self):
        await self.far.admin.call(PromoteMirror(self.name))
        await await_ready(self.far, self.name)

    async def check(self):
        """The mirror shows its source's snapshot of that name. Return what that is."""
        wanted = await picture_of(self.near, f"{self.volume}@{(await self.info()).snapshot}")
        assert await picture_of(self.far, self.name) == wanted
        return wanted


async def await_ready(sim, volume):
    with trio.fail_after(300):
        while (await sim.admin.call(GetVolume(volume))).state != "ready":
            await trio.sleep(0.1)


async def picture_of(sim, volume):
    client = await sim.client(volume)
    try:
        return await picture(client)
    finally:
        await client.fs.lease.close()
        await sim.kill(client.name)


async def picture(client, inode=ROOT_INODE, path=""):
    """All that the client can see, by path."""
    attr = await client.fs.metadata.attr(inode)
    names = (await client.call(ListXattrs(inode))).values if attr.xattrs else ()
    xattrs = {name: await client.call(GetXattr(inode, name)) for name in names}
    found = {path: [replace(attr, data_version=0), xattrs]}
    if attr.is_file:
        found[path].append(await _stored_ranges(client, attr))
    if attr.is_directory:
        found[path].append(await client.checkpoints(inode))
        for name in await client.names(inode):
            child = await client.lookup(name, inode)
            found |= await picture(client, child.inode if child else 0, f"{path}/{name}")
    return found


async def _stored_ranges(client, attr):
    handle, found, end = await client.fs.open(attr, False), {}, 0
    try:
        while sum(map(len, found.values())) < attr.stored_bytes and end < attr.size:
            try:
                start = (await client.call(Seek(attr.inode, end, False))).offset
            except Error as error:
                if error.errno != errno.ENXIO:
                    raise
                break
            end = (await client.call(Seek(attr.inode, start, True))).offset
            into = memoryview(bytearray(end - start))
            found[start] = bytes(into[: await handle.read_into(start, into)])
    finally:
        client.fs.release(handle)
    return found


@contextlib.asynccontextmanager
async def second_site(near, **shape):
    """Simulated clusters all have one id, so its volumes get numbers that the first has not."""
    directory = near.database.parent / "far"
    directory.mkdir()
    with database_for_test() as url:
        far = Simulation(directory, url, near.random.random(), near._nursery, **shape)
        try:
            await far.boot()
            for _ in range(8):
                await far.create_volume("unused", far.layout)
                await far.admin.call(DeleteVolume("unused", 0))
            yield far
            assert inconsistencies(far.query) == {}
        finally:
            await far.shut_down()


def linked(test=None, far=None, **shape):
    """Give an async test a Link between two new clusters, as its first argument."""
    if test is None:
        return functools.partial(linked, far=far, **shape)

    @functools.wraps(test)
    async def run(near, **arguments):
        async with second_site(near, **far or {}) as other:
            await test(Link(near, other), **arguments)

    return simulated(run, **shape)
