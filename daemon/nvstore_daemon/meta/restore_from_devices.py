"""Restoring the newest backup on the devices that can be read whole and is sound."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace as with_fields
from pathlib import Path

import trio

from nvstore.base.errors import CopyMissing, Corrupt, DeviceFailed, NotFound, Unreachable, WrongKey
from nvstore.rpc.client import Endpoint
from nvstore_daemon.meta.backup.records import RecordKind
from nvstore_daemon.meta.backup.search import Search
from nvstore_daemon.meta.config import MetaConfig
from nvstore_daemon.meta.restore import Restored, format_time, refuse_to_replace, restore

_THIS_BACKUPS_FAULT = (CopyMissing, Corrupt, DeviceFailed, Unreachable, WrongKey)


async def restore_from_devices(config: MetaConfig, endpoint: Endpoint, replace: bool) -> Restored:
    """It changes nothing on any device, so it can be run again."""
    async with trio.open_nursery() as nursery:
        try:
            return await _restore_newest(Search(endpoint, nursery), config, endpoint, replace)
        except OSError as error:  # Raised outside the nursery, so that it is not in a group.
            failure = error
        finally:
            nursery.cancel_scope.cancel()
    raise failure


async def _restore_newest(
    search: Search, config: MetaConfig, endpoint: Endpoint, replace: bool
) -> Restored:
    system, skipped = endpoint.system, []
    await search.require_no_server()
    if not replace and isinstance(config.database, Path):
        refuse_to_replace(config.database)
    await search.run(config.listen)
    for name in search.on_devices.names(RecordKind.MANIFEST):
        try:
            manifest, ledger = await search.manifest(name), await search.ledger()
            with _scratch(config) as path:
                await search.download(name, manifest, path)
                done = await system.run_blocking(restore, config, path, system, replace, ledger)
        except _THIS_BACKUPS_FAULT as error:
            skipped.append(f"the backup of {format_time(name.number)} cannot be used: {error}")
            continue
        notes = [f"Warning: {line}." for line in (*skipped, *sorted(search.locked.values()))]
        if silent := sorted(set(manifest.nodes) - search.nodes):
            notes.append(
                f"Warning: no answer from {', '.join(silent)}, which may hold a newer backup."
                " Until the alarm is cleared, you can start them and restore again."
            )
        source = f"the backup of {format_time(manifest.taken_ns)}"
        return with_fields(done, source=source, notes=(*notes, *done.notes))
    raise NotFound(f"no backup on the devices could be restored; {skipped[0]}")


@contextlib.contextmanager
def _scratch(config: MetaConfig) -> Iterator[Path]:
    """The database's disk has room for a database; /tmp may not."""
    beside = config.database if isinstance(config.database, Path) else None
    prefix = f"{beside.name}-fetching-" if beside else "nvstore-restore-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=beside and beside.parent) as directory:
        yield Path(directory, "backup")
