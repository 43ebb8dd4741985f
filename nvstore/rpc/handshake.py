"""The start of a connection: agree on a version, and prove the key in both directions.

    client  hello      magic, lowest and highest version, cluster id, key id, nonce
    server  challenge  magic, verdict, version, nonce
    client  proof      HMAC-SHA256(key, "client" + hello + challenge)
    server  proof      HMAC-SHA256(key, "server" + hello + challenge), or zeros to refuse

Every message has a fixed size, so nothing is allocated for a peer that has proved nothing.
"""

import enum
import hmac
import struct

from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import IncompatibleVersion, ProtocolError, WrongKey
from nvstore.base.system import System
from nvstore.rpc.transport import Stream

WIRE_VERSIONS = range(1, 2)
TIMEOUT_S = 5.0

_MAGIC = b"NVSTORE\n"
_CLUSTER_KEY_ID = 0
_NONCE_BYTES = 32
_PROOF_BYTES = 32
_HELLO = struct.Struct("<8sHH16sQ32s")
_CHALLENGE = struct.Struct("<8sHH32s")


class _Verdict(enum.IntEnum):
    GO_ON = 0
    NO_COMMON_VERSION = 1
    OTHER_CLUSTER = 2
    UNKNOWN_KEY = 3


async def introduce(stream: Stream, cluster: ClusterFile, system: System) -> None:
    """Run the client's side."""
    nonce = system.random_bytes(_NONCE_BYTES)
    hello = _HELLO.pack(
        _MAGIC, WIRE_VERSIONS[0], WIRE_VERSIONS[-1], cluster.cluster_id, _CLUSTER_KEY_ID, nonce
    )
    await stream.send([hello])
    challenge = await _receive_greeting(stream, _CHALLENGE.size)
    _, verdict, version, _ = _CHALLENGE.unpack(challenge)
    _raise_for(verdict, version, stream)
    if version not in WIRE_VERSIONS:
        _raise_for(_Verdict.NO_COMMON_VERSION, version, stream)
    await stream.send([_proof(cluster, b"client", hello, challenge)])
    proof = await _receive(stream, _PROOF_BYTES)
    if not hmac.compare_digest(proof, _proof(cluster, b"server", hello, challenge)):
        raise _wrong_key(stream)


async def admit(stream: Stream, cluster: ClusterFile, system: System) -> None:
    """Run the server's side."""
    hello = await _receive_greeting(stream, _HELLO.size)
    _, lowest, highest, cluster_id, key_id, _ = _HELLO.unpack(hello)
    version = min(highest, WIRE_VERSIONS[-1])
    verdict = _Verdict.GO_ON
    if version < max(lowest, WIRE_VERSIONS[0]):
        verdict, version = _Verdict.NO_COMMON_VERSION, WIRE_VERSIONS[-1]
    elif cluster_id != cluster.cluster_id:
        verdict = _Verdict.OTHER_CLUSTER
    elif key_id != _CLUSTER_KEY_ID:
        verdict = _Verdict.UNKNOWN_KEY
    challenge = _CHALLENGE.pack(_MAGIC, verdict, version, system.random_bytes(_NONCE_BYTES))
    await stream.send([challenge])
    _raise_for(verdict, highest, stream)
    proof = await _receive(stream, _PROOF_BYTES)
    if not hmac.compare_digest(proof, _proof(cluster, b"client", hello, challenge)):
        await stream.send([bytes(_PROOF_BYTES)])
        raise _wrong_key(stream)
    await stream.send([_proof(cluster, b"server", hello, challenge)])


def _raise_for(verdict: int, peer_version: int, stream: Stream) -> None:
    if verdict == _Verdict.NO_COMMON_VERSION:
        raise IncompatibleVersion(
            f"{stream.peer} speaks wire version {peer_version}, and this release speaks"
            f" {WIRE_VERSIONS[-1]}; upgrade the older one"
        )
    if verdict == _Verdict.OTHER_CLUSTER:
        raise WrongKey(f"{stream.peer} belongs to another cluster; check the cluster file")
    if verdict != _Verdict.GO_ON:
        raise _wrong_key(stream)


def _wrong_key(stream: Stream) -> WrongKey:
    return WrongKey(f"wrong key: {stream.peer} has another; check the key in the cluster file")


def _proof(cluster: ClusterFile, role: bytes, hello: bytes, challenge: bytes) -> bytes:
    return hmac.digest(cluster.key, role + hello + challenge, "sha256")


async def _receive_greeting(stream: Stream, size_bytes: int) -> bytes:
    if await _receive(stream, len(_MAGIC)) != _MAGIC:
        raise ProtocolError(f"{stream.peer} does not speak the nvstore protocol")
    return _MAGIC + await _receive(stream, size_bytes - len(_MAGIC))


async def _receive(stream: Stream, size_bytes: int) -> bytes:
    message = memoryview(bytearray(size_bytes))
    filled = 0
    while filled < size_bytes:
        filled += await stream.receive_into(message[filled:])
    return bytes(message)
