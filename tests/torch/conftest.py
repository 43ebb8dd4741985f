import logging
import os

import pytest
import torch

# Ranks are forked from this process, and OpenMP's threads do not survive a fork.
torch.set_num_threads(1)
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
# It logs two lines for each key of each state, which would bury a failure's report.
logging.getLogger("c10d-NullHandler-dcp_logger").disabled = True


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore:torch.distributed is disabled"))


@pytest.fixture(autouse=True)
def _default_cluster(cluster, monkeypatch):
    monkeypatch.setenv("NVSTORE_CLUSTER", str(cluster.path))


@pytest.fixture(params=["library", "mount"])
def run(request):
    """An empty directory for checkpoints, as a place of each kind."""
    if request.param == "mount":
        return str(request.getfixturevalue("pair")[0])
    return f"{request.getfixturevalue('volume').name}:/run"
