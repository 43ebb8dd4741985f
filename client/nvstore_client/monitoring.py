"""The metrics of a mount or an export, for those who ask for them."""

import contextlib
from collections.abc import AsyncIterator

import trio

from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore.metrics.traffic import Tallies
from nvstore.rpc.client import Endpoint


def parse_address(text: str) -> Address:
    """A host can have many mounts, so no port is the usual one."""
    if not (address := Address.parse(text)).port:
        raise InvalidArgument(f"{quoted(text)} has no port for the metrics; write HOST:PORT")
    return address


@contextlib.asynccontextmanager
async def watched(
    cluster: ClusterFile, address: Address | None, role: str, volume: str
) -> AsyncIterator[Endpoint]:
    """Give an endpoint whose requests are counted at `address`, if there is one."""
    if address is None:
        yield Endpoint(cluster)
        return
    from nvstore.metrics.exporter import export

    tallies, failure = Tallies(), None
    async with trio.open_nursery() as nursery:
        try:
            await nursery.start(export, address, tallies, {"role": role, "volume": volume})
            yield Endpoint(cluster, meter=tallies)
        except Exception as error:  # Raised outside the nursery, so that it is not in a group.
            failure = error
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure
