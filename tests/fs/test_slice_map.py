"""Slices against a model that holds every byte, in the client and in the server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvstore.fs.slice_map import SliceMap
from nvstore.protocol.extents import Extent
from nvstore.protocol.files import Allocate, CopyRange
from nvstore.protocol.limits import WINDOW_BYTES
from nvstore.protocol.slices import APPEND, Slice, window_start
from tests.simulation.runner import simulated

LOW, HIGH = WINDOW_BYTES - 40, WINDOW_BYTES + 40

ranges = st.tuples(st.integers(LOW, HIGH), st.integers(1, 50))


def sources(slices):
    """Where each byte of the file comes from."""
    return [
        (piece.offset + step, (piece.extent, piece.extent_offset + step))
        for piece in slices
        for step in range(piece.length)
    ]


@given(ranges, ranges)
def test_cutting_a_slice_keeps_every_byte_where_it_was(span, cut):
    piece, start, end = Slice(*span, b"extent", 7), cut[0], sum(cut)
    parts = list(piece.by_window())
    assert sources(parts) == sources([piece])
    assert all(window_start(part.offset) == window_start(part.end - 1) for part in parts)
    if start < piece.end and end > piece.offset:
        inside = sources([piece.within(start, end)])
        assert inside == [byte for byte in sources([piece]) if start <= byte[0] < end]
        assert sorted(inside + sources(piece.outside(start, end))) == sources([piece])


@given(st.lists(ranges, max_size=20), ranges)
def test_the_map_gives_each_byte_its_last_write(writes, read):
    known, model = SliceMap(1), {}
    known.load(0, 2 * WINDOW_BYTES, [], [])
    for number, span in enumerate(writes):
        piece = Slice(*span, b"%d" % number, number)
        known.apply([piece], [Extent(piece.extent, 100, (), b"")])
        model.update(sources([piece]))
    found = known.find(read[0], sum(read))
    assert sources(found) == sorted(
        byte for byte in model.items() if 0 <= byte[0] - read[0] < read[1]
    )
    assert all(piece.length > 0 and piece.extent in known.extents for piece in found)


def test_a_window_that_was_never_loaded_is_not_taken_for_a_hole():
    known = SliceMap(1)
    known.load(0, WINDOW_BYTES, [], [])
    known.apply([Slice(LOW, 80, b"extent", 0)], [Extent(b"extent", 80, (), b"")])
    assert known.find(LOW, WINDOW_BYTES) == [Slice(LOW, 40, b"extent", 0)]
    assert known.find(LOW, HIGH) is None


@pytest.mark.parametrize("run", range(3))
@simulated
async def test_two_writers_and_the_server_agree_with_a_byte_array(sim, run):
    clients, random = [await sim.client(mount=True), await sim.client(mount=True)], sim.random
    await clients[0].write("file", b"")
    handles = [await client.open("file", writable=True) for client in clients]
    inode, model, turn = handles[0].file.inode, bytearray(), 0

    def place(offset, data):
        model.extend(bytes(max(0, offset - len(model))))
        model[offset : offset + len(data)] = data

    def somewhere():
        return WINDOW_BYTES + random.randrange(-9000, 9000)

    for _ in range(120):
        if random.random() < 0.3:
            await handles[turn].sync()
            turn = 1 - turn
        client, handle = clients[turn], handles[turn]
        offset, data = somewhere(), random.randbytes(random.choice([1, 50, 4096, 7001]))
        match random.choice(["write"] * 5 + ["append", "truncate", "punch", "copy", "read"]):
            case "write":
                await handle.write(offset, data)
                place(offset, data)
            case "append":
                await handle.write(APPEND, data)
                model += data
            case "truncate":
                await client.truncate("file", offset)
                place(offset, b"")
                del model[offset:]
            case "punch":
                await client.fs.after_writes(Allocate(inode, offset, len(data), True, False), inode)
                place(offset, bytes(len(data)))
            case "copy" if (source := somewhere()) < len(model):
                request = CopyRange(inode, source, inode, offset, len(data))
                copied = await client.fs.after_writes(request, inode)
                place(offset, model[source : source + copied.length])
            case "read":
                assert await handle.read(offset, 12000) == model[offset : offset + 12000]
    await handles[turn].sync()
    await sim.await_collection()
    for client, handle in zip(clients, handles, strict=True):
        assert await client.contents(handle) == model
    assert await (await sim.client()).read("file") == model
