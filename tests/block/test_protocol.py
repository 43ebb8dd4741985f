"""The export as the NBD specification describes it, for requests that no real client makes."""

import contextlib
import struct
from random import Random

import pytest

from nvstore.base.units import KIB, MIB
from nvstore_client.nbd.server import MAX_CONNECTIONS
from tests.block import client as nbd
from tests.block.client import RawClient, string
from tests.block.rig import Export

SIZE = 64 * MIB


def kinds(replies):
    return [kind for kind, _ in replies]


def test_bad_options_are_refused_and_negotiation_goes_on(export):
    contexts = string(b"") + bytes(4)
    with RawClient(export) as client:
        for option, data, refusal in [
            (99, b"whatever", nbd.UNSUP),
            (nbd.LIST, b"x", nbd.INVALID),
            (nbd.STRUCTURED, b"x", nbd.INVALID),
            (nbd.STARTTLS, b"", nbd.POLICY),
            (nbd.GO, string(b"other") + bytes(2), nbd.UNKNOWN),
            (nbd.GO, b"", nbd.INVALID),
            (nbd.INFO, b"\xff\xff\xff\xff\0\0", nbd.INVALID),
            (nbd.INFO, string(b"") + b"\0\2\0\3", nbd.INVALID),
            (nbd.INFO, bytes(7), nbd.INVALID),
            (nbd.INFO, bytes(MIB), nbd.TOO_BIG),
            (nbd.SET_CONTEXT, contexts, nbd.INVALID),
        ]:
            assert kinds(client.option(option, data)) == [refusal], option
        assert client.option(nbd.STRUCTURED) == [(nbd.ACK, b"")]
        assert kinds(client.option(nbd.SET_CONTEXT, string(b"") + b"\xff" * 4)) == [nbd.INVALID]
        assert client.go().size_bytes == SIZE


def test_the_export_and_its_contexts_are_described(export):
    name = export.volume.name.encode()

    def query(*names):
        return string(name) + len(names).to_bytes(4) + b"".join(map(string, names))

    with RawClient(export) as client:
        assert client.option(nbd.LIST) == [(nbd.SERVER, string(name)), (nbd.ACK, b"")]
        described = [data for _, data in client.option(nbd.INFO, string(b"") + b"\0\2\0\1\0\3")]
        assert b"\0\1" + name in described
        assert struct.pack(">HIII", 3, 1, 4 * KIB, 32 * MIB) in described
        client.option(nbd.STRUCTURED)
        for listed in (query(), query(b"base:"), query(b"x-other:a", b"base:allocation")):
            found = client.option(nbd.LIST_CONTEXT, listed)
            assert found == [(nbd.CONTEXT, bytes(4) + b"base:allocation"), (nbd.ACK, b"")]
        assert kinds(client.option(nbd.SET_CONTEXT, query(b"base:allocation")))[0] == nbd.CONTEXT
        assert kinds(client.option(nbd.SET_CONTEXT, query(b"base:"))) == [nbd.ACK]
        client.go(structured=False)
        assert client.request(nbd.BLOCK_STATUS, 0, 512).error == nbd.EINVAL


@pytest.mark.parametrize(("flags", "padding"), [(1, 124), (3, 0)])
def test_an_old_client_chooses_its_export_by_name(export, flags, padding):
    with RawClient(export, flags) as client:
        client.send_option(nbd.EXPORT_NAME, export.volume.name.encode())
        assert client.receive(10 + padding)[:8] == SIZE.to_bytes(8)
        client.do(nbd.WRITE, 1, data=b"abc")
        assert client.do(nbd.READ, 0, 5) == b"\0abc\0"


def test_what_cannot_be_answered_ends_that_connection_alone(export):
    with RawClient(export).go() as bystander:
        with RawClient(export, flags=7) as client:
            assert client.is_hung_up()
        with RawClient(export) as client:
            client.send_option(nbd.EXPORT_NAME, b"other")
            assert client.is_hung_up()
        with RawClient(export) as client:
            assert client.option(nbd.ABORT) == [(nbd.ACK, b"")]
            assert client.is_hung_up()
        for negotiate in (lambda client: client, RawClient.go):
            with negotiate(RawClient(export)) as client:
                client.socket.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert client.is_hung_up()
        with RawClient(export).go() as client:
            client.socket.sendall(client.packed(nbd.WRITE, data=b"x" * MIB)[:-1])
        assert bystander.do(nbd.READ, 0, MIB) == bytes(MIB)


@pytest.mark.parametrize("structured", [False, True])
def test_bad_requests_get_the_specified_error_and_change_nothing(export, structured):
    with RawClient(export).go(structured) as client:
        client.do(nbd.WRITE, SIZE - 4, data=b"kept")
        for error, command, offset, length, options in [
            (nbd.EINVAL, nbd.READ, SIZE - 1, 2, {}),
            (nbd.EINVAL, nbd.READ, 2**64 - 1, 2, {}),
            (nbd.EINVAL, nbd.READ, 0, 32 * MIB + 1, {}),
            (nbd.EINVAL, nbd.READ, 0, 0, {}),
            (nbd.EINVAL, nbd.READ, 0, 1, {"flags": nbd.NO_HOLE}),
            (nbd.ENOSPC, nbd.WRITE, SIZE - 4, 0, {"data": b"12345"}),
            (nbd.ENOSPC, nbd.WRITE, 2**63, 0, {"data": b"1"}),
            (nbd.EINVAL, nbd.WRITE, 0, 0, {"data": b"1" * (32 * MIB + 1)}),
            (nbd.EINVAL, nbd.WRITE, 0, 0, {"data": b"1", "flags": 1 << 9}),
            (nbd.ENOSPC, nbd.WRITE_ZEROES, SIZE - 4, 5, {}),
            (nbd.ENOTSUP, nbd.WRITE_ZEROES, SIZE - 4, 4, {"flags": nbd.NO_HOLE | nbd.FAST_ZERO}),
            (nbd.EINVAL, nbd.TRIM, SIZE - 4, 5, {}),
            (nbd.EINVAL, nbd.BLOCK_STATUS, SIZE, 1, {}),
            (nbd.EINVAL, nbd.FLUSH, 0, 1, {}),
            (nbd.EINVAL, nbd.CACHE, 0, 1, {}),
            (nbd.EINVAL, 0xFFFF, 0, 2**32 - 1, {}),
        ]:
            assert client.request(command, offset, length, **options).error == error, command
        assert client.do(nbd.READ, 32 * MIB, 32 * MIB) == bytes(32 * MIB - 4) + b"kept"
        assert client.do(nbd.READ, 0, 1, flags=nbd.FUA) == b"\0"


