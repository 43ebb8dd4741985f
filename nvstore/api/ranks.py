"""Which rank this process is, of how many, and in which attempt: from its caller or launcher."""

import os
import sys
import uuid
from dataclasses import dataclass
from typing import Any

from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore.base.units import parse_duration
from nvstore.protocol.checkpoints import Outcome, Terms
from nvstore.protocol.limits import MAX_WORLD_SIZE

# The innermost launcher comes first: torchrun may run under MPI, and either of them under Slurm.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


@dataclass(frozen=True, slots=True)
class Seat:
    rank: int
    terms: Terms


def take_seat(
    rank: int | None,
    world_size: int | None,
    attempt: str | None,
    timeout: float | str,
    keep: int | None,
    keep_every: int | None,
    overwrite: bool,
) -> Seat:
    """With torch.distributed up and no `attempt`, this is a collective call."""
    rank, world_size = rank_and_world_size(rank, world_size)
    if any(type(count) is not int or count < 0 for count in (keep or 0, keep_every or 0)):
        raise InvalidArgument("the number of checkpoints to keep must be a whole number, 0 for all")
    timeout_s = parse_duration(timeout)
    attempt = _find_attempt(world_size) if attempt is None else str(attempt)
    return Seat(
        rank, Terms(attempt, world_size, timeout_s, keep or 0, bool(overwrite), keep_every or 0)
    )


def rank_and_world_size(
    rank: int | None, world_size: int | None, alone_by_default: bool = False
) -> tuple[int, int]:
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        found = _from_launcher()
        if found is None and not (alone_by_default and rank is world_size is None):
            raise InvalidArgument(
                "cannot tell this process's rank: run it under torchrun, Slurm or MPI, or give the"
                " rank and the world size (a lone writer gives a world size of 1)"
            )
        found_rank, found_size = found or (0, 1)
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
    if type(world_size) is not int or not 0 < world_size <= MAX_WORLD_SIZE:
        raise InvalidArgument(f"the world size must be from 1 to {MAX_WORLD_SIZE}")
    if type(rank) is not int or not 0 <= rank < world_size:
        raise InvalidArgument(
            f"rank {rank} is not from 0 to {world_size - 1}, the world size less 1"
        )
    return rank, world_size


def _from_launcher() -> tuple[int, int] | None:
    if distributed := _torch_distributed():
        return distributed.get_rank(), distributed.get_world_size()
    for rank_name, size_name in _LAUNCHERS:
        if os.environ.get(rank_name) and os.environ.get(size_name):
            return _number(rank_name), _number(size_name)
    return None


def _number(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        raise InvalidArgument(
            f"${variable} is {quoted(os.environ[variable])}, not a number"
        ) from None


def _find_attempt(world_size: int) -> str:
    """torchrun's variables are no use: its run id is often `none`, and its restart count differs
    between nodes. With no attempt at all, each rank's own nonce still keeps attempts apart."""
    nonce = [uuid.uuid4().hex]
    if world_size == 1:
        return nonce[0]
    if (distributed := _torch_distributed()) and distributed.get_world_size() == world_size:
        distributed.broadcast_object_list(nonce, src=0)
        return nonce[0]
    return launcher_attempt()


def launcher_attempt() -> str:
    """What Slurm or MPI calls this start of the job, or nothing."""
    env = os.environ
    # Under mpirun, the ranks on its own node are in no Slurm step and the others are.
    if env.get("SLURM_JOB_ID") and not env.get("OMPI_COMM_WORLD_RANK"):
        step = env.get("SLURM_STEP_ID", "")
        return f"slurm-{env['SLURM_JOB_ID']}.{step}.{env.get('SLURM_RESTART_COUNT', '0')}"
    return f"pmix-{env['PMIX_NAMESPACE']}" if env.get("PMIX_NAMESPACE") else ""


def _torch_distributed() -> Any:
    module: Any = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def is_own_failure(outcome: Outcome, rank: int) -> bool:
    """Whether this rank's error ended the round, rather than followed from its end."""
    return outcome.at_fault == (rank,) and " failed: " in outcome.reason


def describe_failure(error: BaseException) -> str:
    """What the other ranks are told, after `rank N on HOST`."""
    if isinstance(error, KeyboardInterrupt):
        return "was interrupted"
    text = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    return f"failed: {text[:400]}"
