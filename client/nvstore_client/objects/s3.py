"""An S3 bucket: obstore moves the bytes, and botocore does the three things that it cannot.

- Profiles. obstore reads variables only, and knows nothing of ~/.aws, roles or single sign-on.
- Listing keys as they are. obstore fails a whole page over one key with `..` or `//`, and strips
  slashes from the ends, so that `/a`, `a/` and `a` all come back as `a`.
- Aborting uploads. obstore leaves the parts behind if one of the last fails, or if it is killed.
"""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from obstore.exceptions import BaseError
from obstore.store import S3Store

from nvstore.base.errors import AccessDenied, BadConfig, Error
from nvstore_client.objects import failures
from nvstore_client.objects.buckets import CLIENT, RETRIES, Bucket, uses_host_credentials
from nvstore_client.objects.entries import ObjectEntry
from nvstore_client.objects.urls import Url

if TYPE_CHECKING:
    from obstore.store import S3Credential

PAGE_KEYS = 1000

_FIRST_ATTEMPTS, _ATTEMPTS = 4, 10
_USUAL_REGION = "us-east-1"
_CREDENTIALS_LAST = timedelta(minutes=10)  # botocore renews any that have less than this left.


class S3Bucket(Bucket):
    def __init__(self, url: Url) -> None:
        self._request = {"Bucket": url.bucket}
        if os.environ.get("AWS_REQUEST_PAYER", "").lower() in ("true", "requester"):
            self._request["RequestPayer"] = "requester"
        try:
            with _explained(url):
                super().__init__(url, self._connect(url))
        except (BaseError, ValueError) as error:
            raise (
                error if isinstance(error, Error) else failures.of_obstore(str(url), error)
            ) from None

    def _connect(self, url: Url) -> S3Store:
        session = credential_sources(variables := os.environ)
        public = variables.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1")
        self._credentials = None if public else session.get_credentials()
        if not (public or self._credentials):
            raise failures.no_credentials("s3")
        attempts = session.get_config_variable("max_attempts")

        def client(region: str | None, most_attempts: int) -> Any:
            config = Config(
                retries={"mode": "standard", "total_max_attempts": attempts or most_attempts},
                signature_version=UNSIGNED if public else None,
                connect_timeout=5,
            )
            endpoint = variables.get("AWS_ENDPOINT") or None
            return session.create_client("s3", region, endpoint_url=endpoint, config=config)

        region = variables.get("AWS_REGION") or session.get_config_variable("region")
        found = _region_of(client(region or _USUAL_REGION, _FIRST_ATTEMPTS), url.bucket)
        self._client = client(region or found or _USUAL_REGION, _ATTEMPTS)
        # Its own parser of times would take most of a listing's time.
        parsers = session.get_component("response_parser_factory")
        parsers.set_parser_defaults(timestamp_parser=datetime.fromisoformat)

        settled, options = self._client.meta, CLIENT.copy()
        in_host = (settled.config.s3 or {}).get("addressing_style") == "virtual"
        endpoint = settled.endpoint_url.replace("://", f"://{url.bucket}." if in_host else "://", 1)
        if bundle := session.get_config_variable("ca_bundle"):
            options["root_certificate"] = Path(bundle).read_bytes()
        return S3Store(
            url.bucket,
            region=settled.region_name,
            aws_endpoint_url_s3=endpoint.rstrip("/"),
            virtual_hosted_style_request=in_host,
            skip_signature=public,
            disable_bulk_delete=True,
            client_options=options,
            retry_config=RETRIES | {"max_retries": attempts - 1} if attempts else RETRIES,
            credential_provider=None if public else self._renewed,
        )

    def _renewed(self) -> "S3Credential":
        assert self._credentials is not None
        with _explained(self.url):
            now = self._credentials.get_frozen_credentials()
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": datetime.now(UTC) + _CREDENTIALS_LAST,
        }

    def list(self, prefix: str, first_page: int = 0) -> Iterator[ObjectEntry]:
        for page in self._pages(prefix, MaxKeys=first_page or PAGE_KEYS):
            for one in page.get("Contents", ()):
                if one["Key"].endswith("/") and not one["Size"]:  # As consoles mark a folder.
                    yield ObjectEntry(one["Key"][:-1], stat.S_IFDIR)
                else:
                    etag = one.get("ETag", "")
                    yield self._entry(one["Key"], one["Size"], one["LastModified"], etag)

    def directories(self, prefix: str) -> Iterator[str]:
        for page in self._pages(prefix, Delimiter="/"):
            yield from (one["Prefix"][:-1] for one in page.get("CommonPrefixes", ()))

    def head(self, key: str) -> ObjectEntry | None:
        """S3 may deny that a key is missing to somebody who can list only below a prefix."""
        try:
            return super().head(key)
        except AccessDenied:
            with contextlib.suppress(AccessDenied):
                if not (first := next(self.list(key, first_page=1), None)) or first.name != key:
                    return None
            raise

    def abort_uploads(self, key: str) -> None:
        """Whoever began them. A key may lack the right to, which must not fail its copies."""
        with contextlib.suppress(Error), _explained(self.url / key):
            listed = self._client.list_multipart_uploads(**self._request, Prefix=key)
            for upload in listed.get("Uploads", ()):
                if upload["Key"] == key:
                    with contextlib.suppress(self._client.exceptions.NoSuchUpload):
                        self._client.abort_multipart_upload(
                            **self._request, Key=key, UploadId=upload["UploadId"]
                        )

    def _pages(self, prefix: str, **options: Any) -> Iterator[Any]:
        while True:
            with _explained(self.url / prefix):
                page = self._client.list_objects_v2(**self._request, Prefix=prefix, **options)
            yield page
            if not page.get("IsTruncated"):
                return
            options |= {"MaxKeys": PAGE_KEYS, "ContinuationToken": page["NextContinuationToken"]}


def _region_of(client: Any, bucket: str) -> str | None:
    """Any reply will do. An endpoint that gives none is more likely mistyped than down."""
    try:
        reply = client.head_bucket(Bucket=bucket)
    except exceptions.ClientError as error:
        reply = error.response
    region: str | None = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region


def credential_sources(variables: Mapping[str, str]) -> Any:
    """Return a session that asks the host's metadata address only if the user wants that."""
    session = botocore.session.Session()
    if not uses_host_credentials(variables):
        session.get_component("credential_provider").remove("iam-role")
    return session


@contextlib.contextmanager
def _explained(url: Url) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        said, status = error.response["Error"], error.response["ResponseMetadata"]["HTTPStatusCode"]
        code, message = said.get("Code") or "", said.get("Message") or ""
        raise failures.of_reply(str(url), status, code, message) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise failures.unreachable(str(url), str(error)) from None
    except exceptions.BotoCoreError as error:
        raise BadConfig(f"{url}: {failures.cleaned(str(error))}") from None
    except botocore.parsers.ResponseParserError:
        raise BadConfig(f"{url}: the endpoint does not answer as S3 does; check it") from None
