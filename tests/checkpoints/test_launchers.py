"""Where a rank, its world size and its attempt come from."""

import os
import sys

import pytest

from nvstore.api.ranks import take_seat
from nvstore.base.errors import InvalidArgument

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "none"}
SLURM = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_JOB_ID": "77", "SLURM_STEP_ID": "3"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "run@1"}


@pytest.fixture
def seat_under(monkeypatch):
    def seat(environment, rank=None, world_size=None, attempt=None):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            patch.delitem(sys.modules, "torch.distributed", raising=False)
            found = take_seat(rank, world_size, attempt, 60, 0, 0, False)
        return found.rank, found.terms.world_size, found.terms.attempt

    return seat


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (TORCHRUN, (5, 8, "")),
        (TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "2"}, (5, 8, "")),
        (SLURM, (1, 2, "slurm-77.3.0")),
        (SLURM | {"SLURM_RESTART_COUNT": "1", "SLURM_STEP_NUM_TASKS": "6"}, (1, 6, "slurm-77.3.1")),
        (SLURM | TORCHRUN, (5, 8, "slurm-77.3.0")),
        (OPEN_MPI, (0, 4, "pmix-run@1")),
        (SLURM | OPEN_MPI, (0, 4, "pmix-run@1")),
        ({"PMI_RANK": "2", "PMI_SIZE": "3"}, (2, 3, "")),
    ],
)
def test_the_innermost_launcher_gives_the_seat(seat_under, environment, expected):
    assert seat_under(environment) == expected


def test_the_caller_overrules_the_launcher(seat_under):
    assert seat_under(SLURM, 2, 3, "mine") == (2, 3, "mine")


def test_each_save_of_a_lone_writer_is_an_attempt_of_its_own(seat_under):
    assert seat_under(TORCHRUN, world_size=1) != seat_under(TORCHRUN, world_size=1)


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({}, "cannot tell"),
        ({"RANK": "0"}, "cannot tell"),
        ({"RANK": "x", "WORLD_SIZE": "2"}, "not a number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "not from 0 to 1"),
    ],
)
def test_a_seat_is_never_guessed(seat_under, environment, cause):
    with pytest.raises(InvalidArgument, match=cause):
        seat_under(environment)
