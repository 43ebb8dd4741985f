"""The last step of a join: the units."""

import os
import shutil

import pytest

from nvstore.base.errors import Error, NotFound, Unavailable
from nvstore_client.install import services
from nvstore_client.joining import server
from tests.rig import require


def test_an_install_that_ended_before_enabling_its_units_does_so_next_time(tmp_path, monkeypatch):
    sysusers = shutil.which("systemd-sysusers")
    require(os.geteuid() == 0 and sysusers, "root, and systemd")
    image, programs = tmp_path / "image", tmp_path / "bin"
    (image / "etc/nvstore").mkdir(parents=True)
    (image / "etc/nvstore/storage@2.toml").write_text('node = "n"\ndevices = ["/dev/x"]\n')
    programs.mkdir()
    (programs / "systemd-sysusers").symlink_to(sysusers)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(programs))
        with pytest.raises(Error, match="systemctl is missing"):
            services.install(image, now=False)

    services.install(image, now=False)

    units = image / "etc/systemd/system"
    assert (units / "nvstore.target.wants/nvstore-storage@2.service").is_symlink()
    assert not list(units.glob(".*"))


@pytest.mark.parametrize("last", [("a device",), Unavailable("the server is away")])
def test_a_start_waits_for_a_first_heartbeat_and_needs_no_server(monkeypatch, last):
    answers = [NotFound("there is no such node"), (), last]

    def devices(*_):
        if isinstance(answer := answers.pop(0), Error):
            raise answer
        return answer

    monkeypatch.setattr(server.ServerView, "devices", devices)
    monkeypatch.setattr(server, "_FIRST_ANSWER_S", 600)
    server.ServerView(None, "node").await_any()
    assert not answers
