"""The storage reader. It holds the checkpoint that it began with until the load ends.

When ranks load one place together, the coordinator divides the reading, so that what several want
is read once. In a volume it is also the only one to hold the checkpoint. It broadcasts the
metadata, and lends the others the maps of what they read.
"""

import contextlib
import hashlib
import os
import pickle
import re
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from nvstore.api.control import is_mounted
from nvstore.api.lent_directory import BorrowedDirectory, DirectoryLoan, lend_directory, map_files
from nvstore.api.shared import shared_link
from nvstore.base.errors import Corrupt, Error, InvalidArgument, NotFound, Stale
from nvstore.fs.lent_maps import LentMap, Span
from nvstore.protocol.checkpoints import RoundState
from nvstore.protocol.limits import STAGING_PREFIX
from nvstore.torch import layout, locations
from nvstore.torch.load_group import LoadGroup
from nvstore.torch.loading import DataFile, ItemIndex, Loader, WantedItem
from nvstore.torch.locations import AnyCluster, AnyPlace, CheckpointFolder, Location
from nvstore.torch.sharing import Sharing, SharingOrders, make_orders

_RANK_METADATA = re.compile(r"__\d+" + re.escape(layout.METADATA_NAME))


@dataclass(frozen=True, slots=True)
class _Opened:
    directory: DirectoryLoan
    metadata: bytearray


@dataclass(slots=True)
class _JointLoad:
    group: LoadGroup
    orders: list[SharingOrders] | None = None
    """The coordinator's, from planning until they are scattered."""
    begun: bool = False
    """The ranks have their orders, and this one will be told when all have finished."""
    sharing: Sharing | None = None


