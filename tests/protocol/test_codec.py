import contextlib
import dataclasses
import importlib
import pkgutil
import types
import typing

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvstore.protocol
from nvstore.base.errors import ProtocolError
from nvstore.protocol.codec import decode, encode, record
from nvstore.protocol.request import REQUESTS

for module in pkgutil.iter_modules(nvstore.protocol.__path__, "nvstore.protocol."):
    importlib.import_module(module.name)

MESSAGES = sorted(
    {kind for request in REQUESTS.values() for kind in (request, request.REPLY)},
    key=lambda kind: kind.__name__,
)
SCALARS = {
    int: st.integers(-(2**63), 2**64 - 1),
    bool: st.booleans(),
    float: st.floats(allow_nan=False),
    bytes: st.binary(max_size=20),
    str: st.binary(max_size=20).map(lambda raw: raw.decode(errors="surrogateescape")),
}
repeatable = settings(derandomize=True, deadline=None, database=None)


def values_of(hint):
    hint = getattr(hint, "__supertype__", hint)
    if hint in SCALARS:
        return SCALARS[hint]
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return st.none() | values_of(arguments[0])
    if origin is tuple:
        return st.lists(values_of(arguments[0]), max_size=2).map(tuple)
    hints = typing.get_type_hints(hint)
    return st.builds(hint, *(values_of(hints[field.name]) for field in dataclasses.fields(hint)))


@record
class Older:
    number: int
    names: tuple[str, ...]


@record
class Newer:
    number: int
    names: tuple[str, ...]
    added: bytes | None = b"default"


@pytest.mark.parametrize("kind", MESSAGES)
@settings(repeatable, max_examples=8)
@given(data=st.data())
def test_every_message_survives_the_wire(kind, data):
    message = data.draw(values_of(kind))
    assert decode(kind, encode(message)) == message


@settings(repeatable, max_examples=300)
@given(st.sampled_from(MESSAGES).flatmap(values_of), st.integers(0), st.binary(max_size=5))
def test_a_damaged_message_is_a_protocol_error_or_a_valid_message(message, position, noise):
    body = encode(message)
    position %= len(body)
    with pytest.raises(ProtocolError):
        decode(type(message), body[:position])
    with contextlib.suppress(ProtocolError):
        decoded = decode(type(message), body[:position] + noise + body[position + 1 :])
        assert encode(decode(type(message), encode(decoded))) == encode(decoded)


def test_neighbouring_releases_read_each_other():
    assert decode(Newer, encode(Older(1, ("a",)))) == Newer(1, ("a",), b"default")
    assert decode(Older, encode(Newer(1, ("a",), None))) == Older(1, ("a",))


@pytest.mark.parametrize(
    "raw", [[1], [True, []], [1.0, []], ["1", []], [1, "a"], [1, [b"a"]], [None, []], {"a": 1}, 1]
)
def test_a_value_of_the_wrong_type_is_refused(raw):
    with pytest.raises(ProtocolError):
        decode(Older, msgpack.packb(raw))


@pytest.mark.parametrize(
    "body",
    [b"\xdd\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\x91" * 100_000, b"\x92\x01\x90\x00"],
    ids=["huge array", "huge bytes", "deep nesting", "trailing bytes"],
)
def test_senseless_msgpack_is_refused(body):
    with pytest.raises(ProtocolError):
        decode(Older, body)
