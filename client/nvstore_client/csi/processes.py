"""The driver's three processes. Each serves for as long as its `with` block lasts."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import BadConfig, InvalidArgument
from nvstore.base.text import printable
from nvstore_client.csi.attachments import NodeTokens, TokenClient
from nvstore_client.csi.calls import Turns, serving
from nvstore_client.csi.identity import IdentityService, Registration
from nvstore_client.csi.mounter import Mounter
from nvstore_client.csi.node import NodeService
from nvstore_client.csi.snapshots import SnapshotService
from nvstore_client.csi.tickets import Seal
from nvstore_client.csi.volumes import VolumeService

_MAX_NODE_BYTES = 256


@contextlib.contextmanager
def controller(
    cluster_path: Path, endpoint: Path, listen: Address, node_key: Path
) -> Iterator[int]:
    """Yield the port at which node plugins get tokens."""
    Seal(node_key)
    if ClusterFile.load(cluster_path).token:
        raise BadConfig(f"{printable(cluster_path)} has a token; the controller needs the key")
    turns = Turns()
    parts = [part(cluster_path, turns) for part in (VolumeService, SnapshotService, NodeTokens)]
    with (
        serving(str(listen), TokenClient(cluster_path, turns, node_key)) as port,
        serving(endpoint, IdentityService(), *parts),
    ):
        yield port


@contextlib.contextmanager
def node(
    name: str,
    endpoint: Path,
    controller: Address,
    node_key: Path,
    state: Path,
    registration: Path | None,
) -> Iterator[None]:
    Seal(node_key)
    if not 0 < len(name.encode(errors="replace")) <= _MAX_NODE_BYTES or not name.isprintable():
        raise InvalidArgument(f"a node's id has from 1 to {_MAX_NODE_BYTES} bytes of text")
    plugin = NodeService(
        name, state / "published", str(controller), node_key, state / "mounter.sock"
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(serving(endpoint, IdentityService(), plugin))
        if registration:
            stack.enter_context(serving(registration, Registration(endpoint)))
        stack.callback((stop := threading.Event()).set)
        threading.Thread(target=plugin.keep_announcing, args=[stop], daemon=True).start()
        yield


@contextlib.contextmanager
def mounter(state: Path, log: Path | None) -> Iterator[Mounter]:
    servant = Mounter(state / "mounts", log)
    with serving(state / "mounter.sock", servant):
        yield servant
