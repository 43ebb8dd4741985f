"""Sharing a cluster: tokens, invitations, and who uses how much."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from nvstore.api.joining import Invitation
from nvstore.api.link import ClusterLink
from nvstore.base import node_keys, sealing
from nvstore.base.cluster_file import KEY_BYTES, ClusterFile, Credentials
from nvstore.base.errors import AlreadyExists, InvalidArgument
from nvstore.base.system import System
from nvstore.base.text import printable
from nvstore.base.units import parse_duration
from nvstore.protocol import joining
from nvstore.protocol import tenants as requests
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.request import Request
from nvstore.protocol.tenants import TokenInfo, Usage

R = TypeVar("R")


class Tenants:
    _link: ClusterLink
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
        output = _new_file(output)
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

    def invite(
        self,
        output: str | os.PathLike[str],
        *,
        uses: int = 1,
        expires: float | str = "1h",
        node: str = "",
    ) -> joining.InvitationInfo:
        """Write a file with which so many hosts can each get a node's credential.

        With `node`, it admits that name alone, which may be an existing node's.
        """
        output, secret, own = _new_file(output), os.urandom(KEY_BYTES), self._file
        digest = hashlib.sha256(secret).digest()
        made = self.call(joining.Invite(digest, uses, parse_duration(expires), node))
        key, tls = self.call(joining.GetServerKey()).key, Credentials(own).current().tls
        Invitation(own.cluster_id, made.id, secret, key, own.meta, tls, node).save(output)
        return made

    def assign_device(self, device: int, node: str) -> None:
        """Let a joined node serve a drive that was another node's."""
        self.call(joining.AssignDevice(DeviceId(device), node))

    def nodes_with_old_keys(self) -> list[str]:
        """The joined nodes that are not known to have stored a key for this cluster file's."""
        key = Credentials(self._file).current().key
        return sorted(
            one.node
            for one in self.call(joining.ListCredentials()).credentials
            if not one.fingerprint.startswith(
                node_keys.fingerprint([node_keys.derive(key, one.id)])
            )
        )

    def usage(self, volume: str, path: str | bytes = "/", details: bool = True) -> Usage:
        request = requests.GetUsage(volume, os.fsencode(path), details)
        return self._link.run("", lambda filesystem: filesystem.lease.wait(request))


def _new_file(output: str | os.PathLike[str]) -> Path:
    if os.path.lexists(path := Path(output).absolute()):
        raise AlreadyExists(f"{printable(path)} exists and is never replaced; write elsewhere")
    if not path.parent.is_dir():
        raise InvalidArgument(f"create the directory {printable(path.parent)} first")
    return path
