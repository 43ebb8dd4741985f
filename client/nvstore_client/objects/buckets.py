"""The requests that we make of a bucket, through obstore, which retries them with backoff."""

import contextlib
import os
import secrets
import stat
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore

from nvstore.api.identity import umask
from nvstore.base.errors import Error, NotFound, Stale
from nvstore_client.objects import failures
from nvstore_client.objects.entries import Data, ObjectEntry
from nvstore_client.objects.failures import HOST_CREDENTIALS, UploadGone
from nvstore_client.objects.urls import Url

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ClientConfig, ObjectStore, RetryConfig

CLIENT: "ClientConfig" = {"allow_http": True, "timeout": timedelta(minutes=5)}
# A few minutes of failures. A request that timed out is retried while its signature lasts.
RETRIES: "RetryConfig" = {"max_retries": 24, "retry_timeout": timedelta(minutes=14)}

_MTIME = "mtime"  # In seconds, as rclone has it.
_VERSION = "nvstoresource"  # Azure allows no hyphen, and proxies drop names with an underscore.
_CREDENTIALS = {
    "gs": "APPLICATION_CREDENTIALS SERVICE_ACCOUNT SERVICE_ACCOUNT_PATH SERVICE_ACCOUNT_KEY"
    " BEARER_TOKEN SKIP_SIGNATURE",
    "az": "ACCOUNT_KEY ACCESS_KEY MASTER_KEY CLIENT_SECRET SAS_KEY SAS_TOKEN TOKEN USE_EMULATOR"
    " FEDERATED_TOKEN_FILE USE_AZURE_CLI SKIP_SIGNATURE",
}
_PREFIXES = {"gs": ("GOOGLE_",), "az": ("AZURE_", "AZURE_STORAGE_")}


class Bucket:
    """The names of its entries are whole keys."""

    def __init__(self, url: Url, store: "ObjectStore") -> None:
        self.url = replace(url, path="")
        self._store = store
        self._mode = stat.S_IFREG | 0o666 & ~umask()

    def list(self, prefix: str, first_page: int = 0) -> Iterator[ObjectEntry]:
        """Yield what is below a prefix that is empty or ends in a slash, in the order of keys."""
        with self._asking(prefix):
            for page in obstore.list(self._store, prefix, chunk_size=first_page or 1000):
                yield from map(self._of_meta, page)

    def directories(self, prefix: str) -> Iterator[str]:
        with self._asking(prefix):
            yield from obstore.list_with_delimiter(self._store, prefix)["common_prefixes"]

    def head(self, key: str) -> ObjectEntry | None:
        try:
            with self._asking(key):
                found = obstore.get(self._store, key, options={"head": True})
        except NotFound:
            return None
        except Error:
            with contextlib.suppress(Stale), self._asking(key):  # Only a GET's reply says why.
                obstore.get(self._store, key, options={"range": (0, 1)})
            raise
        entry, noted = self._of_meta(found.meta), found.attributes
        with contextlib.suppress(KeyError, ArithmeticError, ValueError):
            entry = replace(entry, original_mtime_ns=int(Decimal(noted[_MTIME][:30]).scaleb(9)))
        return replace(entry, original_version=noted.get(_VERSION, ""))

    def get(self, key: str, listed: ObjectEntry, start: int, end: int) -> memoryview:
        options: GetOptions = {"if_match": listed.version} if listed.version else {}
        if end - start < listed.size_bytes:
            options["range"] = (start, end)
        try:
            with self._asking(key):
                found = obstore.get(self._store, key, options=options)
                now = self._of_meta(found.meta)
                # Not every store heeds If-Match.
                if (now.version, now.size_bytes) != (listed.version, listed.size_bytes):
                    raise Stale(failures.CHANGED)
                data = memoryview(found.bytes())
        except NotFound:
            raise Stale(failures.CHANGED) from None
        if len(data) != end - start:
            raise Error(f"{self.url / key}: the store sent {len(data)} of {end - start} bytes")
        return data

    def put(self, key: str, original: ObjectEntry, data: Data) -> None:
        with self._asking(key):
            obstore.put(self._store, key, data, attributes=_noted(original), use_multipart=False)

    def put_parts(
        self, key: str, original: ObjectEntry, chunks: Iterator[Data], part_bytes: int, at_once: int
    ) -> None:
        noted = _noted(original)
        try:
            with self._asking(key):
                obstore.put(
                    self._store,
                    key,
                    chunks,
                    attributes=noted,
                    chunk_size=part_bytes,
                    max_concurrency=at_once,
                )
        except UploadGone:  # As after a completion whose reply was lost, and which was retried.
            if not (found := self.head(key)) or found.original_version != noted[_VERSION]:
                raise
        finally:
            self.abort_uploads(key)

    def abort_uploads(self, key: str) -> None:
        """obstore aborts most of its own failures. It cannot list what else is unfinished."""

    def delete(self, key: str) -> None:
        with contextlib.suppress(NotFound), self._asking(key):
            obstore.delete(self._store, key)

    def _of_meta(self, meta: "ObjectMeta") -> ObjectEntry:
        return self._entry(meta["path"], meta["size"], meta["last_modified"], meta["e_tag"] or "")

    def _entry(self, key: str, size_bytes: int, modified: datetime, etag: str) -> ObjectEntry:
        """Stores keep whole seconds, so the fraction is free to tell versions apart.

        A file with this time is then a copy of this version, not of another of the same second.
        """
        version = f'"{bare}"' if (bare := etag.strip('"')) else ""
        mtime_ns = int(modified.timestamp()) * 10**9 + zlib.crc32(bare.encode()) % 10**9
        return ObjectEntry(key, self._mode, size_bytes, mtime_ns, version)

    @contextlib.contextmanager
    def _asking(self, key: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            if isinstance(error, OSError) and error.errno:  # Of the file that is being read.
                raise
            raise failures.of_obstore(str(self.url / key), error) from None


def connect(url: Url) -> Bucket:
    """For gs:// and az://, whose settings obstore takes from the environment."""
    if not has_credentials(url.scheme, os.environ):
        raise failures.no_credentials(url.scheme)
    try:
        kind = GCSStore if url.scheme == "gs" else AzureStore
        return Bucket(url, kind(url.bucket, client_options=CLIENT, retry_config=RETRIES))
    except (BaseError, ValueError) as error:
        raise failures.of_obstore(str(url), error) from None


def has_credentials(scheme: str, variables: Mapping[str, str]) -> bool:
    """Without any, obstore would ask the host's metadata address, for minutes if there is none."""
    names = [start + end for start in _PREFIXES[scheme] for end in _CREDENTIALS[scheme].split()]
    login = Path(variables.get("HOME", "/"), ".config/gcloud/application_default_credentials.json")
    given = any(variables.get(name, "").lower() not in ("", "0", "false") for name in names)
    return given or uses_host_credentials(variables) or (scheme == "gs" and os.path.exists(login))


def uses_host_credentials(variables: Mapping[str, str]) -> bool:
    return variables.get(HOST_CREDENTIALS) == "1"


def _noted(original: ObjectEntry) -> dict[str, str]:
    version = original.version.strip('"') or secrets.token_hex(8)
    return {_MTIME: f"{Decimal(original.mtime_ns).scaleb(-9):f}", _VERSION: version}
