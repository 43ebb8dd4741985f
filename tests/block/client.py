"""An NBD client that sends whatever it is told to. Its numbers are the specification's."""

import socket
import struct
from typing import NamedTuple

READ, WRITE, DISCONNECT, FLUSH, TRIM, CACHE, WRITE_ZEROES, BLOCK_STATUS = range(8)
FUA, NO_HOLE, DF, REQ_ONE, FAST_ZERO = 1, 2, 4, 8, 16
EXPORT_NAME, ABORT, LIST, _, STARTTLS, INFO, GO, STRUCTURED, LIST_CONTEXT, SET_CONTEXT = range(
    1, 11
)
ACK, SERVER, INFORMATION, CONTEXT = 1, 2, 3, 4
UNSUP, POLICY, INVALID, _, TLS_REQD, UNKNOWN, _, _, TOO_BIG = range(2**31 + 1, 2**31 + 10)
EPERM, EIO, EINVAL, ENOSPC, ENOTSUP = 1, 5, 22, 28, 95


class Answer(NamedTuple):
    cookie: int
    error: int
    data: bytes


def string(text):
    return len(text).to_bytes(4) + text


class RawClient:
    def __init__(self, export, flags=3):
        self.socket = socket.create_connection(("127.0.0.1", export.port), timeout=60)
        self._lengths = {}
        assert self.receive(18) == b"NBDMAGICIHAVEOPT\0\3"
        self.socket.sendall(flags.to_bytes(4))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def receive(self, count):
        data = bytearray()
        while len(data) < count and (part := self.socket.recv(count - len(data))):
            data += part
        return bytes(data)

    def is_hung_up(self):
        try:
            return self.receive(1) == b""
        except ConnectionResetError:
            return True

    def send_option(self, option, data=b""):
        self.socket.sendall(b"IHAVEOPT" + struct.pack(">II", option, len(data)) + data)

    def option(self, option, data=b""):
        """Return each reply's type and data."""
        self.send_option(option, data)
        replies = []
        while not replies or replies[-1][0] in (SERVER, INFORMATION, CONTEXT):
            magic, echoed, kind, length = struct.unpack(">QIII", self.receive(20))
            assert (magic, echoed) == (0x3E889045565A9, option)
            replies.append((kind, self.receive(length)))
        return replies

    def go(self, structured=True):
        if structured:
            assert self.option(STRUCTURED) == [(ACK, b"")]
            query = string(b"") + (1).to_bytes(4) + string(b"base:allocation")
            assert [kind for kind, _ in self.option(SET_CONTEXT, query)] == [CONTEXT, ACK]
        replies = self.option(GO, bytes(6))
        assert replies[-1] == (ACK, b"")
        (export,) = (data for _, data in replies if data[:2] == b"\0\0")
        self.size_bytes, self.features = struct.unpack(">2xQH", export)
        return self

    def packed(self, command, offset=0, length=0, data=b"", flags=0, cookie=7):
        self._lengths[cookie] = length if command == READ else 0
        header = (0x25609513, flags, command, cookie, offset, length or len(data))
        return struct.pack(">IHHQQI", *header) + data

    def answer(self):
        if (magic := self.receive(4)) == b"\x67\x44\x66\x98":
            error, cookie = struct.unpack(">IQ", self.receive(12))
            return Answer(cookie, error, b"" if error else self.receive(self._lengths[cookie]))
        assert magic == b"\x66\x8e\x33\xef"
        flags, kind, cookie, length = struct.unpack(">HHQI", self.receive(16))
        body = self.receive(length)
        assert flags == 1
        if kind == 2**15 + 1:
            return Answer(cookie, int.from_bytes(body[:4]), body[6:])
        return Answer(cookie, 0, body[{1: 8, 5: 4}[kind] :])

    def request(self, *arguments, **options):
        self.socket.sendall(self.packed(*arguments, **options))
        return self.answer()

    def do(self, *arguments, **options):
        answer = self.request(*arguments, **options)
        assert not answer.error, answer
        return answer.data

    def spans(self, offset, length, flags=0):
        return list(struct.iter_unpack(">II", self.do(BLOCK_STATUS, offset, length, flags=flags)))
