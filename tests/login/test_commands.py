"""The commands, a mount and the library against real daemons and npm's oidc-provider."""

import contextlib
import fcntl
import json
import os
import re
from dataclasses import replace

import pytest

import nvstore
from nvstore.api.link import ClusterLink
from nvstore.base.cluster_file import ClusterFile
from nvstore.fs.settings import Settings
from tests.command_line import CommandLine
from tests.login.issuers import AUDIENCE, OidcProvider
from tests.rig import eventually

LIFE_S = 48
"""A renewal is due after 20 s at most, so a loaded machine has 28 s for it."""

ISSUERS = """
[[issuer]]
url = "{people}"
client_id = "nvstore"
lifetime = "{life_s}s"

[[issuer.rule]]
groups = "ml"
volumes = ["home", "absent"]
subdir = "/{{sub}}"
uid = "{{uid_number}}"
rights = "write"

[[issuer.rule]]
groups = "ml"
volumes = "data"
uid = 65534

[[issuer]]
url = "{pods}"
audience = "{audience}"

[[issuer.rule]]
subjects = "system:serviceaccount:ml:*"
volumes = "data"
uid = 0
rights = "write"
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A user who has nothing but the login file."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    command_line = CommandLine(tmp_path / "login.toml")
    yield command_line
    command_line.end_all()


@pytest.fixture
def trusting(own_cluster, issuer, run, tmp_path):
    def start(people):
        cluster = own_cluster(nodes=1, size="256M")
        for name in ("home", "data"):
            cluster.admin.create_volume(name, copies=1)
        with (cluster.directory / "meta1.toml").open("a") as config:
            terms = {"pods": issuer.url, "audience": AUDIENCE, "life_s": LIFE_S}
            config.write(ISSUERS.format(people=people, **terms))
        run("--cluster", cluster.path, "token", "login-file", "--output", tmp_path / "login.toml")
        cluster.kill("meta1")
        cluster.up()
        return cluster

    return start


def let_lapse(path):
    file = ClusterFile.load(path)
    replace(file, token=1, login=replace(file.login, renewed_ns=1, expires_ns=2)).save(path)


def test_a_person_signs_in_and_their_mount_renews_its_token(trusting, run, tmp_path):
    with OidcProvider() as provider:
        cluster = trusting(provider.url)
        login = run.start("login")
        provider.browse(re.search(r"open (\S+) and", login.stderr.readline())[1], "ana")
        said, errors = login.communicate()
        assert (login.returncode, errors) == (0, "")
        assert "ana may read and write home:/ana." in said
        assert "ana may read data:/." in said
        files = {path.name: path for path in (tmp_path / "config").rglob("*") if path.is_file()}
        assert {path.stat().st_mode & 0o777 for path in files.values()} == {0o600}

        mounted = cluster.mount("home", f"cluster={tmp_path / 'login.toml'}")
        with (mounted / "held").open("wb", buffering=0) as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            held.write(b"before, ")
            (first,) = [token for token in cluster.admin.tokens() if token.volume == "home"]
            listed = run("--cluster", cluster.path, "token", "list")
            assert re.search(rf"{first.id:016x} +home +write +1234 .* ana +{provider.url}", listed)
            other = cluster.mount("home") / "ana" / "held"

            eventually(lambda: first not in cluster.admin.tokens(), 2 * LIFE_S)
            assert first.id in [token.id for token in cluster.admin.tokens()]

            held.write(b"after")
            os.fsync(held.fileno())
            with other.open("rb") as rival, pytest.raises(BlockingIOError):
                fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert (other.read_bytes(), other.stat().st_uid) == (b"before, after", 1234)

        # Nothing renewed the other volume's token. The issuer decides whether there is another.
        cluster.unmount(mounted)
        let_lapse(files["data.toml"])
        assert run("ls", "data:/") == ""
        provider.close_account("ana")
        let_lapse(files["data.toml"])
        assert re.search("lapsed.*invalid_grant.*nvstore login", run.fails("ls", "data:/"))
    log = (cluster.directory / "meta1.log").read_text()
    assert re.search(f"audit: login of 'ana' .* renewed token {first.id:016x}", log)


def test_a_pod_logs_in_with_its_file_and_a_refusal_changes_nothing(trusting, issuer, run, tmp_path):
    cluster, identity = trusting("https://id.invalid"), tmp_path / "token"
    login, pod = ("login", "--identity-token", identity), "system:serviceaccount:ml:job"
    key = cluster.path.read_bytes()

    for content, more, complaint in [
        (issuer.sign(pod, aud="api"), (), "another audience"),
        (issuer.sign("system:serviceaccount:web:job"), (), "no rule gives"),
        (issuer.sign(pod), ("--output", cluster.path), "not an earlier login's"),
        (key.decode(), (), "does not hold one JWT"),
    ]:
        identity.write_text(content)
        assert complaint in run.fails(*login, *more)
    assert (cluster.admin.tokens(), cluster.path.read_bytes()) == ([], key)
    assert not (tmp_path / "config").exists()
    with pytest.raises(nvstore.Error, match="not logged in; run `nvstore login`"):
        nvstore.connect(tmp_path / "login.toml")

    identity.write_text(issuer.sign(pod) + "\n")
    (made,) = json.loads(run(*login, "--json"))

    assert (made["subject"], made["volume"]) == (pod, "data")
    with nvstore.connect(tmp_path / "login.toml") as own:
        own.volume("data").write("/result", b"done")
        with pytest.raises(PermissionError):
            own.volume("home")
    assert cluster.admin.volume("data").read("/result") == b"done"

    # A rank that takes no lease, and whose own file names a token that lapsed long ago.
    file = ClusterFile.load(made["file"])
    let_lapse(file.path)
    with contextlib.closing(ClusterLink(ClusterFile.load(file.path), Settings())) as link:
        assert link.connections().endpoint.credentials.current().token == file.token
