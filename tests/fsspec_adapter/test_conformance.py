"""fsspec's own tests for an implementation."""

import itertools
import os

import fsspec
import pytest
from fsspec.tests import abstract

_numbers = itertools.count()


@pytest.fixture(scope="module")
def shared_volume(cluster):
    created = cluster.new_volume()
    yield created
    cluster.admin.delete_volume(created.name, now=True)


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, cluster):
        return fsspec.filesystem("nvstore", cluster=cluster.path)

    @pytest.fixture
    def fs_path(self, shared_volume):
        return f"{shared_volume.name}/test{next(_numbers)}"

    # The tests only read these trees, and the volume takes them and each target with it.
    @pytest.fixture
    def fs_glob_edge_cases_files(self, fs, shared_volume):
        return _built_once(self._glob_edge_cases_files, fs, shared_volume)

    @pytest.fixture
    def fs_bulk_operations_scenario_0(self, fs, shared_volume):
        return _built_once(self._bulk_operations_scenario_0, fs, shared_volume)

    @pytest.fixture
    def fs_target(self, fs_path):
        return f"{fs_path}/target"


def _built_once(build, fs, volume):
    parent = f"{volume.name}/{build.__name__}"
    return fs.ls(parent, detail=False)[0] if fs.exists(parent) else build(fs, os.path.join, parent)


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass
