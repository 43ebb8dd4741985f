"""Sharing a cluster: tokens, and who uses how much."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from nvstore.api.link import Link
from nvstore.base import sealing
from nvstore.base.cluster_file import KEY_BYTES, ClusterFile, Credentials
from nvstore.base.errors import AlreadyExists, InvalidArgument
from nvstore.base.system import System
from nvstore.base.text import printable
from nvstore.base.units import parse_duration
from nvstore.protocol import tenants as requests
from nvstore.protocol.request import Request
from nvstore.protocol.tenants import TokenInfo, Usage

R = TypeVar("R")


class Tenants:
    _link: Link
    _file: ClusterFile

    def call(self, request: Request[R]) -> R:
        """Make any request of `nvstore.protocol` that needs no volume."""
        return self._link.run("", lambda filesystem: filesystem.lease.call(request))

    def create_token(
        self,
        volume: str,
        output: str | os.PathLike[str],
        *,
        read_only: bool = False,
        subdir: str | bytes = "",
        uid: int | None = None,
        gids: Sequence[int] = (),
        expires: float | str = 0,
    ) -> TokenInfo:
        """Write a cluster file for this volume alone. It is the only copy that you can get."""
        if os.path.lexists(output := Path(output).absolute()):
            raise AlreadyExists(
                f"{printable(output)} exists and is never replaced; write elsewhere"
            )
        if not output.parent.is_dir():
            raise InvalidArgument(f"create the directory {printable(output.parent)} first")
        own, secret = Credentials(self._file).current(), os.urandom(KEY_BYTES)
        sealed = sealing.seal(own.keys, secret, System())
        scope = (read_only, os.fsencode(subdir), uid, tuple(gids), parse_duration(expires))
        token = self.call(requests.CreateToken(volume, sealed, *scope))
        try:
            ClusterFile(own.cluster_id, secret, own.meta, token=token.id, tls=own.tls).save(output)
        except BaseException:
            self.revoke_token(token.id)
            raise
        return token

    def tokens(self) -> list[TokenInfo]:
        return list(self.call(requests.ListTokens()).tokens)

    def revoke_token(self, id: int) -> None:
        """Its clients lose their locks and unsaved writes, and are cut off within seconds."""
        self.call(requests.RevokeToken(id))

    def usage(self, volume: str, path: str | bytes = "/", details: bool = True) -> Usage:
        request = requests.GetUsage(volume, os.fsencode(path), details)
        return self._link.run("", lambda filesystem: filesystem.lease.wait(request))
