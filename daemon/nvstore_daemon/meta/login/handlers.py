"""Answering guests who log in. Each outcome goes to the audit log, and no identity token does."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from nvstore.base.errors import AccessDenied, Error, TryAgain, Unsupported
from nvstore.base.text import printable, quoted
from nvstore.protocol.logins import (
    AllowedVolumes,
    IssuerInfo,
    Issuers,
    ListAllowedVolumes,
    ListIssuers,
    LoggedIn,
    LogIn,
)
from nvstore.protocol.request import Request
from nvstore.rpc.client import Endpoint
from nvstore.rpc.server import Call, Handler
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.db import volumes
from nvstore_daemon.meta.login.rules import Claims, IssuerConfig
from nvstore_daemon.meta.login.verifying import Verifier
from nvstore_daemon.meta.operating import OperatorRequests
from nvstore_daemon.meta.ops import logins, tokens

log = logging.getLogger(__name__)


class Logins:
    def __init__(
        self,
        issuers: Sequence[IssuerConfig],
        endpoint: Endpoint,
        committer: Committer,
        operating: OperatorRequests,
    ) -> None:
        self._issuers = issuers
        self._endpoint = endpoint
        self._committer = committer
        self._operating = operating
        self._verifier = Verifier(issuers, endpoint.system)

    def handlers(self) -> dict[type[Request[Any]], Handler]:
        return {
            ListIssuers: self._list_issuers,
            ListAllowedVolumes: partial(self._as_identity, self._list_volumes),
            LogIn: partial(self._as_identity, self._log_in),
        }

    async def _list_issuers(self, call: Call, request: ListIssuers) -> Issuers:
        self._require_issuers()
        public = (one for one in self._issuers if one.client_id)
        return Issuers(
            tuple(
                IssuerInfo(one.url, one.client_id, one.scopes, one.certificates) for one in public
            )
        )

    def _require_issuers(self) -> None:
        if not self._issuers:
            raise Unsupported("the cluster has no single sign-on: meta.toml names no [[issuer]]")

    async def _as_identity(
        self, answer: Any, call: Call, request: LogIn | ListAllowedVolumes
    ) -> object:
        act = f"login from {call.peer.address}"
        try:
            self._require_issuers()
            issuer, claims = await self._verifier.verify(request.identity_token)
            act = f"login of {quoted(claims['sub'])} at {issuer.url} from {call.peer.address}"
            return await answer(issuer, claims, request, act)
        except Error as error:
            if not isinstance(error, TryAgain):
                log.info("audit: %s failed: %s", act, printable(str(error)))
            raise

    async def _list_volumes(
        self, issuer: IssuerConfig, claims: Claims, request: ListAllowedVolumes, act: str
    ) -> AllowedVolumes:
        named = list(issuer.rules_for(claims))
        found = await self._committer.read(
            lambda tx: tuple(name for name in named if volumes.find(tx.db, name))
        )
        if not found:
            raise AccessDenied(f"no rule gives {quoted(claims['sub'])} a volume that exists")
        return AllowedVolumes(found)

    async def _log_in(
        self, issuer: IssuerConfig, claims: Claims, request: LogIn, act: str
    ) -> LoggedIn:
        if (rule := issuer.rules_for(claims).get(request.volume)) is None:
            volume = quoted(request.volume[:80])
            raise AccessDenied(f"no rule gives {quoted(claims['sub'])} the volume {volume}")
        allowance = rule.allowance(claims, request.volume, request.read_only)
        if self._operating.tokens_wait:
            raise TryAgain("after a restore, logins wait for `nvstore meta clear-alarm`")
        # A restored database does not know of those revoked since its backup.
        if request.token and request.token in self._operating.backups.ledger.known.revoked_tokens:
            raise logins.revoked()
        identity = logins.Identity(issuer.url, claims["sub"], issuer.lifetime_s)
        token, is_new = await self._committer.write(
            lambda tx: logins.log_in(tx, identity, allowance, request.token, request.access)
        )
        self._operating.backups.changed |= is_new
        log.info(
            "audit: %s %s token %016x, to %s %s:%s as user %d",
            *(act, "made" if is_new else "renewed", token.id),
            *("read" if token.read_only else "write", request.volume),
            *(printable(token.subdir or b"/"), allowance.uid),
        )
        life_s = min((token.expires_ns - self._endpoint.system.now_ns()) / 1e9, issuer.lifetime_s)
        tls = self._endpoint.credentials.current().tls
        return LoggedIn(
            tokens.describe(token, request.volume), token.access, life_s, tls, token.secret
        )
