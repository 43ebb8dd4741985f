import pytest

from tests.checkpoints.forms import Form


@pytest.fixture(params=["library", "mount"])
def form(request, cluster, _shared_mounts, pair):
    return Form(request.param == "mount", cluster, _shared_mounts[0], pair)


@pytest.fixture
def mounted(cluster, _shared_mounts, pair):
    return Form(True, cluster, _shared_mounts[0], pair)
