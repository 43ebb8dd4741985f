"""The joined nodes: admitting them, holding each to its own affairs, and what each is told.

A credential's key is derived from the cluster key (`base.node_keys`), so the database does not say
who is a node, only who no longer is. One that it has never heard of was issued after the backup
that it came from, and is recorded at its first heartbeat. Revocations go to the ledger on the
devices as well, so that a restore does not undo them.

Invariant: no handler sees a node's request that speaks for another node or its devices.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from nvstore.base import node_keys, sealing
from nvstore.base.errors import AccessDenied, Busy, IncompatibleVersion, TryAgain
from nvstore.base.node_keys import NODE_KEYS
from nvstore.protocol import joining as requests
from nvstore.protocol.extents import DeviceId, format_device_id
from nvstore.protocol.frames import NO_ORIGIN
from nvstore.protocol.leases import OpenLease
from nvstore.protocol.nodes import GetDeviceMap, Heartbeat, Orders, ReportDamage
from nvstore.protocol.operating import Retire
from nvstore.protocol.request import Access, Request
from nvstore.rpc import server_key
from nvstore.rpc.client import Endpoint
from nvstore.rpc.gate import Pass
from nvstore.rpc.server import Call, Handler, Peer
from nvstore_daemon.meta.db import members
from nvstore_daemon.meta.db.members import Credential
from nvstore_daemon.meta.device_table import DeviceTable
from nvstore_daemon.meta.operating import OperatorRequests
from nvstore_daemon.meta.ops import joining
from nvstore_daemon.meta.ops.once import Operation
from nvstore_daemon.meta.passes import PassBook
from nvstore_daemon.meta.tenants import TenantTable
from nvstore_daemon.meta.upkeep.orders import signer_of

log = logging.getLogger(__name__)

Handlers = dict[type[Request[Any]], Handler]
Perform = Callable[[Operation, Call, Request[Any]], Awaitable[Any]]

_OLD_DAEMON_S = 5.0
_FOR_EVER_NS = (1 << 63) - 1


class Members:
    def __init__(
        self,
        endpoint: Endpoint,
        tenants: TenantTable,
        devices: DeviceTable,
        operating: OperatorRequests,
    ) -> None:
        self.server_secret = b""
        self._endpoint = endpoint
        self._tenants = tenants
        self._devices = devices
        self._operating = operating
        self._committer = operating.context.committer
        self._ledger = operating.backups.ledger
        self._credentials: dict[int, Credential] = {}
        self._peers = PassBook(endpoint.system)
        self._keys = endpoint.credentials.current().keys
        self._stored: dict[int, bytes] = {}
        """The fingerprint of the keys in each node's file."""
        self._heeded: tuple[int, ...] = ()
        self._old_daemon = ("", float("-inf"))
        """The last node heard that could not work with joined ones, and until when it counts."""

    async def start(self) -> None:
        """Before any request is answered, and after `OperatorRequests.start`."""
        committer = self._committer
        self.server_secret, known = await committer.read(
            lambda tx: (members.server_secret(tx.db), members.all_credentials(tx.db))
        )
        for one in known:
            self._learn(one)
        if self._operating.tokens_wait and self.server_secret:  # They may have been used since.
            await committer.write(lambda tx: members.forget_invitations(tx.db, _FOR_EVER_NS))

    def is_revoked(self, credential: int) -> bool:
        return bool((known := self._credentials.get(credential)) and known.revoked)

    def note(self, credential: Credential) -> None:
        self._learn(credential)
        if credential.revoked:
            self._ledger.note_revoked_credential(credential.id)

    def node_of(self, call: Call) -> str:
        """Of a call that proved a node's credential."""
        known = self._credentials.get(call.peer.credential)
        if known is None:
            raise TryAgain("the node has sent no heartbeat since the database was restored")
        if known.revoked:
            raise AccessDenied("the node's credential has been revoked; join it again")
        return known.node

    def require_own(self, call: Call, devices: Iterable[DeviceId]) -> None:
        """A device that no node has reported yet is anybody's."""
        if call.peer.credential and (foreign := self._foreign(self.node_of(call), devices)):
            device = format_device_id(foreign[0])
            raise AccessDenied(
                f"device {device} is another node's; if the drive was moved here, run"
                f" `nvstore device assign {device} {self.node_of(call)}`"
            )

    def guarding(
        self, handlers: Mapping[type[Request[Any]], Handler], perform: Perform
    ) -> Handlers:
        """Return these handlers, with a check before each that a node can reach, and its own."""
        all_of: Handlers = {
            **handlers,
            Heartbeat: partial(self._heartbeat, handlers[Heartbeat]),
            ReportDamage: partial(self._report_damage, handlers[ReportDamage]),
            OpenLease: partial(self._open_lease, handlers[OpenLease]),
            Retire: partial(self._retire, handlers[Retire]),
            requests.GetServerKey: self._get_server_key,
            requests.Invite: partial(self._invite, perform),
            requests.Enrol: self._enrol,
            requests.ListCredentials: self._list,
            requests.AssignDevice: partial(perform, joining.assign_device),
        }
        for kind, handler in all_of.items():
            if kind.ACCESS is Access.NODE or kind in (GetDeviceMap, ReportDamage):
                all_of[kind] = partial(self._as_node, handler)
        return all_of

    async def _as_node(self, handler: Handler, call: Call, request: object) -> object:
        """Pass a node's call on with no lease and no token, as a daemon's with the cluster key."""
        if not (credential := call.peer.credential):
            return await handler(call, request)
        if isinstance(request, Heartbeat):
            is_own = request.credential == credential
        else:
            is_own = not hasattr(request, "node") or request.node == self.node_of(call)
        if not is_own:
            raise AccessDenied("the credential is another node's; check `node` in storage.toml")
        peer = Peer(call.peer.address, credential=credential)
        return await handler(replace(call, peer=peer, origin=NO_ORIGIN), request)

    async def _heartbeat(self, handler: Handler, call: Call, request: Heartbeat) -> Orders:
        credential, foreign = call.peer.credential, list[DeviceId]()
        if self._ledger.known.revoked_credentials is not self._heeded:
            await self._heed_ledger()
        if credential:
            if credential not in self._credentials:
                await self._committer.write(
                    partial(joining.readmit, node=request.node, joined_ns=request.joined_ns)
                )
            await self._devices.refresh_for_heartbeat()
            if foreign := self._foreign(self.node_of(call), (one.id for one in request.devices)):
                own = tuple(one for one in request.devices if one.id not in foreign)
                request = replace(request, devices=own)
            self._stored[credential] = request.fingerprint[:16]
        orders = await handler(call, request)
        assert isinstance(orders, Orders)
        if request.peers_version is None and not credential:
            self._old_daemon = (request.node, trio.current_time() + _OLD_DAEMON_S)
            waiting = self._operating.tokens_wait
            return orders if waiting else self._tenants.with_passes(orders, request.passes_version)
        keys = self._cluster_keys()
        peers = self._peers.update_for(request.peers_version or 0, credential, keys)
        tokens = None
        if not self._operating.tokens_wait:
            tokens = self._tenants.book.update_for(request.passes_version, credential, keys)
        sealed: tuple[bytes, ...] = ()
        if credential:
            own_keys = node_keys.derive_all(keys, credential)
            if request.fingerprint != node_keys.fingerprint(own_keys):
                sealed = sealing.seal(own_keys, b"".join(own_keys), self._endpoint.system)
        if not (tokens or peers or sealed or foreign):
            return orders
        return replace(
            orders, tokens=tokens, peers=peers, sealed_keys=sealed, foreign=tuple(foreign)
        )

    async def _report_damage(self, handler: Handler, call: Call, request: ReportDamage) -> object:
        credential = call.peer.credential
        if credential and not self._operating.context.daemons.was_sent(credential, request.key):
            raise AccessDenied("the node was not ordered to read this copy")
        return await handler(call, request)

    async def _open_lease(self, handler: Handler, call: Call, request: OpenLease) -> object:
        """Else it would take the joined nodes for dead, and wait."""
        if self._peers.passes and joining.predates_joining(request.version):
            raise IncompatibleVersion(
                "this release cannot reach joined nodes; upgrade nvstore here"
            )
        return await handler(call, request)

    async def _retire(self, handler: Handler, call: Call, request: Retire) -> object:
        reply = await handler(call, request)
        await self._ledger.store_soon()
        return reply

    async def _get_server_key(self, call: Call, request: object) -> requests.ServerKey:
        if not self.server_secret:
            self.server_secret = await self._committer.write(joining.ensure_server_secret)
            self._operating.backups.changed = True
        return requests.ServerKey(server_key.public_key(self.server_secret))

    async def _invite(self, perform: Perform, call: Call, request: requests.Invite) -> object:
        node, until = self._old_daemon
        if trio.current_time() < until:
            raise Busy(f"node '{node}' runs a release that cannot reach joined nodes; upgrade it")
        return await perform(joining.invite, call, request)

    async def _enrol(self, call: Call, request: requests.Enrol) -> requests.Enrolled:
        # First without a write, since anybody can ask.
        await self._committer.read(partial(joining.judge, request=request))
        if request.trial:
            return requests.Enrolled(0, ())
        made = await self._committer.write(partial(joining.enrol, request=request))
        self._operating.backups.changed = True
        log.info(
            "audit: node %s joined with invitation %016x from %s",
            *(made.node, request.invitation, call.peer.address),
        )
        await self._ledger.store_soon()
        keys = node_keys.derive_all(self._cluster_keys(), made.id)
        return requests.Enrolled(made.joined_ns, keys)

    async def _list(self, call: Call, request: object) -> requests.CredentialList:
        return requests.CredentialList(
            tuple(
                requests.CredentialInfo(one.id, one.node, self._stored.get(one.id, b""))
                for one in self._credentials.values()
                if not one.revoked
            )
        )

    async def _heed_ledger(self) -> None:
        revoked = self._ledger.known.revoked_credentials
        with contextlib.suppress(TryAgain):  # The next heartbeat tries again.
            for id in revoked:
                if not self.is_revoked(id):
                    await self._committer.write(partial(joining.revoke_again, credential=id))
            self._heeded = revoked

    def _foreign(self, node: str, devices: Iterable[DeviceId]) -> list[DeviceId]:
        return [device for device in devices if self._devices.node_of(device) not in ("", node)]

    def _cluster_keys(self) -> tuple[bytes, ...]:
        if (keys := self._endpoint.credentials.current().keys) != self._keys:
            self._keys = keys
            for one in list(self._credentials.values()):
                self._learn(one)
        return keys

    def _learn(self, credential: Credential) -> None:
        id, key = credential.id, self._keys[0]
        self._credentials[id] = credential
        held = Pass(node_keys.derive(key, id), signer_of(key, id), read_only=False)
        self._peers.put(NODE_KEYS + id, None if credential.revoked else held)
