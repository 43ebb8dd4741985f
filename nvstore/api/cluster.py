"""A cluster: its volumes, snapshots, nodes and health."""

import os
import time
from typing import Self

import trio

from nvstore.api.link import ClusterLink
from nvstore.api.operating import Operating
from nvstore.api.tenants import Tenants
from nvstore.api.volume import Volume
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import (
    AccessDenied,
    Error,
    IncompatibleVersion,
    InvalidArgument,
    Unavailable,
)
from nvstore.base.units import parse_duration, parse_rate, parse_size
from nvstore.fs.filesystem import split_volume
from nvstore.fs.settings import DEFAULT_BUFFER_BYTES, DEFAULT_CONNECT_TIMEOUT_S, Settings
from nvstore.protocol import nodes as node_requests
from nvstore.protocol import volumes as requests
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import DEFAULT_IO_TIMEOUT_S, check_label
from nvstore.protocol.nodes import Device, DeviceMode, Node, Status
from nvstore.protocol.volumes import DEFAULT_UNDELETE_S, SnapshotInfo, VolumeInfo, VolumeState


def connect(
    cluster: str | os.PathLike[str] | None = None,
    *,
    io_timeout: float | str = DEFAULT_IO_TIMEOUT_S,
    connect_timeout: float | str = DEFAULT_CONNECT_TIMEOUT_S,
    buffer: int | str = DEFAULT_BUFFER_BYTES,
) -> "Cluster":
    """Connect with a cluster file: this one, else $NVSTORE_CLUSTER, else the system's.

    Later outages shorter than `io_timeout` are pauses. `buffer` bounds the memory that each
    volume uses for data on its way to or from the cluster.
    """
    settings = Settings(
        parse_duration(io_timeout), parse_duration(connect_timeout), parse_size(buffer)
    )
    file = ClusterFile.load(cluster)
    link = ClusterLink(file, settings)
    link.connect()
    return Cluster(link, file)


class Cluster(Operating, Tenants):
    """Thread-safe, and usable after `fork` and through `pickle`. A pickle holds the key."""

    def __init__(self, link: ClusterLink, file: ClusterFile) -> None:
        self._link = link
        self._file = file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Commit what open files have pending, and end this process's leases."""
        self._link.close()

    def volume(self, name: str) -> Volume:
        """Open `VOLUME`, or `VOLUME@SNAPSHOT` to read."""
        wanted, _ = split_volume(name)
        volume = Volume(self._link, name)
        if not self._link.has_lease(name):
            self._link.run(name, lambda _: trio.lowlevel.checkpoint())
            return volume
        try:
            if volume.info().name == wanted:
                return volume
        except (Unavailable, AccessDenied, InvalidArgument):
            raise
        except Error:
            pass
        self._link.detach(name)  # The lease may be on a volume that had this name before.
        volume.info()
        return volume

    def status(self) -> Status:
        return self.call(node_requests.GetStatus())

    def devices(self) -> list[Device]:
        """A removed device is listed only while its daemon still serves it."""
        known = self.call(node_requests.GetDeviceMap()).devices
        return [device for device in known if device.is_up or device.mode != DeviceMode.REMOVED]

    def nodes(self) -> list[Node]:
        return list(self.call(node_requests.ListNodes(with_daemons=True)).nodes)

    def add_node(self, name: str, rack: str = "") -> None:
        self.call(node_requests.AddNode(name, rack))

    def create_volume(
        self,
        name: str,
        *,
        size: int | str = 0,
        copies: int | None = None,
        ec: str | None = None,
        block: bool = False,
        expires: float | str = 0,
    ) -> VolumeInfo:
        """Keep 2 copies, or `copies`, or the shards of `ec="K+M"`. The caller owns the top.

        `size` is a block volume's size, and a file volume's quota on file bytes, 0 being none.
        """
        layout = _layout(copies, ec) or Layout(2)
        owner, shards = (os.geteuid(), os.getegid()), (layout.data_shards, layout.parity_shards)
        return self.call(
            requests.CreateVolume(
                name,
                layout.copies,
                parse_size(size),
                *owner,
                *shards,
                block,
                parse_duration(expires),
            )
        )

    def volumes(self, deleted: bool = False) -> list[VolumeInfo]:
        return list(self.call(requests.ListVolumes(deleted)).volumes)

    def volume_info(self, name: str) -> VolumeInfo:
        return self.call(requests.GetVolume(check_label("volume", name)))

    def update_volume(
        self,
        name: str,
        *,
        size: int | str | None = None,
        new_name: str | None = None,
        snapshot_every: float | str | None = None,
        snapshot_keep: int | None = None,
        inodes: int | None = None,
        reserve: int | str | None = None,
        bandwidth: int | str | None = None,
        operations: int | None = None,
        expires: float | str | None = None,
        copies: int | None = None,
        ec: str | None = None,
    ) -> VolumeInfo:
        """Change what is not None. For a quota, limit or expiry, 0 is none. Rates are a second.

        With `copies` or `ec` it returns at once, and `converted` is None again when all is done.
        """
        layout = _layout(copies, ec)
        info = self.call(
            requests.UpdateVolume(
                name,
                None if size is None else parse_size(size),
                new_name,
                None if snapshot_every is None else parse_duration(snapshot_every),
                snapshot_keep,
                inodes,
                None if reserve is None else parse_size(reserve),
                None if bandwidth is None else parse_rate(bandwidth),
                operations,
                None if expires is None else parse_duration(expires),
                layout,
            )
        )
        if info.name != name:
            self._link.detach(name)
        if layout not in (None, info.layout):
            raise IncompatibleVersion("the metadata server cannot change a layout; upgrade it")
        return info

    def delete_volume(
        self, name: str, *, now: bool = False, undelete_for: float | str = DEFAULT_UNDELETE_S
    ) -> None:
        self.call(requests.DeleteVolume(name, 0 if now else parse_duration(undelete_for)))
        self._link.detach(name)

    def undelete_volume(self, name: str) -> VolumeInfo:
        return self.call(requests.UndeleteVolume(name))

    def clone_volume(self, name: str, snapshot: str, new_name: str) -> VolumeInfo:
        self.call(requests.CloneVolume(name, snapshot, new_name))
        return self._await_ready(new_name)

    def create_snapshot(self, volume: str, name: str) -> SnapshotInfo:
        """The snapshot holds all that was synced or closed before the call."""
        return self.call(requests.CreateSnapshot(volume, name))

    def snapshots(self, volume: str) -> list[SnapshotInfo]:
        return list(self.call(requests.ListSnapshots(volume)).snapshots)

    def restore_snapshot(self, volume: str, name: str) -> None:
        """Put the volume back as the snapshot has it. All of its snapshots stay."""
        self.call(requests.RestoreSnapshot(volume, name))
        self._await_ready(volume)

    def delete_snapshot(self, volume: str, name: str) -> None:
        self.call(requests.DeleteSnapshot(volume, name))
        self._link.detach(f"{volume}@{name}")

    def _await_ready(self, name: str) -> VolumeInfo:
        while (info := self.volume_info(name)).state != VolumeState.READY:
            time.sleep(0.02)
        return info


def _layout(copies: int | None, ec: str | None) -> Layout | None:
    if ec is not None and copies is not None:
        raise InvalidArgument("a volume has either copies or an erasure code, not both")
    if ec is not None:
        return Layout.parse(ec)
    return None if copies is None else Layout(copies)
