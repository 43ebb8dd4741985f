"""The node plugin: it gets each pod a token, and has the mounter mount the volume with it.

It holds no mount and no cluster key, and needs no privilege, so it can restart at any time. A file
for each publication is written before anything is asked of others, and removed after all is undone.
"""

import json
import logging
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from grpc import StatusCode

from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import AlreadyExists, Busy, Error, InvalidArgument, NotFound
from nvstore.base.text import quoted
from nvstore_client.csi import terms
from nvstore_client.csi.calls import Refusal, Turns, ask, require
from nvstore_client.csi.messages import Message, NodeFeature, types
from nvstore_client.csi.tickets import TICKET, Seal

log = logging.getLogger(__name__)

_ANNOUNCE_S, _ANNOUNCE_AGAIN_S = 5.0, 600.0
_GROWTH_S = 30.0
_MAX_PATH_BYTES = 4095


@dataclass(frozen=True, slots=True)
class Publication:
    volume: str
    target: str
    block: bool
    mode: int
    options: str
    read_only: bool
    ticket: str
    id: str
    """Random, so that no two mounts ever have the same token."""

    @property
    def terms(self) -> tuple[object, ...]:
        return self.volume, self.block, self.mode, self.options, self.read_only


class NodeService:
    def __init__(
        self, name: str, state: Path, controller: str, node_key: Path, mounter: Path
    ) -> None:
        self._name = name
        self._state = state
        self._controller = controller
        self._node_key = node_key
        self._mounter = mounter
        self._turns = Turns()
        self._claiming = threading.Lock()
        state.mkdir(mode=0o700, parents=True, exist_ok=True)

    def keep_announcing(self, stop: threading.Event) -> None:
        """Again and again, since the controller's records may be restored from before."""
        while not stop.wait(_ANNOUNCE_AGAIN_S if self._announce() else _ANNOUNCE_S):
            pass

    def node_get_capabilities(self, _: Message) -> Message:
        return types.Features(capabilities=[{"rpc": {"type": one}} for one in NodeFeature])

    def node_get_info(self, _: Message) -> Message:
        self._announce()
        return types.NodeInfo(node_id=self._name)

    def node_publish_volume(self, request: Message) -> None:
        require(request, "volume_id", "target_path", "volume_capability")
        access, target = (
            terms.RequestedAccess.of(request.volume_capability),
            _path(request.target_path),
        )
        read_only = request.readonly or access.read_only or "ro" in access.options.split(",")
        wanted = Publication(
            *(request.volume_id, target, access.block, access.mode, access.options, read_only),
            request.publish_context.get(TICKET, ""),
            secrets.token_hex(16),
        )
        with self._turns.taking(target):
            if found := self._find(target):
                if found.terms != wanted.terms:
                    raise AlreadyExists(f"{quoted(target)} has a volume published in another way")
                if found.ticket == wanted.ticket and self._is_sound(found):
                    return
                # Its mount has died, or the volume was taken from this node and given back.
                if found.ticket != wanted.ticket:  # A wrong ticket must not end a good mount.
                    self._order("RevokeToken", "revoke", wanted)
                self._withdraw(found)
            self._claim(wanted, access.many_pods)
            try:
                self._mount(wanted)
            except (Refusal, Error) as error:
                # What is only slow goes on, and the next call finds it done.
                if not (isinstance(error, Refusal) and error.code == StatusCode.DEADLINE_EXCEEDED):
                    self._give_up(wanted, error)
                raise

    def node_unpublish_volume(self, request: Message) -> None:
        require(request, "volume_id", "target_path")
        target = _path(request.target_path)
        with self._turns.taking(target):
            found = self._find(target)
            if found is None:  # After a reboot, all that is left is the empty mount point.
                ask(self._mounter, "Unmount", volume_id=request.volume_id, target_path=target)
            elif found.volume == request.volume_id:
                self._withdraw(found)

    def node_get_volume_stats(self, request: Message) -> Message:
        return self._measure(self._published(request))

    def node_expand_volume(self, request: Message) -> Message:
        """A device follows its volume by itself. This returns once it has."""
        found = self._published(request)
        if request.HasField("volume_capability"):
            terms.RequestedAccess.of(request.volume_capability).require_kind(found.block)
        terms.size_for(request.capacity_range, found.block)
        deadline = time.monotonic() + _GROWTH_S
        while True:
            measured = self._measure(found)
            if not measured.usage:
                raise Busy(measured.volume_condition.message)
            size_bytes = measured.usage[0].total
            if not found.block:
                return types.NodeExpanded()
            if size_bytes >= request.capacity_range.required_bytes:
                return types.NodeExpanded(capacity_bytes=size_bytes)
            if time.monotonic() > deadline:
                # After OUT_OF_RANGE the kubelet would never ask again.
                raise Refusal(StatusCode.UNAVAILABLE, f"the device still has {size_bytes} bytes")
            time.sleep(0.2)

    def _announce(self) -> bool:
        try:
            sealed = Seal(self._node_key).close("node", node=self._name)
            ask(self._controller, "AnnounceNode", _ANNOUNCE_S, sealed=sealed)
        except (Refusal, Error) as error:
            log.warning("cannot tell the controller of this node: %s", error)
            return False
        return True

    def _claim(self, wanted: Publication, shared: bool) -> None:
        with self._claiming:
            if not shared and (other := next(self._of(wanted.volume), None)):
                raise Busy(f"the volume is for one pod, and is at {quoted(other.target)}")
            file = self._file(wanted.target)
            file.with_suffix(".new").write_text(json.dumps(asdict(wanted)))
            file.with_suffix(".new").replace(file)

    def _mount(self, publication: Publication) -> None:
        seal = Seal(self._node_key, publication.ticket)
        sealed = self._order("IssueToken", "issue", publication).sealed
        given = seal.open(f"token {publication.id}", sealed)
        cluster = ClusterFile(
            bytes.fromhex(given["cluster_id"]),
            seal.secret_of(publication.id),
            tuple(map(Address.parse, given["meta"])),
            token=given["token"],
            tls=given["tls"],
        )
        with tempfile.TemporaryDirectory(dir=self._state) as directory:
            cluster.save(file := Path(directory, "cluster.toml"))
            text = file.read_text()
        ask(
            self._mounter,
            "Mount",
            volume_id=publication.volume,
            target_path=publication.target,
            block=publication.block,
            options=publication.options + ",ro" * given["read_only"],
            cluster_file=text,
        )

    def _withdraw(self, publication: Publication) -> None:
        """In this order, since a mount needs its token to store what it still holds."""
        ask(self._mounter, "Unmount", volume_id=publication.volume, target_path=publication.target)
        try:
            self._order("RevokeToken", "revoke", publication)
        except Refusal as refusal:
            # The ticket or the node key has changed. Detaching revokes all that a ticket gave.
            if refusal.code != StatusCode.UNAUTHENTICATED:
                raise
        self._file(publication.target).unlink()

    def _give_up(self, publication: Publication, cause: Exception) -> None:
        """Kubernetes unpublishes after a failure only if its code says that it may pass."""
        try:
            self._withdraw(publication)
        except (Refusal, Error) as error:
            log.warning("%s is left for a later call: %s", quoted(publication.target), error)
            raise Refusal(StatusCode.UNAVAILABLE, str(cause)) from None

    def _order(self, call: str, purpose: str, publication: Publication) -> Message:
        proof = Seal(self._node_key, publication.ticket).close(f"{purpose} {publication.id}")
        sealed = Seal(self._node_key).close(
            "order",
            publication=publication.id,
            proof=proof.hex(),
            block=publication.block,
            read_only=publication.read_only,
        )
        names = {"volume_id": publication.volume, "node_id": self._name}
        return ask(self._controller, call, **names, sealed=sealed)

    def _is_sound(self, publication: Publication) -> bool:
        try:
            return bool(self._measure(publication).usage)
        except Refusal as refusal:
            if refusal.code != StatusCode.NOT_FOUND:
                raise
            return False

    def _measure(self, found: Publication) -> Message:
        return ask(self._mounter, "Measure", volume_id=found.volume, volume_path=found.target)

    def _published(self, request: Message) -> Publication:
        require(request, "volume_id", "volume_path")
        path = os.path.normpath(request.volume_path)
        # The kubelet asks about a device at its own bind mount of it. Both are named for the pod.
        devices = (one for one in self._of(request.volume_id) if one.block)
        alike = (one for one in devices if Path(one.target).name == Path(path).name)
        found = self._find(path) or next(alike, None)
        if found is None or found.volume != request.volume_id:
            raise NotFound(f"the volume is not published at {quoted(request.volume_path[:4096])}")
        return found

    def _of(self, volume: str) -> Iterator[Publication]:
        found = map(_load, self._state.glob("*.json"))
        return (one for one in found if one and one.volume == volume)

    def _file(self, target: str) -> Path:
        return self._state / f"{terms.digest(target)}.json"

    def _find(self, target: str) -> Publication | None:
        return _load(self._file(target))


def _load(file: Path) -> Publication | None:
    try:
        return Publication(**json.loads(file.read_text()))
    except FileNotFoundError:
        return None


def _path(text: str) -> str:
    if not text.startswith("/") or "\0" in text or len(text.encode()) > _MAX_PATH_BYTES:
        raise InvalidArgument(f"{quoted(text[:200])} is not an absolute path")
    return os.path.normpath(text)
