import os

import fsspec
import pytest


def pytest_collection_modifyitems(config, items):
    """fsspec's table of patterns takes most of its suite's time, and mostly tests fsspec itself."""
    if not os.environ.get("NVSTORE_ALL_GLOBS"):
        globs = [item for item in items if "_glob_edge_cases[" in item.name]
        left_out = [item for number, item in enumerate(globs) if number % 7]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def fs(cluster, monkeypatch):
    """The instance that a bare `nvstore://` URL gets too."""
    monkeypatch.setenv("NVSTORE_CLUSTER", str(cluster.path))
    filesystem = fsspec.filesystem("nvstore")
    yield filesystem
    filesystem.clear_instance_cache()
