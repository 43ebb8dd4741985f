"""The controller's calls about snapshots. A snapshot's id is `VOLUME@SNAPSHOT`."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from nvstore.base.errors import AlreadyExists, Busy, InvalidArgument, NotFound, TryAgain
from nvstore.base.text import quoted
from nvstore.protocol.blocks import DISK_NAME
from nvstore.protocol.limits import is_label
from nvstore.protocol.volumes import SnapshotInfo, VolumeInfo
from nvstore_client.csi import records, terms
from nvstore_client.csi.calls import Turns, require
from nvstore_client.csi.messages import Message, types
from nvstore_client.csi.records import RECORDS_VOLUME, Records

FOR_CLONE = "for-clone-"
"""Starts the name of a snapshot that lasts only while a volume is being cloned."""

_PAGE_PREFIX = ">"


class SnapshotService:
    def __init__(self, cluster_path: Path, turns: Turns) -> None:
        self._cluster_path = cluster_path
        self._turns = turns

    def create_snapshot(self, request: Message) -> Message:
        require(request, "source_volume_id", "name")
        if unknown := terms.own_parameters(request.parameters):
            raise InvalidArgument(f"a snapshot takes no parameter {quoted(min(unknown)[:80])}")
        name, source = terms.label_for(request.name), request.source_volume_id
        with self._turns.taking(source, f"@{name}"), records.opened(self._cluster_path) as known:
            other = (known.get(f"snapshots/{name}") or {}).get("volume")
            if other and other != source and _find(known, other, name):
                raise AlreadyExists(f"snapshot '{name}' exists, and is of volume '{other}'")
            volume = known.volume(source)
            if (snapshot := _find(known, source, name)) and other != source:
                raise AlreadyExists(f"snapshot '{name}' exists, and the driver did not make it")
            known.put(f"snapshots/{name}", {"volume": source})
            snapshot = snapshot or known.cluster.create_snapshot(source, name)
            return types.OneSnapshot(snapshot=_describe(known, volume, snapshot))

    def delete_snapshot(self, request: Message) -> None:
        require(request, "snapshot_id")
        if not is_id(request.snapshot_id):
            return
        source, _, name = request.snapshot_id.partition("@")
        with self._turns.taking(source, f"@{name}"), records.opened(self._cluster_path) as known:
            if known.get(f"snapshots/{name}") == {"volume": source}:
                with contextlib.suppress(NotFound):
                    known.cluster.delete_snapshot(source, name)
                known.drop(f"snapshots/{name}")
            elif _find(known, source, name):
                raise Busy(
                    f"the driver did not make snapshot '{source}@{name}';"
                    " use `nvstore snapshot delete`"
                )

    def list_snapshots(self, request: Message) -> Message:
        sources = {request.source_volume_id, request.snapshot_id.partition("@")[0]} - {""}
        with records.opened(self._cluster_path) as known:
            volumes = map(known.find_volume, sources) if sources else known.cluster.volumes()
            found = {
                f"{volume.name}@{snapshot.name}": (volume, snapshot)
                for volume in volumes
                if volume and volume.snapshots and volume.name != RECORDS_VOLUME
                for snapshot in _of(known, volume.name)
                if not snapshot.name.startswith(FOR_CLONE) and len(sources) < 2
            }
            ids, token = page((id for id in found if request.snapshot_id in ("", id)), request)
            entries = []
            for id in ids:
                with contextlib.suppress(NotFound):  # Deleted meanwhile.
                    entries.append({"snapshot": _describe(known, *found[id])})
        return types.Snapshots(entries=entries, next_token=token)


def is_id(text: str) -> bool:
    return all(map(is_label, text.partition("@")[::2]))


def page(ids: Iterable[str], request: Message) -> tuple[list[str], str]:
    """Return a page and the next token. That names an id, so deletions make no page skip one."""
    token, most = request.starting_token, request.max_entries
    if most < 0:
        raise InvalidArgument("max_entries cannot be negative")
    if token and not token.startswith(_PAGE_PREFIX):
        raise TryAgain("the starting token is not one of this driver's; list from the start")
    rest = sorted(id for id in ids if id > token.removeprefix(_PAGE_PREFIX))
    return (rest[:most], _PAGE_PREFIX + rest[most - 1]) if 0 < most < len(rest) else (rest, "")


def _of(known: Records, volume: str) -> list[SnapshotInfo]:
    try:
        return known.cluster.snapshots(volume)
    except NotFound:
        return []


def _find(known: Records, volume: str, name: str) -> SnapshotInfo | None:
    return next((one for one in _of(known, volume) if one.name == name), None)


def _describe(known: Records, volume: VolumeInfo, snapshot: SnapshotInfo) -> Message:
    """Its size is the least that a volume made from it can have."""
    id, size_bytes = f"{volume.name}@{snapshot.name}", snapshot.used_bytes
    if volume.block:
        size_bytes = known.cluster.volume(id).stat(DISK_NAME).st_size
    seconds, nanos = divmod(snapshot.created_ns, 10**9)
    return types.Snapshot(
        snapshot_id=id,
        source_volume_id=volume.name,
        size_bytes=size_bytes,
        creation_time={"seconds": seconds, "nanos": nanos},
        ready_to_use=True,
    )
