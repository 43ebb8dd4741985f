"""The controller's calls that make, grow, list and delete volumes.

Making a volume takes several requests, and the controller may die between any two. So the record
comes first and says what was asked, each step can be repeated, and the record says `made` last.

Invariant: a volume is handed out only once its record says `made`, and is never removed without
a time to undelete it after that. A volume that has no record was made by hand, and is neither
taken nor deleted.
"""

import contextlib
import time
from pathlib import Path
from typing import Any

from nvstore.base.errors import (
    AlreadyExists,
    Busy,
    Error,
    InvalidArgument,
    NotFound,
    TryAgain,
    Unavailable,
    Unreachable,
)
from nvstore.base.text import quoted
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import is_label
from nvstore.protocol.volumes import DEFAULT_UNDELETE_S, CloneVolume, VolumeInfo, VolumeState
from nvstore_client.csi import records, snapshots, terms
from nvstore_client.csi.calls import Refusal, Turns, require
from nvstore_client.csi.messages import ControllerFeature, Message, types
from nvstore_client.csi.records import RECORDS_VOLUME, Record, Records

_CLONING_S = 8.0
_OPEN_TOP = {"mode": 0o777, "uid": 0, "gid": 0}
"""Like an emptyDir, a new volume is open to any user of a pod that has the claim."""
_SETTINGS = ("inodes", "bandwidth", "operations", "snapshot-every", "snapshot-keep", "copies", "ec")


class VolumeService:
    def __init__(self, cluster_path: Path, turns: Turns) -> None:
        self._cluster_path = cluster_path
        self._turns = turns

    def controller_get_capabilities(self, _: Message) -> Message:
        return types.Features(capabilities=[{"rpc": {"type": one}} for one in ControllerFeature])

    def create_volume(self, request: Message) -> Message:
        require(request, "name", "volume_capabilities")
        name, block = (
            terms.label_for(request.name),
            terms.are_for_block(request.volume_capabilities),
        )
        parameters = terms.parse_parameters(request.parameters, block)
        terms.size_for(request.capacity_range, block)
        source = _source_of(request)
        asked = {"block": block, "parameters": parameters, "source": source}
        with self._turns.taking(name), records.opened(self._cluster_path) as known:
            volume, record = known.find_volume(name), known.get(f"volumes/{name}")
            if name == RECORDS_VOLUME or (volume and (record or {}).get("asked") != asked):
                raise AlreadyExists(f"volume '{name}' exists, and was made in another way")
            if not (volume and record and record["made"]):
                volume = _make(known, name, asked, request.capacity_range, volume)
        wanted, size_bytes = request.capacity_range, volume.size_bytes or float("inf")
        if not wanted.required_bytes <= size_bytes <= (wanted.limit_bytes or size_bytes):
            raise AlreadyExists(f"volume '{name}' exists, with {volume.size_bytes} bytes")
        described = _describe(volume)
        if source:
            described.content_source.CopyFrom(request.volume_content_source)
        return types.OneVolume(volume=described)

    def delete_volume(self, request: Message) -> None:
        require(request, "volume_id")
        name = request.volume_id
        with self._turns.taking(name), records.opened(self._cluster_path) as known:
            if not known.find_volume(name):
                if is_label(name):
                    known.drop(f"volumes/{name}")
                return
            if (record := known.get(f"volumes/{name}")) is None:
                raise Busy(f"the driver did not make volume '{name}'; use `nvstore volume delete`")
            if attached := next(known.below(f"attachments/{name}"), None):
                raise Busy(f"volume '{name}' is in use on node {quoted(attached[1]['node'])}")
            if kept := [one.name for one in known.cluster.snapshots(name) if not one.scheduled]:
                raise Busy(
                    f"volume '{name}' has {len(kept)} snapshots that would go with it, such as"
                    f" '{kept[0]}'; delete them first"
                )
            keep_s = record["asked"]["parameters"].get("undelete-for", DEFAULT_UNDELETE_S)
            known.cluster.delete_volume(name, undelete_for=keep_s)
            known.drop(f"volumes/{name}")

    def controller_expand_volume(self, request: Message) -> Message:
        require(request, "volume_id", "capacity_range")
        wanted = request.capacity_range
        if not (wanted.required_bytes or wanted.limit_bytes):
            raise InvalidArgument("the capacity range is empty")
        with self._turns.taking(request.volume_id), records.opened(self._cluster_path) as known:
            volume = known.volume(request.volume_id)
            if request.HasField("volume_capability"):
                terms.RequestedAccess.of(request.volume_capability).require_kind(volume.block)
            size_bytes = terms.size_for(wanted, volume.block, volume.size_bytes)
            if 0 < volume.size_bytes < size_bytes:  # With no quota it is large enough.
                known.cluster.update_volume(volume.name, size=size_bytes)
        return types.Expanded(capacity_bytes=size_bytes, node_expansion_required=volume.block)

    def validate_volume_capabilities(self, request: Message) -> Message:
        require(request, "volume_id", "volume_capabilities")
        with records.opened(self._cluster_path) as known:
            volume = known.volume(request.volume_id)
            record = known.get(f"volumes/{volume.name}")
        try:
            for capability in request.volume_capabilities:
                terms.RequestedAccess.of(capability).require_kind(volume.block)
            parameters = terms.parse_parameters(request.parameters, volume.block)
        except InvalidArgument as error:
            return types.Validated(message=str(error))
        if parameters and not (record and record["asked"]["parameters"] == parameters):
            return types.Validated(message="the volume was made with other parameters")
        confirmed = types.Confirmed(
            volume_capabilities=request.volume_capabilities, parameters=request.parameters
        )
        return types.Validated(confirmed=confirmed)

    def list_volumes(self, request: Message) -> Message:
        with records.opened(self._cluster_path) as known:
            found = {one.name: one for one in known.cluster.volumes() if one.name != RECORDS_VOLUME}
        names, token = snapshots.page(found, request)
        entries = [{"volume": _describe(found[name])} for name in names]
        return types.Volumes(entries=entries, next_token=token)

    def get_capacity(self, request: Message) -> Message:
        layout = terms.layout_in(terms.parse_parameters(request.parameters, False)) or Layout(2)
        try:
            terms.are_for_block(request.volume_capabilities)
        except InvalidArgument:
            return types.Capacity()
        with records.opened(self._cluster_path) as known:
            devices = [one for one in known.cluster.devices() if one.is_in_pool]
        if len({one.node for one in devices}) < layout.width:
            return types.Capacity()
        free_bytes = sum(one.free_bytes for one in devices)
        return types.Capacity(available_capacity=int(free_bytes / layout.overhead))


