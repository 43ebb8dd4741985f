"""Changes of schema, as a later release will bring them, on both databases."""

import contextlib

import pytest

from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import IncompatibleVersion
from nvstore_daemon.meta.config import MetaConfig
from nvstore_daemon.meta.db import engines, migrations, schema
from nvstore_daemon.meta.db.schema import Migration
from nvstore_daemon.meta.migrate import migrate
from tests import postgres

CLUSTER = ClusterFile(bytes(16), bytes(32), ())
ADDITIVE = Migration("CREATE TABLE later (id BIGINT)")
ONE_WAY = Migration("ALTER TABLE nodes RENAME TO hosts", one_way=True)
BROKEN = Migration("CREATE TABLE half (id BIGINT); CREATE TABLE nodes (id BIGINT)")


@pytest.fixture(params=["sqlite", "postgres"])
def config(request, tmp_path):
    url = postgres.shared().new_database() if request.param == "postgres" else None
    return MetaConfig(CLUSTER, None, engines.Postgres.parse(url) if url else tmp_path / "meta.db")


@pytest.fixture
def start(config):
    """Starts a release that has these migrations beyond today's, and returns its tables."""

    def start(*later):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, *later))
            with contextlib.closing(engines.connect(config.database)) as db:
                migrations.take_over(db, CLUSTER.cluster_id)
                db.run("UPDATE leader SET beat = ?", migrations.VACANT)
                return db.tables()

    start()
    return start


def test_an_additive_change_happens_at_a_start_and_leaves_a_way_back(start):
    assert "later" in start(ADDITIVE)
    assert start() == start(ADDITIVE)


def test_a_change_with_no_way_back_waits_for_the_operator(start, config):
    before = start()
    with pytest.raises(IncompatibleVersion, match="nvstored migrate"):
        start(ADDITIVE, ONE_WAY)
    assert start() == before
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ADDITIVE, ONE_WAY))
        assert "Changed the schema" in migrate(config)
        assert "needs no change" in migrate(config)
    after = start(ADDITIVE, ONE_WAY)
    with pytest.raises(IncompatibleVersion, match="upgrade nvstore"):
        start(ADDITIVE)
    assert "hosts" in after and start(ADDITIVE, ONE_WAY) == after


def test_a_change_that_fails_halfway_changes_nothing(start):
    before = start()
    with pytest.raises(Exception, match="already exists"):
        start(BROKEN)
    assert start() == before