class StorageReader(storage.StorageReader):
    """Loads from `VOLUME[@SNAPSHOT]:/path`, or from a directory on this host.

    `keep`, `overwrite` and `checkpoint delete` neither break nor mix a load that has begun.
    """

    def __init__(self, place: AnyPlace, *, cluster: AnyCluster = None) -> None:
        self._place = locations.parse(place)
        self._cluster = cluster
        self._folder: CheckpointFolder | None = None
        self._inode = 0
        self._lone_ranks = 0
        """How many ranks saved it, if they did so without collectives."""
        self._rank = 0
        self._metadata: Metadata | None = None
        self._digest = b""
        """Of the metadata as it is stored."""
        self._borrowed: BorrowedDirectory | None = None
        self._joint: _JointLoad | None = None
        self._joint_failure = ""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_folder", "_metadata", "_borrowed", "_joint"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the checkpoint, as the end of a load and the reader's collection do."""
        folder, self._folder = self._folder, None
        self._metadata = self._borrowed = self._joint = None
        if folder is not None:
            with contextlib.suppress(Error):
                folder.close()

    @property
    def checkpoint_id(self) -> str:
        return str(self._place)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return locations.is_place(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.close()
        if checkpoint_id:
            self._place = locations.parse(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        failure, self._joint_failure = self._joint_failure, ""
        if failure and "rank" in kwargs:
            # PyTorch's second try. If it succeeded, this rank alone would skip a collective.
            raise Error(failure)
        if self._metadata is not None or self._joint:  # The last load failed before it read data.
            self.close()
        with self._closing_on_error():
            if group := LoadGroup.of(self, sys._getframe(1)):
                try:
                    return self._read_metadata_together(group)
                except Exception as error:
                    self._joint_failure = str(error) or repr(error)
                    raise
            if self._folder is None:
                self._hold()
            return self._read_metadata(kwargs.get("rank") or 0)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._metadata, self._rank = metadata, kwargs.get("rank", 0)
        # Were `read_metadata` to fail until asked for a rank's own, PyTorch would load without
        # collectives, and one rank's error would leave the others waiting at a barrier.
        if self._lone_ranks and 0 < self._rank < self._lone_ranks:
            with self._closing_on_error():
                vars(metadata).update(vars(self._read_metadata(self._rank)))

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._inode)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """If the checkpoint was replaced while the ranks opened it, all load the newest."""
        if self._lone_ranks not in (0, len(plans)):
            raise InvalidArgument(
                f"{self._place} was saved by {self._lone_ranks} ranks without collectives, so it"
                f" loads only on that many, not on {len(plans)}"
            )
        newest = max(plan.storage_data for plan in plans) if self._is_round() else None
        same_everywhere = all(plan.storage_data == self._inode for plan in plans)
        if self._joint and same_everywhere and not self._lone_ranks:
            self._joint.orders = self._make_orders(self._joint.group, plans)
        return [replace(plan, storage_data=newest) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        joint = self._joint if self._joint and self._joint.begun else None
        try:
            if plan.storage_data not in (None, self._inode):
                self._move_to(plan.storage_data)
            by_file = self._by_file(plan.items)
            with self._naming_damage():
                if joint and joint.sharing:
                    joint.sharing.load(by_file, planner)
                for name, wanted in by_file.items():
                    with contextlib.closing(self._open(name)) as file:
                        Loader(file, planner).load(wanted)
        finally:
            if joint is None:
                self.close()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_metadata_together(self, group: LoadGroup) -> Metadata:
        held = self._inode if self._folder else 0
        alike = group.confer((self._origin(), held), self._compare_ranks)
        opened = self._open_for_all(group) if alike and self._place.volume else None
        if opened is None:
            if self._folder is None:
                self._hold()
            metadata = self._read_metadata(0)
        else:
            assert self._place.volume is not None
            if not group.is_coordinator:
                self.close()
            self._inode, self._lone_ranks = opened.directory.inode, 0
            self._borrowed = BorrowedDirectory(self._cluster, self._place.volume, opened.directory)
            metadata = self._decode(layout.METADATA_NAME, opened.metadata)
        if alike:
            joint = self._joint = _JointLoad(group)
            group.surround_reading(partial(self._begin, joint), partial(_end, joint), self.close)
        return metadata

    def _origin(self) -> tuple[object, ...]:
        """Ranks for which this is equal, and not empty, may read for each other."""
        with contextlib.suppress(Error):  # It is raised again when the rank reads alone.
            if self._is_round():
                return str(self._place), *locations.destination(self._place, self._cluster)
        return ()

    def _compare_ranks(self, said: list[tuple[tuple[object, ...], int]]) -> bool:
        origins, held = map(set, zip(*said, strict=True))
        alike = len(origins) == 1 and () not in origins
        if alike and self._place.volume and len(held) > 1:
            self.close()  # Another rank has seen, or would see, what has the name by now.
        return alike

    def _open_for_all(self, group: LoadGroup) -> _Opened | None:
        """None means that each rank has metadata of its own."""
        assert self._place.volume is not None
        opened: _Opened | Error | None = None
        if group.is_coordinator:
            try:
                if self._folder is None:
                    self._hold()
                if not self._lone_ranks:
                    link = shared_link(self._cluster)
                    directory = link.run(self._place.volume, lend_directory, self._inode)
                    opened = _Opened(directory, self._read_whole(layout.METADATA_NAME))
            except BaseException as error:
                known = isinstance(error, Error)
                group.broadcast(error if known else Error(f"the coordinator failed: {error!r}"))
                raise
        opened = group.broadcast(opened)
        if isinstance(opened, Error):
            raise opened
        return opened

    def _make_orders(self, group: LoadGroup, plans: list[LoadPlan]) -> list[SharingOrders]:
        assert self._metadata is not None
        contents = ItemIndex(self._metadata)
        needs = [contents.needs(plan.items) for plan in plans]
        return make_orders(needs, group.device is not None, self._map_files)

    def _map_files(self, wanted: Mapping[str, set[Span]]) -> dict[str, LentMap]:
        if self._place.volume is None:
            return {}
        return shared_link(self._cluster).run(self._place.volume, map_files, self._inode, wanted)

    def _begin(self, joint: _JointLoad) -> None:
        everyone, joint.orders, joint.begun = joint.orders, None, True
        if (orders := joint.group.scatter(everyone)) is None:
            return
        if self._borrowed:
            self._borrowed.maps = orders.maps
        if orders.anyone_shares:
            checkpoint = self._digest + self._inode.to_bytes(8)
            joint.sharing = Sharing(joint.group, orders.shares, checkpoint, self._open)

    def _hold(self) -> None:
        if os.fsdecode(STAGING_PREFIX) in self._place.path:
            raise NotFound(f"{self._place} is not published: it is where a round is staged")
        location = Location(self._place, self._cluster)
        try:
            self._folder = location.hold(self._place.path)
        except (NotFound, Stale):
            raise NotFound(_why_missing(location)) from None
        self._inode, self._lone_ranks = self._folder.stat(".").st_ino, 0
        try:
            self._folder.stat(layout.METADATA_NAME)
        except NotFound:
            self._lone_ranks = sum(
                bool(_RANK_METADATA.fullmatch(n)) for n in self._folder.listdir()
            )
            if not self._lone_ranks:
                raise NotFound(
                    f"{self._place} has no {layout.METADATA_NAME}: it is not a whole checkpoint of"
                    " torch.distributed.checkpoint"
                ) from None

    def _is_round(self) -> bool:
        """Elsewhere than in nvstore, each host may number one directory differently."""
        return self._place.volume is not None or is_mounted(os.fsencode(self._place.path))

    def _move_to(self, inode: int) -> None:
        planned, lone_ranks = self._metadata, self._lone_ranks
        assert planned is not None
        self.close()
        self._hold()
        self._metadata = self._read_metadata(self._rank)
        same_shapes = self._metadata.state_dict_metadata == planned.state_dict_metadata
        if (self._inode, self._lone_ranks) != (inode, lone_ranks) or not same_shapes:
            raise Stale(f"{self._place} is not the same checkpoint on all ranks; load it again")

    def _read_metadata(self, rank: int) -> Metadata:
        name = layout.metadata_name(rank if self._lone_ranks else None)
        return self._decode(name, self._read_whole(name))

    def _read_whole(self, name: str) -> bytearray:
        with self._naming_damage():
            return locations.read_whole(self._held(), name)

    def _decode(self, name: str, encoded: bytearray) -> Metadata:
        self._digest = hashlib.sha256(encoded).digest()
        with self._naming_damage():
            try:
                metadata = pickle.loads(encoded)
            except Exception as error:
                raise Corrupt(f"{name} cannot be unpickled: {error}") from error
            if not isinstance(metadata, Metadata) or not isinstance(metadata.storage_data, dict):
                raise Corrupt(f"{name} is not a checkpoint's metadata")
        found = getattr(metadata, "storage_meta", None) or StorageMeta()
        metadata.storage_meta = replace(found, load_id=str(uuid.uuid4()))
        return metadata

    def _by_file(self, items: list[ReadItem]) -> dict[str, list[WantedItem]]:
        assert self._metadata is not None
        by_file = defaultdict(list)
        for wanted in map(ItemIndex(self._metadata).find, items):
            by_file[wanted.stored.relative_path].append(wanted)
        return by_file

    def _open(self, name: str) -> DataFile:
        return (self._borrowed or self._held()).open(name, "rb")

    def _held(self) -> CheckpointFolder:
        if self._folder is None:
            raise InvalidArgument("the reader was closed during the load")
        return self._folder

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (NotFound, Corrupt) as error:
            raise Corrupt(f"checkpoint {self._place} is damaged: {error}") from error.__cause__


def _end(joint: _JointLoad) -> None:
    sharing, joint.sharing = joint.sharing, None
    if sharing is not None:
        sharing.finish()


def _why_missing(location: Location) -> str:
    with contextlib.suppress(Error):
        last = location.catalog.show(location.place.path).round
        if last and last.outcome.state == RoundState.OPEN:
            return f"checkpoint {location.place} is not published yet: its ranks are still saving"
        if last and last.outcome.state == RoundState.ABORTED:
            return f"checkpoint {location.place} was never published: {last.outcome.reason}"
    return f"checkpoint {location.place} does not exist"
