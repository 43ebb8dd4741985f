import contextlib

import pytest
import trio

from nvstore.base.system import System
from nvstore_daemon.meta.committer import Committer, Superseded
from nvstore_daemon.meta.db import migrations
from nvstore_daemon.meta.db.sqlite import SqliteDatabase


async def test_a_leader_whose_epoch_has_passed_commits_nothing(tmp_path, nursery):
    with contextlib.closing(SqliteDatabase(tmp_path / "meta.db")) as db:
        old = Committer(db, migrations.take_over(db, b"cluster"), System(), None, lambda _: None)
        migrations.take_over(db, b"cluster")
        nursery.start_soon(old.write, lambda tx: tx.db.run("UPDATE cluster SET next_volume = 9"))
        with trio.fail_after(10), pytest.raises(Superseded):
            await old.run()
        assert db.all("SELECT next_volume FROM cluster") == [(1,)]
