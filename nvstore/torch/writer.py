"""The storage writer: each save is one checkpoint round.

With collectives, the coordinator opens the round while it plans, and votes in `finish`, once the
metadata is durable. In a volume it is the save's only client: it lends keys to the other ranks, and
commits what they return. In a mount, or if the ranks' places or tokens differ, every other rank
joins, writes and votes in `write_data`. Without collectives, each rank does all of that for itself,
and waits for the outcome in `finish`.

PyTorch has no hook for a save that fails: it skips `finish`. So a rank that fails aborts the round,
and the coordinator aborts it when its writer is collected or the place is saved to again.
"""

import contextlib
import os
import pickle
import threading
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from nvstore.api.attempts import launcher_attempt
from nvstore.api.coordinated import RankFile
from nvstore.api.places import Place
from nvstore.api.ranks import RankTerms, find_rank_terms
from nvstore.api.shared import shared_link
from nvstore.base.errors import InvalidArgument
from nvstore.protocol.checkpoints import DEFAULT_ROUND_TIMEOUT_S
from nvstore.torch import layout, locations, staging, ticket
from nvstore.torch.coordinating import CoordinatedSave, is_receipt, store_items
from nvstore.torch.locations import AnyCluster, AnyPlace, Location, Round
from nvstore.torch.saving import save_items
from nvstore.torch.ticket import PlanPrefix, Ticket, TicketRequest

_SUPERSEDED = "began the save again"
_OVERTAKEN = "the writer was closed, or used for another save, during this one"

_coordinated: "weakref.WeakValueDictionary[Place, Round]" = weakref.WeakValueDictionary()


@dataclass(slots=True)
class _Begun:
    """One save. Asynchronous ones that overlap must not take each other's round or place."""

    thread: int
    place: Place
    round: Round | None = None
    save: CoordinatedSave | None = None


