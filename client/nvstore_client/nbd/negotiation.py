"""The options of fixed newstyle negotiation, and their answers. It does no I/O."""

import enum
import struct
from dataclasses import dataclass

from nvstore_client.nbd import wire
from nvstore_client.nbd.wire import Feature, Info, Option, Reply, option_reply

MAX_OPTION_BYTES = 64 * 1024

_OLD_PADDING = bytes(124)


class Next(enum.Enum):
    OPTION = enum.auto()
    TLS = enum.auto()
    TRANSMISSION = enum.auto()
    HANG_UP = enum.auto()


@dataclass(frozen=True, slots=True)
class Offer:
    name: bytes
    size_bytes: int
    writable: bool
    needs_tls: bool


class _Refusal(Exception):
    def __init__(self, kind: Reply, message: str) -> None:
        self.kind = kind
        self.message = message


class _Fields:
    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    def take(self, size_bytes: int) -> bytes:
        if size_bytes > len(self._rest):
            raise _Refusal(Reply.INVALID, "the option is cut short")
        taken, self._rest = self._rest[:size_bytes], self._rest[size_bytes:]
        return bytes(taken)

    def number(self, size_bytes: int) -> int:
        return int.from_bytes(self.take(size_bytes))

    def string(self) -> bytes:
        return self.take(self.number(4))

    def end(self) -> None:
        if self._rest:
            raise _Refusal(Reply.INVALID, "the option has more data than it should")


class Negotiation:
    def __init__(self, offer: Offer, client_flags: int) -> None:
        self.structured = False
        self.maps_allocation = False
        self._offer = offer
        self._padding = b"" if client_flags & wire.NO_ZEROES else _OLD_PADDING
        self._encrypted = False

    def answer(self, option: int, data: bytes | None) -> tuple[bytes, Next]:
        """`data` is None if it was longer than MAX_OPTION_BYTES."""
        locked = self._offer.needs_tls and not self._encrypted
        if option == Option.ABORT:
            return option_reply(option, Reply.ACK), Next.HANG_UP
        if option == Option.EXPORT_NAME:  # The one option that has no way to refuse.
            if locked or data not in (b"", self._offer.name):
                return b"", Next.HANG_UP
            return self._size_and_features() + self._padding, Next.TRANSMISSION
        if option == Option.SET_META_CONTEXT:
            self.maps_allocation = False
        try:
            if locked and option != Option.STARTTLS:
                raise _Refusal(Reply.TLS_REQUIRED, "this export needs TLS and a client certificate")
            if data is None:
                raise _Refusal(Reply.TOO_BIG, "the option is too long")
            replies = self._grant(option, _Fields(data))
        except _Refusal as refusal:
            return option_reply(option, refusal.kind, refusal.message.encode()), Next.OPTION
        following: dict[int, Next] = {Option.GO: Next.TRANSMISSION, Option.STARTTLS: Next.TLS}
        answer = b"".join(option_reply(option, *reply) for reply in [*replies, (Reply.ACK, b"")])
        return answer, following.get(option, Next.OPTION)

    def _grant(self, option: int, fields: _Fields) -> list[tuple[Reply, bytes]]:
        match option:
            case Option.INFO | Option.GO:
                return [(Reply.INFO, info) for info in self._describe(fields)]
            case Option.LIST_META_CONTEXT | Option.SET_META_CONTEXT:
                return self._contexts(fields, select=option == Option.SET_META_CONTEXT)
            case Option.LIST:
                fields.end()
                return [(Reply.SERVER, len(self._offer.name).to_bytes(4) + self._offer.name)]
            case Option.STRUCTURED_REPLY:
                fields.end()
                self.structured = True
            case Option.STARTTLS:
                fields.end()
                if not self._offer.needs_tls:
                    raise _Refusal(Reply.POLICY, "this export was started without TLS")
                if self._encrypted:
                    raise _Refusal(Reply.INVALID, "TLS is in use already")
                self._encrypted = True
            case _:
                raise _Refusal(Reply.UNSUPPORTED, f"option {option} is not supported")
        return []

    def _describe(self, fields: _Fields) -> list[bytes]:
        name = fields.string()
        asked = [fields.number(2) for _ in range(fields.number(2))]
        fields.end()
        self._require_known(name)
        sizes = struct.pack(">III", 1, wire.PREFERRED_BYTES, wire.MAX_PAYLOAD_BYTES)
        infos = {Info.EXPORT: self._size_and_features(), Info.BLOCK_SIZE: sizes}
        if Info.NAME in asked:
            infos[Info.NAME] = self._offer.name
        return [kind.to_bytes(2) + info for kind, info in infos.items()]

    def _contexts(self, fields: _Fields, select: bool) -> list[tuple[Reply, bytes]]:
        name = fields.string()
        queries = [fields.string() for _ in range(fields.number(4))]
        fields.end()
        if not self.structured:
            raise _Refusal(Reply.INVALID, "ask for structured replies first")
        self._require_known(name)
        found = wire.ALLOCATION_CONTEXT in queries
        if select:
            self.maps_allocation = found
        elif not queries or b"base:" in queries:
            found = True
        number = wire.ALLOCATION_ID if select else 0
        return [(Reply.META_CONTEXT, number.to_bytes(4) + wire.ALLOCATION_CONTEXT)] * found

    def _require_known(self, name: bytes) -> None:
        if name not in (b"", self._offer.name):
            raise _Refusal(Reply.UNKNOWN, f"the only export here is {self._offer.name.decode()}")

    def _size_and_features(self) -> bytes:
        # All connections share one buffer, so a flush on any of them covers all.
        features = Feature.HAS_FLAGS | Feature.FLUSH | Feature.FUA | Feature.MULTI_CONN
        if self._offer.writable:
            features |= Feature.TRIM | Feature.WRITE_ZEROES | Feature.FAST_ZERO
        else:
            features |= Feature.READ_ONLY
        if self.structured:
            features |= Feature.DONT_FRAGMENT
        return struct.pack(">QH", self._offer.size_bytes, features)