def test_a_read_only_export_refuses_changes_and_sees_the_writers(cluster, export):
    with (
        Export(cluster, export.volume, "--read-only") as read_only,
        RawClient(read_only).go() as reader,
        RawClient(export).go() as writer,
    ):
        assert reader.features & 2
        assert reader.request(nbd.WRITE, data=b"x").error == nbd.EPERM
        assert reader.request(nbd.TRIM, 0, 1).error == nbd.EPERM
        assert reader.request(nbd.WRITE_ZEROES, 0, 1).error == nbd.EPERM
        for data in (b"one", b"two"):
            writer.do(nbd.WRITE, data=data, flags=nbd.FUA)
            assert reader.do(nbd.READ, 0, 3) == data


def test_holes_are_mapped_with_writes_that_are_not_yet_flushed(export):
    with RawClient(export).go() as client:
        client.do(nbd.WRITE, 3 * MIB, data=b"x" * 2 * MIB)
        client.do(nbd.WRITE_ZEROES, 8 * MIB, MIB, flags=nbd.NO_HOLE)
        client.do(nbd.WRITE_ZEROES, 3 * MIB, 512, flags=nbd.FAST_ZERO)
        data = 2 * MIB - 512
        whole = [(3 * MIB + 512, 3), (data, 0), (3 * MIB, 3), (MIB, 0), (SIZE - 9 * MIB, 3)]
        assert client.spans(0, SIZE) == whole
        assert client.spans(3 * MIB + 512, 8 * MIB, nbd.REQ_ONE) == [(data, 0)]
        assert client.spans(4 * MIB, 100) == [(100, 0)]


def test_many_requests_in_flight_on_several_connections_match_a_model(export):
    random, model = Random(1), bytearray(16 * MIB)
    with RawClient(export).go() as first, RawClient(export).go(structured=False) as second:
        for _ in range(30):
            client, expected, packed = random.choice([first, second]), {}, []
            # Requests in flight together have no order, so each gets a region of its own.
            for cookie in random.sample(range(64), 48):
                length = random.choice([1, 512, 4096, 4096, 20_000, 200_000])
                offset = cookie * 256 * KIB + random.choice([0, 1, 4096, 8192, 50_000])
                command = random.choice([nbd.READ] * 4 + [nbd.WRITE] * 4 + [nbd.TRIM, nbd.FLUSH])
                data = random.randbytes(length) if command == nbd.WRITE else b""
                expected[cookie] = model[offset : offset + length] if command == nbd.READ else b""
                if command == nbd.FLUSH:
                    offset = length = 0
                elif command != nbd.READ:
                    model[offset : offset + length] = data or bytes(length)
                packed.append(client.packed(command, offset, length, data, cookie=cookie))
            client.socket.sendall(b"".join(packed))
            answers = [client.answer() for _ in packed]
            assert {one.cookie: one.error or one.data for one in answers} == expected
        assert second.do(nbd.READ, 0, len(model)) == model


def test_a_disconnect_is_preceded_by_every_answer_and_by_a_flush(export):
    with RawClient(export).go() as client:
        writes = [client.packed(nbd.WRITE, 2 * n, data=b"x", cookie=n) for n in range(50)]
        last = client.packed(nbd.READ, MIB, MIB, cookie=50) + client.packed(nbd.DISCONNECT)
        client.socket.sendall(b"".join(writes) + last)
        assert sorted(client.answer().cookie for _ in range(51)) == list(range(51))
        assert client.is_hung_up()
    with export.volume.open("/disk") as disk:
        assert disk.read(100) == b"x\0" * 50


def test_a_client_that_reads_no_replies_holds_little_memory_and_nobody_up(export):
    def resident_bytes():
        with open(f"/proc/{export.process.pid}/statm") as statm:
            return int(statm.read().split()[1]) * 4096

    with RawClient(export).go() as greedy, RawClient(export).go() as other:
        before = resident_bytes()
        greedy.socket.sendall(greedy.packed(nbd.READ, 0, 4 * MIB) * 500)
        for _ in range(200):
            assert other.do(nbd.READ, 0, 512) == bytes(512)
        assert resident_bytes() - before < 128 * MIB


def test_connections_are_limited(cluster, volume):
    with Export(cluster, volume) as export, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(RawClient(export).go()) for _ in range(MAX_CONNECTIONS)]
        with RawClient(export) as late:
            late.send_option(nbd.GO, bytes(6))
            assert late.is_hung_up()
        assert clients[0].do(nbd.READ, 0, 1) == b"\0"
