"""The operator's word for a change of schema that rules out going back."""

import contextlib

from nvstore.base.errors import Error
from nvstore_daemon.meta.config import MetaConfig
from nvstore_daemon.meta.db import engines, migrations, schema
from nvstore_daemon.meta.db.database import DatabaseFailed
from nvstore_daemon.meta.leadership import require_no_leader


def migrate(config: MetaConfig) -> str:
    """Return a line that says what was done."""
    cluster_id, latest = config.cluster.cluster_id, len(schema.MIGRATIONS)
    try:
        with contextlib.closing(engines.connect(config.database)) as db:
            if (version := migrations.check(db, cluster_id, one_way=True)) >= latest:
                return f"The schema is at version {version}, and needs no change."
            require_no_leader(db)
            with migrations.transaction(db):
                db.lock_schema()
                migrations.upgrade(db, cluster_id, one_way=True)
                migrations.next_epoch(db)
    except DatabaseFailed as error:
        raise Error(f"cannot use {config.database}: {error}") from None
    return f"Changed the schema from version {version} to {latest}."
