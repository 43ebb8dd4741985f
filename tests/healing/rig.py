from nvstore.base.units import KIB
from nvstore.protocol import codec
from nvstore.protocol.frames import HEADER_BYTES, unpack_header


async def fill(sim, client, count=12, size=20 * KIB, prefix="f"):
    files = {f"{prefix}{number}": sim.random.randbytes(size) for number in range(count)}
    for name, data in files.items():
        await client.write(name, data)
    return files


def body_of(message):
    size_bytes = unpack_header(message.frame[:HEADER_BYTES]).body_bytes
    return codec.decode(message.request, message.frame[HEADER_BYTES:][:size_bytes])
