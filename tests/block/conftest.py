import contextlib

import pytest

from tests.block.client import TRIM, RawClient
from tests.block.rig import Export
from tests.client.cli.conftest import cli  # noqa: F401

SIZE = "64M"


@pytest.fixture
def volume(cluster):
    created = cluster.new_volume(size=SIZE, block=True)
    yield created
    with contextlib.suppress(FileNotFoundError):
        cluster.admin.delete_volume(created.name, now=True)


@pytest.fixture(scope="module")
def _shared_export(cluster):
    created = cluster.new_volume(size=SIZE, block=True)
    with Export(cluster, created) as export:
        export.volume = created
        yield export
    cluster.admin.delete_volume(created.name, now=True)


@pytest.fixture
def export(_shared_export):
    """Of a volume that is all one hole. Cheaper than starting one."""
    with RawClient(_shared_export).go() as client:
        client.do(TRIM, 0, client.size_bytes)
    return _shared_export
