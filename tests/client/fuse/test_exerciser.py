"""NVSTORE_TEST_SEEDS=100 runs more seeds."""

import os

import pytest

from nvstore.base.units import KIB, MIB
from tests.client.fuse.exerciser import Exerciser

SEEDS = range(int(os.environ.get("NVSTORE_TEST_SEEDS", "1")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("most_bytes", "steps"), [(256 * KIB, 800), (10 * MIB, 250)])
def test_every_route_to_a_file_shows_the_same_bytes(pair, seed, most_bytes, steps):
    Exerciser([root / "file" for root in pair], seed, most_bytes).run(steps)