def _describe(volume: VolumeInfo) -> Message:
    return types.Volume(volume_id=volume.name, capacity_bytes=volume.size_bytes)


def _source_of(request: Message) -> str:
    """Return `VOLUME`, `VOLUME@SNAPSHOT`, or nothing for an empty volume."""
    if not request.HasField("volume_content_source"):
        return ""
    source = request.volume_content_source
    snapshot, volume = str(source.snapshot.snapshot_id), str(source.volume.volume_id)
    if bool(snapshot) == bool(volume):
        raise InvalidArgument("a content source names either a snapshot or a volume")
    if not (snapshots.is_id(snapshot) or is_label(volume)):
        raise NotFound(f"the source {quoted((snapshot or volume)[:130])} does not exist")
    return snapshot or volume


def _make(
    known: Records, name: str, asked: Record, wanted: Message, volume: VolumeInfo | None
) -> VolumeInfo:
    """`volume` is what an earlier call left unfinished."""
    parameters: dict[str, Any] = asked["parameters"]
    known.put(f"volumes/{name}", {"asked": asked, "made": False})
    try:
        if asked["source"]:
            volume = _clone(known, name, asked, volume)
            least_bytes = volume.size_bytes if volume.block else volume.used_bytes
        else:
            layout: Record = {key: parameters.get(key) for key in ("copies", "ec")}
            size_bytes, least_bytes = terms.size_for(wanted, asked["block"]), 0
            volume = volume or known.cluster.create_volume(
                name, size=size_bytes, block=asked["block"], **layout
            )
        if not volume.block:
            _set_top(known, name, parameters if asked["source"] else _OPEN_TOP | parameters)
        settings = {key.replace("-", "_"): parameters.get(key) for key in _SETTINGS}
        size_bytes = terms.size_for(wanted, volume.block, least_bytes)
        volume = known.cluster.update_volume(name, size=size_bytes, **settings)
    except (TryAgain, Unavailable, Unreachable):
        raise
    except (Error, Refusal) as error:
        # Kubernetes takes any other code for final, and would never delete what is left.
        if known.find_volume(name):
            if not isinstance(error, InvalidArgument | NotFound | Refusal):
                raise TryAgain(f"volume '{name}' is half made: {error}") from None
            known.cluster.delete_volume(name, now=True)
        _drop_passing_snapshot(known, name, asked["source"])
        known.drop(f"volumes/{name}")
        raise
    known.put(f"volumes/{name}", {"asked": asked, "made": True})
    return volume


def _set_top(known: Records, name: str, parameters: dict[str, Any]) -> None:
    tree = known.cluster.volume(name)
    if parameters.keys() & {"uid", "gid"}:
        tree.chown("/", parameters.get("uid", -1), parameters.get("gid", -1))
    if "mode" in parameters:
        tree.chmod("/", parameters["mode"])


def _clone(known: Records, name: str, asked: Record, volume: VolumeInfo | None) -> VolumeInfo:
    origin, _, snapshot = asked["source"].partition("@")
    passing = _passing_snapshot(name)
    if volume is None:
        if known.volume(origin).block != asked["block"]:
            raise InvalidArgument("a clone has the volume mode of its source")
        if not snapshot:
            with contextlib.suppress(AlreadyExists):
                known.cluster.create_snapshot(origin, passing)
        volume = known.cluster.call(CloneVolume(origin, snapshot or passing, name))
    deadline = time.monotonic() + _CLONING_S
    while (volume := known.volume(name)).state == VolumeState.CLONING:
        if time.monotonic() > deadline:
            raise TryAgain(f"volume '{name}' is still being cloned")
        time.sleep(0.05)
    _drop_passing_snapshot(known, name, asked["source"])
    return volume


def _passing_snapshot(clone: str) -> str:
    return snapshots.FOR_CLONE + terms.digest(clone)


def _drop_passing_snapshot(known: Records, clone: str, source: str) -> None:
    """One that stayed would keep its volume from being deleted, and Kubernetes cannot see it."""
    if known.find_volume(source):
        with contextlib.suppress(NotFound):
            known.cluster.delete_snapshot(source, _passing_snapshot(clone))
