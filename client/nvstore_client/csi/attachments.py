"""The controller's calls that give a node a volume, and its pods their tokens. See `tickets`.

Invariant: a token's id is recorded before anybody learns it, and the record goes only once it is
revoked. Detaching a volume thus cuts off every mount of that node, also one that is out of reach.
"""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from nvstore.base import sealing
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import AlreadyExists, Busy, NotFound
from nvstore.base.system import System
from nvstore.base.text import quoted
from nvstore.protocol.limits import is_label
from nvstore.protocol.tenants import CreateToken
from nvstore_client.csi import records, terms
from nvstore_client.csi.calls import Turns, require
from nvstore_client.csi.messages import Message, Mode, types
from nvstore_client.csi.records import Record, Records
from nvstore_client.csi.tickets import TICKET, Seal


class NodeTokens:
    """For Kubernetes."""

    def __init__(self, cluster_path: Path, turns: Turns) -> None:
        self._cluster_path = cluster_path
        self._turns = turns

    def controller_publish_volume(self, request: Message) -> Message:
        require(request, "volume_id", "node_id", "volume_capability")
        name, node = request.volume_id, request.node_id
        access = terms.RequestedAccess.of(request.volume_capability)
        read_only = request.readonly or access.read_only
        asked = {"node": node, "many_nodes": access.many_nodes, "read_only": read_only}
        only_writer = not read_only and access.mode == Mode.MULTI_NODE_SINGLE_WRITER
        with self._turns.taking(name), records.opened(self._cluster_path) as known:
            volume = known.volume(name)
            if known.get(f"nodes/{terms.digest(node)}") is None:
                raise NotFound(f"the driver has not started on node {quoted(node[:256])}")
            record = known.get(path := _attachment(name, node))
            if record and not (asked.items() <= record.items() and access.block == volume.block):
                raise AlreadyExists(f"volume '{name}' is on this node with another kind of access")
            access.require_kind(volume.block)
            if record is None:
                for _, other in known.below(f"attachments/{name}"):
                    shared = access.many_nodes and other["many_nodes"]
                    if not shared or (only_writer and not other["read_only"]):
                        raise Busy(f"volume '{name}' is in use on node {quoted(other['node'])}")
                    if not only_writer:
                        break  # If one of them shares, they all do.
                known.put(path, record := asked | {TICKET: secrets.token_hex(32)})
        return types.Attached(publish_context={TICKET: record[TICKET]})

    def controller_unpublish_volume(self, request: Message) -> None:
        require(request, "volume_id")
        if not is_label(name := request.volume_id):
            return
        with self._turns.taking(name), records.opened(self._cluster_path) as known:
            everywhere = (record["node"] for _, record in known.below(f"attachments/{name}"))
            for node in [request.node_id] if request.node_id else everywhere:
                with self._turns.taking(_tokens(name, node)):
                    for path, _ in known.below(_tokens(name, node)):
                        _revoke(known, path)
                    known.drop(_attachment(name, node))


class TokenClient:
    """For node plugins, over the network."""

    def __init__(self, cluster_path: Path, turns: Turns, node_key: Path) -> None:
        self._cluster_path = cluster_path
        self._turns = turns
        self._node_key = node_key

    def announce_node(self, request: Message) -> None:
        path = "nodes/" + terms.digest(Seal(self._node_key).open("node", request.sealed)["node"])
        with self._turns.taking(path), records.opened(self._cluster_path) as known:
            if known.get(path) is None:
                known.put(path, {})

    def issue_token(self, order: Message) -> Message:
        name, asked = order.volume_id, self._open(order)
        with self._in_turn(order) as known:
            volume = known.volume(name)
            attachment = known.get(_attachment(name, order.node_id))
            if attachment is None:
                raise Busy(f"volume '{name}' is not attached to this node")
            if volume.block != asked["block"]:
                raise Busy(f"the volume's mode is {'Block' if volume.block else 'Filesystem'}")
            seal, path = self._prove(order, asked, attachment, "issue")
            cluster = ClusterFile.load(self._cluster_path)
            if (token := known.get(path)) is None:
                secret = seal.secret_of(asked["publication"])
                read_only = bool(asked["read_only"] or attachment["read_only"])
                request = CreateToken(name, sealing.seal(cluster.keys, secret, System()), read_only)
                token = {"token": known.cluster.call(request).id, "read_only": read_only}
                known.put(path, token)
        facts = {"cluster_id": cluster.cluster_id.hex(), "meta": list(map(str, cluster.meta))}
        sealed = seal.close(f"token {asked['publication']}", **token, **facts, tls=cluster.tls)
        return types.Sealed(sealed=sealed)

    def revoke_token(self, order: Message) -> None:
        name, asked = order.volume_id, self._open(order)
        if not is_label(name):
            return
        with self._in_turn(order) as known:
            if attachment := known.get(_attachment(name, order.node_id)):
                _revoke(known, self._prove(order, asked, attachment, "revoke")[1])

    @contextlib.contextmanager
    def _in_turn(self, order: Message) -> Iterator[Records]:
        """Each node has its own, so that the pods of a large job start side by side."""
        turn = self._turns.taking(_tokens(order.volume_id, order.node_id))
        with turn, records.opened(self._cluster_path) as known:
            yield known

    def _open(self, order: Message) -> Record:
        """Before any other work, so that a stranger costs the cluster nothing."""
        return Seal(self._node_key).open("order", order.sealed)

    def _prove(
        self, order: Message, asked: Record, attachment: Record, purpose: str
    ) -> tuple[Seal, str]:
        """Check that the sender has the ticket, and return the path of the token's record."""
        seal, publication = Seal(self._node_key, attachment[TICKET]), asked["publication"]
        seal.open(f"{purpose} {publication}", bytes.fromhex(asked["proof"]))
        return seal, f"{_tokens(order.volume_id, order.node_id)}/{terms.digest(publication)}"


def _attachment(volume: str, node: str) -> str:
    assert is_label(volume)
    return f"attachments/{volume}/{terms.digest(node)}"


def _tokens(volume: str, node: str) -> str:
    return f"tokens/{volume}.{terms.digest(node)}"


def _revoke(known: Records, path: str) -> None:
    if record := known.get(path):
        with contextlib.suppress(NotFound):
            known.cluster.revoke_token(record["token"])
        known.drop(path)
