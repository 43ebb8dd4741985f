"""Telling the devices what happens after a backup: what is revoked, and which holds end.

A restore goes back in time, and these must not go back with it. The lists only grow, so the
truth is the union of all the ledgers that can be found. Each new one has all that those before it
had, and replaces them.
"""

import contextlib
import logging
from collections.abc import Iterable, Sequence
from functools import partial

import trio

from nvstore.base.cluster_file import Credentials
from nvstore.base.errors import CopyMissing, Corrupt, Error, ProtocolError, TryAgain
from nvstore.protocol.tenants import RevokeToken
from nvstore_daemon.meta.backup import records
from nvstore_daemon.meta.backup.device_records import DeviceRecords
from nvstore_daemon.meta.backup.record_store import RecordStore
from nvstore_daemon.meta.backup.records import Ledger, Name, RecordKind
from nvstore_daemon.meta.db import backups
from nvstore_daemon.meta.db import tokens as token_rows
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import tokens
from nvstore_daemon.meta.upkeep.context import UpkeepContext

log = logging.getLogger(__name__)

_MOST_TOKENS = 1 << 16
_MOST_HOLDS = 1 << 13
_PATIENCE_S = 3.0


def merge(older: Ledger, newer: Ledger) -> Ledger:
    def latest(first: tuple[int, ...], second: tuple[int, ...], most: int) -> tuple[int, ...]:
        return tuple(dict.fromkeys(first + second))[-most:]

    return Ledger(
        latest(older.revoked_tokens, newer.revoked_tokens, _MOST_TOKENS),
        latest(older.ended_holds, newer.ended_holds, _MOST_HOLDS),
        latest(older.revoked_credentials, newer.revoked_credentials, _MOST_TOKENS),
    )


async def read_ledger(on_devices: DeviceRecords, name: Name, keys: Sequence[bytes]) -> Ledger:
    opened = partial(records.open_ledger, keys=keys)
    try:
        return opened(await on_devices.read(name, opened))
    except (Corrupt, CopyMissing, ProtocolError):  # Waiting would not bring it back.
        return Ledger()


class LedgerKeeper:
    def __init__(
        self, context: UpkeepContext, store: RecordStore, credentials: Credentials
    ) -> None:
        self.known = Ledger()
        self._context = context
        self._record_store = store
        self._credentials = credentials
        self._synced_key = b""
        self._stored = self.known
        self._applied: tuple[int, ...] = ()
        self._merged: set[Name] = set()
        self._newest: Name | None = None
        self._syncing = trio.Lock()

    @property
    def is_behind(self) -> bool:
        return self.known != self._stored or self._has_new_key

    @property
    def _has_new_key(self) -> bool:
        """What the devices hold must be signed again, while the old key can still check it."""
        file = self._credentials.current()
        return bool(file.previous_key) and file.key != self._synced_key

    @property
    def unrecorded_tokens(self) -> int:
        return len(set(self.known.revoked_tokens) - set(self._stored.revoked_tokens))

    async def record_revoked(self, token: int) -> None:
        await self._record(Ledger(revoked_tokens=(token,)))

    def note_revoked_credential(self, credential: int) -> None:
        self.known = merge(self.known, Ledger(revoked_credentials=(credential,)))

    async def store_soon(self) -> None:
        if self.known != self._stored:
            await self._record(Ledger())

    async def end_holds(self, holds: Iterable[int]) -> None:
        """The devices hear first, so that a restore never takes a hold for whole that is not."""
        if ended := tuple(holds):
            await self._record(Ledger(ended_holds=ended))
            await self._context.committer.write(lambda tx: backups.forget(tx, *ended))

    async def revoke_again(self) -> None:
        """In a database that has gone back in time."""
        if (revoked := self.known.revoked_tokens) == self._applied:
            return
        present = await self._context.committer.read(lambda tx: token_rows.ids(tx.db))
        for token in sorted(present.intersection(revoked)):
            log.info("revoking token %016x again, as it was after the backup", token)
            await self._context.committer.write(partial(_revoke, token=token))
        self._applied = revoked

    async def gather(self) -> None:
        """Merge the ledgers that the last survey found."""
        on_devices = self._record_store.on_devices
        for name in on_devices.names(RecordKind.LEDGER):
            if name not in self._merged:
                found = await read_ledger(on_devices, name, self._credentials.current().keys)
                self._merged.add(name)
                self.known = merge(found, self.known)
                if self._newest is None:
                    self._newest, self._stored = name, found

    async def sync(self) -> None:
        """Store what is known, if the devices lack some of it or have too few copies."""
        async with self._syncing:
            await self.gather()
            store, known = self._record_store, self.known
            keys, newest = self._credentials.current().keys, self._newest
            again = newest and (self._has_new_key or store.could_spread_further(newest))
            if known != self._stored or again:
                name = Name(
                    RecordKind.LEDGER, store.on_devices.new_number(self._context.system.now_ns())
                )
                self._merged.add(name)
                targets = await store.choose(name.number % (1 << 20))
                content = records.sign_ledger(known, keys)
                store.avoid(failures := await store.on_devices.write(name, content, targets))
                if len(failures) == len(targets):
                    raise TryAgain("no device takes the record of revoked tokens")
                self._newest, self._stored = name, known
            if store.all_have_reported or self._newest:
                self._synced_key = keys[0]
            newest = self._newest
            if (
                newest
                and store.on_devices.holders(newest)
                and not store.could_spread_further(newest)
            ):
                await store.discard(lambda name: name in self._merged and name != newest)
                self._merged = {newest}

    async def _record(self, news: Ledger) -> None:
        """Devices that are down must not hold up a revocation, or the freeing of space."""
        self.known = merge(self.known, news)
        with trio.move_on_after(_PATIENCE_S), contextlib.suppress(Error):
            await self._record_store.survey()
            await self.sync()


def _revoke(tx: Transaction, token: int) -> None:
    if token_rows.exists(tx.db, token):
        tokens.revoke(tx, RevokeToken(token))
