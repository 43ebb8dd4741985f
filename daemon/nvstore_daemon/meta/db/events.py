"""What a transaction tells the rest of the server once it has committed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from nvstore.extents.placement import RackLimits
from nvstore.protocol.checkpoints import Outcome
from nvstore.protocol.extents import DeviceId, LeaseId
from nvstore.protocol.layout import Layout
from nvstore_daemon.meta.db.leases import LeaseRow
from nvstore_daemon.meta.db.members import Credential
from nvstore_daemon.meta.db.tokens import Token


@dataclass(frozen=True, slots=True)
class LeaseOpened:
    lease: LeaseRow


@dataclass(frozen=True, slots=True)
class LeaseClosed:
    lease: LeaseId


@dataclass(frozen=True, slots=True)
class VolumeReplaced:
    """Nothing cached about the volume holds any more."""

    volume: int


@dataclass(frozen=True, slots=True)
class LocksReleased:
    volume: int
    inode: int


@dataclass(frozen=True, slots=True)
class RoundChanged:
    volume: int
    outcome: Outcome
    all_voted: bool
    world_size: int
    deadline_ns: int
    new_leases: tuple[LeaseId, ...] = ()


@dataclass(frozen=True, slots=True)
class StagingChanged:
    """A directory of an open round has gained or lost a name."""

    volume: int
    round: int
    directory: int


@dataclass(frozen=True, slots=True)
class JobAdded:
    pass


@dataclass(frozen=True, slots=True)
class TokenChanged:
    id: int
    token: Token | None


@dataclass(frozen=True, slots=True)
class CredentialChanged:
    credential: Credential


@dataclass(frozen=True, slots=True)
class Written:
    """By a volume that has to leave room for the reservations of others."""

    device_bytes: int


@dataclass(frozen=True, slots=True)
class LimitsChanged:
    volume: int
    bytes_per_s: int
    operations_per_s: int


@dataclass(frozen=True, slots=True)
class LayoutChanged:
    volume: int
    layout: Layout


Event = (
    LeaseOpened
    | LeaseClosed
    | VolumeReplaced
    | LocksReleased
    | RoundChanged
    | StagingChanged
    | JobAdded
    | TokenChanged
    | CredentialChanged
    | LimitsChanged
    | LayoutChanged
    | Written
)


class Presence(Protocol):
    """What the server knows from its connections and no table records."""

    def is_connected(self, lease: LeaseId) -> bool: ...

    def hung_up_at(self, lease: LeaseId) -> float | None:
        """When it hung up on this server, if it has. Good only for comparing with another's."""

    def may_have_open(self, volume: int, inode: int) -> bool:
        """Whether a client may have opened this from its cache, and not yet said so."""

    def misses_a_member(self, volume: int, round_id: int) -> bool: ...

    def recall_held_files(self, volume: int, round_id: int) -> bool:
        """Have a round's ranks keep no more files back. Return whether some still may."""

    def unreported_bytes(self) -> int:
        """The sum of each `Written` so recent that devices may not have reported it."""

    def rack_limits(self) -> RackLimits:
        """Of the devices as they were a moment ago."""

    def credentials(self) -> Mapping[DeviceId, int]:
        """As `grants.Issuer` takes them, and as they were a moment ago."""

    def upkeep_keys(self) -> tuple[LeaseId, int]:
        """The id in the keys of this server's upkeep, and the lowest serial that it may commit."""


class Nobody:
    """The presence of a database that no server is using."""

    def is_connected(self, lease: LeaseId) -> bool:
        return False

    def hung_up_at(self, lease: LeaseId) -> float | None:
        return None

    def may_have_open(self, volume: int, inode: int) -> bool:
        return False

    def misses_a_member(self, volume: int, round_id: int) -> bool:
        return False

    def recall_held_files(self, volume: int, round_id: int) -> bool:
        return False

    def unreported_bytes(self) -> int:
        return 0

    def rack_limits(self) -> RackLimits:
        return RackLimits(())

    def credentials(self) -> Mapping[DeviceId, int]:
        return {}

    def upkeep_keys(self) -> tuple[LeaseId, int]:
        return LeaseId(0), 0