class StorageWriter(storage.StorageWriter, AsyncStager):
    """Saves to `VOLUME:/path`, or to a path in a mount, whole or not at all.

    After publishing, all but the `keep` newest checkpoints of its series are removed, except pinned
    ones and every `keep_every`th. The series is the names beside it that differ only in their
    numbers, or that match `keep_matching`. An `incremental` save sends only what differs from the
    newest checkpoint beside it. `world_size` and `attempt` matter only with
    `use_collectives=False`, and default from the default process group and the launcher.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        place: AnyPlace,
        *,
        keep: int | None = 0,
        keep_every: int | None = 0,
        keep_matching: str | None = None,
        overwrite: bool = False,
        incremental: bool = False,
        timeout: float | str = DEFAULT_ROUND_TIMEOUT_S,
        cluster: AnyCluster = None,
        world_size: int | None = None,
        attempt: str | None = None,
    ) -> None:
        self._place = locations.parse(place)
        ranks = 1 if world_size is None else world_size
        self._rank_terms = find_rank_terms(
            0, ranks, "", timeout, keep, keep_every, overwrite, keep_matching
        )
        self._incremental = incremental
        self._cluster = cluster
        self._world_size = world_size
        self._attempt = attempt
        self._save_id = str(uuid.uuid4())
        self._rank = 0
        self._use_collectives = True
        self._is_coordinator = True
        self._begun: _Begun | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_begun": None}

    @property
    def checkpoint_id(self) -> str:
        return str(self._place)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return locations.is_place(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._place = locations.parse(checkpoint_id)

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self._save_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copy the state for `async_save`. The copy is valid while the returned dict lives."""
        return staging.stage(state_dict)

    def close(self) -> None:
        """Abort a save that did not finish, and free the memory kept for asynchronous saves."""
        self._abandon("closed its writer")
        staging.free_buffers()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._abandon(_SUPERSEDED)
        self._begun = _Begun(threading.get_ident(), self._place)
        ticket.collect()
        ticket.collect_destinations()
        self._is_coordinator = is_coordinator
        self._rank = kwargs.get("rank", 0)
        self._use_collectives = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if self._is_coordinator or not self._use_collectives:
            return plan
        request = TicketRequest(self._rank, locations.destination(self._own().place, self._cluster))
        return replace(plan, storage_data=request)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if not self._use_collectives:
            return [replace(plan, storage_data=PlanPrefix.of(self._rank)) for plan in plans]
        if self._world_size not in (None, len(plans)):
            raise InvalidArgument(f"the world size is {len(plans)}, not {self._world_size}")
        begun = self._own()
        if earlier := _coordinated.pop(begun.place, None):
            earlier.abandon(_SUPERSEDED)
        sent: list[Ticket | PlanPrefix] = [*self._open_round(begun, len(plans))]
        sent[self._rank] = PlanPrefix.of(self._rank)
        return [replace(plan, storage_data=one) for plan, one in zip(plans, sent, strict=True)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        invitation, begun = ticket.collect(), self._own()
        if save := begun.save:
            with _aborting_on_error(begun, save.round):
                known = save.known_hashes.pop(0, b"")
                results = self._store(save.round.own_file(), known, plan, planner)
        elif invitation and invitation.assignment:
            file = RankFile.begin(shared_link(self._cluster), invitation.assignment)
            results = self._store(file, invitation.known_hashes, plan, planner)
        else:
            results = self._join_and_write(begun, invitation, plan, planner)
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        begun = self._own()
        current, save = begun.round, begun.save
        begun.round = begun.save = None
        if current is None:
            raise InvalidArgument(_OVERTAKEN)
        with _aborting_on_error(begun, current):
            if save is not None:
                save.commit(results)
            metadata.version = CURRENT_DCP_VERSION
            metadata.storage_data = {
                one.index: one.storage_data
                for rank in results
                for one in rank
                if not is_receipt(one)
            }
            metadata.storage_meta = self.storage_meta()
            name = layout.metadata_name(None if self._use_collectives else self._rank)
            locations.write_whole(current, name, pickle.dumps(metadata))
        self._save_id = str(uuid.uuid4())
        current.__exit__(None, None, None)

    def _own(self) -> _Begun:
        if (begun := self._begun) is None or begun.thread != threading.get_ident():
            raise InvalidArgument(_OVERTAKEN)
        return begun

    def _open_round(self, begun: _Begun, world_size: int) -> list[Ticket]:
        location, attempt = Location(begun.place, self._cluster), uuid.uuid4().hex
        rank_terms = self._rank_terms_in(attempt, world_size)
        own, others = (
            locations.destination(begun.place, self._cluster),
            ticket.collect_destinations(),
        )
        if not own or self._rank or others != dict.fromkeys(range(1, world_size), own):
            current = begun.round = _coordinated[begun.place] = location.join(rank_terms)
            return [Ticket(attempt, world_size, current.round_id, n) for n in range(world_size)]
        save = begun.save = CoordinatedSave(location, rank_terms)
        begun.round = _coordinated[begun.place] = save.round
        if self._incremental:
            with _aborting_on_error(begun, save.round):
                save.find_previous()
        return [
            Ticket(attempt, world_size, save.round.round_id, n, one, save.known_hashes.get(n, b""))
            for n, one in enumerate([None, *save.round.assignments])
        ]

    def _store(
        self, file: RankFile, known: bytes, plan: SavePlan, planner: SavePlanner
    ) -> list[WriteResult]:
        hashes = known if self._incremental else None
        return store_items(file, self._rank, plan.items, planner, hashes)

    def _join_and_write(
        self, begun: _Begun, invitation: Ticket | None, plan: SavePlan, planner: SavePlanner
    ) -> list[WriteResult]:
        location = Location(begun.place, self._cluster)
        if not self._use_collectives:
            ranks = self._world_size or _default_world_size()
            attempt = launcher_attempt(ranks) if self._attempt is None else str(self._attempt)
            begun.round = location.join(self._rank_terms_in(attempt, ranks))
        current = begun.round or self._join_coordinator(location, invitation)
        with _aborting_on_error(begun, current):
            results = save_items(location, current, plan.items, planner, self._incremental)
            if current is not begun.round:
                current.leave()
        return results

    def _rank_terms_in(self, attempt: str, world_size: int) -> RankTerms:
        terms = replace(self._rank_terms.terms, attempt=attempt, world_size=world_size)
        return replace(self._rank_terms, rank=self._rank, terms=terms)

    def _join_coordinator(self, location: Location, invitation: Ticket | None) -> Round:
        if invitation is None:
            raise InvalidArgument("the coordinator's storage writer is not nvstore's")
        current = location.join(self._rank_terms_in(invitation.attempt, invitation.world_size))
        if current.round_id != invitation.round_id:
            current.abandon("was given another place than the coordinator")
            raise InvalidArgument(
                f"rank {self._rank} saves to {self._place}, and the coordinator does not;"
                " give all ranks the same place"
            )
        return current

    def _abandon(self, reason: str) -> None:
        begun, self._begun = self._begun, None
        if begun is not None and (current := begun.round) is not None:
            current.abandon(reason)


@contextlib.contextmanager
def _aborting_on_error(begun: _Begun, current: Round) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        begun.round = begun.save = None
        current.__exit__(type(error), error, error.__traceback__)
        raise


def _default_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
