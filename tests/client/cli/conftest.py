import pytest

from tests.command_line import CommandLine


@pytest.fixture
def cli(cluster):
    command_line = CommandLine(cluster.path)
    yield command_line
    command_line.end_all()


@pytest.fixture
def mount(cli, cluster, volume, tmp_path):
    directory = cluster.mount(volume, directory=tmp_path / "mount point")
    yield directory
    cli.end_all()
    cluster.unmount(directory)
