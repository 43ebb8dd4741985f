"""What a request asks for, checked: names, sizes, ways of access, parameters and mount options."""

import difflib
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from grpc import StatusCode

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore.base.units import GIB, parse_period, parse_rate
from nvstore.protocol.blocks import MAX_DISK_BYTES
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import is_label
from nvstore_client.csi.calls import Refusal
from nvstore_client.csi.messages import Message, Mode
from nvstore_client.fuse.options import MountOptions

_MAX_NAME_BYTES = 128
_BANNED_IN_NAMES = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_DEFAULT_DISK_BYTES = GIB
_SIDECARS_PREFIX = "csi.storage.k8s.io/"
# The others would write to the node's files, open its ports, or reach past the pod's token.
_MOUNT_OPTIONS = {
    *("ro", "rw", "noexec", "exec", "nosuid", "nodev", "sync", "async", "dirsync", "defaults"),
    *("noatime", "relatime", "nodiratime", "writeback", "local_locks", "buffer", "io_timeout"),
}


def digest(text: str) -> str:
    """A name for any text, which is safe in a path and as a label."""
    return hashlib.sha256(text.encode()).hexdigest()[:40]


def label_for(name: str) -> str:
    """The name of the volume or snapshot that an orchestrator's name stands for."""
    if len(name.encode()) > _MAX_NAME_BYTES or _BANNED_IN_NAMES.search(name):
        raise InvalidArgument(f"a name has up to {_MAX_NAME_BYTES} bytes, and no control codes")
    return name if is_label(name) else f"csi-{digest(name)}"


def size_for(wanted: Message, block: bool, least_bytes: int = 0) -> int:
    """The smallest size in a range. For files it is the quota, and 0 is none."""
    required, limit = int(wanted.required_bytes), int(wanted.limit_bytes)
    if min(required, limit) < 0:
        raise InvalidArgument("a capacity cannot be negative")
    if not block:
        size_bytes = max(required or limit, least_bytes) if required or limit else 0
    else:
        usual = min(_DEFAULT_DISK_BYTES, limit - limit % BLOCK_BYTES if limit else MAX_DISK_BYTES)
        size_bytes = max(required, least_bytes) or usual or BLOCK_BYTES
        size_bytes += -size_bytes % BLOCK_BYTES
        limit = min(limit or MAX_DISK_BYTES, MAX_DISK_BYTES)
    if 0 < limit < size_bytes:
        message = f"the volume would have {size_bytes} bytes, and may have at most {limit}"
        raise Refusal(StatusCode.OUT_OF_RANGE, message)
    return size_bytes


@dataclass(frozen=True, slots=True)
class RequestedAccess:
    block: bool
    mode: Mode
    options: str

    @classmethod
    def of(cls, capability: Message) -> Self:
        block, mode = capability.HasField("block"), capability.access_mode.mode
        if block == capability.HasField("mount") or mode not in set(Mode):
            raise InvalidArgument("a capability needs either block or mount, and an access mode")
        if block and mode == Mode.MULTI_NODE_MULTI_WRITER:
            raise InvalidArgument("a block volume has one writer; ReadWriteMany is for files")
        if (kind := capability.mount.fs_type) not in ("", "nvstore"):
            raise InvalidArgument(f"volumes hold no {quoted(kind[:80])}; leave out the fsType")
        return cls(block, Mode(mode), _mount_options(capability.mount.mount_flags))

    @property
    def read_only(self) -> bool:
        return self.mode in (Mode.SINGLE_NODE_READER_ONLY, Mode.MULTI_NODE_READER_ONLY)

    @property
    def many_nodes(self) -> bool:
        return self.mode.name.startswith("MULTI_NODE")

    @property
    def many_pods(self) -> bool:
        return self.many_nodes or self.mode == Mode.SINGLE_NODE_MULTI_WRITER

    def require_kind(self, block: bool) -> None:
        if self.block != block:
            raise InvalidArgument(f"the volume's mode is {'Block' if block else 'Filesystem'}")


def are_for_block(capabilities: Iterable[Message]) -> bool:
    if len(kinds := {RequestedAccess.of(one).block for one in capabilities}) > 1:
        raise InvalidArgument("a volume is either a block device or a file system")
    return True in kinds


def _mount_options(flags: Iterable[str]) -> str:
    """Errors quote no value, since the specification says that one may be a secret."""
    options = [word.strip() for flag in flags for word in flag.split(",") if word.strip()]
    for option in options:
        if (name := option.partition("=")[0]) not in _MOUNT_OPTIONS:
            raise InvalidArgument(f"a pod cannot have the mount option {quoted(name[:40])}")
        try:
            MountOptions.parse(option)
        except InvalidArgument:
            raise InvalidArgument(f"the mount option '{name}' has a bad value") from None
    MountOptions.parse(",".join(options))
    return ",".join(options)


def _number(most: int, base: int = 10) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(f"[0-{base - 1}]{{1,19}}", text) or int(text, base) > most:
            shown = f"{most:o}" if base == 8 else most
            raise InvalidArgument(f"{quoted(text[:80])} is not a number from 0 to {shown}")
        return int(text, base)

    return parse


_PARAMETERS: dict[str, Callable[[str], Any]] = {
    "copies": lambda text: Layout.replicated(_number(99)(text)).copies,
    "ec": lambda text: str(Layout.parse(text)),
    "inodes": _number(1 << 62),
    "bandwidth": parse_rate,
    "operations": _number(1 << 31),
    "snapshot-every": parse_period,
    "snapshot-keep": _number(1 << 31),
    "undelete-for": parse_period,
    "mode": _number(0o7777, 8),
    "uid": _number((1 << 32) - 2),
    "gid": _number((1 << 32) - 2),
}
_OF_FILES = {"inodes", "mode", "uid", "gid"}


def own_parameters(given: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in given.items() if not key.startswith(_SIDECARS_PREFIX)}


def parse_parameters(given: Mapping[str, str], block: bool) -> dict[str, Any]:
    """Those of a StorageClass. One class serves both kinds of volume."""
    parsed = {}
    for key, text in own_parameters(given).items():
        if key not in _PARAMETERS:
            close = difflib.get_close_matches(key[:80], _PARAMETERS, n=1)
            hint = f"did you mean '{close[0]}'?" if close else f"use {', '.join(_PARAMETERS)}"
            raise InvalidArgument(f"unknown parameter {quoted(key[:80])}; {hint}")
        try:
            parsed[key] = _PARAMETERS[key](text.strip())
        except InvalidArgument as error:
            raise InvalidArgument(f"parameter {key}: {error}") from None
    if {"copies", "ec"} <= parsed.keys():
        raise InvalidArgument("give the parameter copies or ec, not both")
    return {key: value for key, value in parsed.items() if not (block and key in _OF_FILES)}


def layout_in(parameters: Mapping[str, Any]) -> Layout | None:
    if "ec" in parameters:
        return Layout.parse(parameters["ec"])
    return Layout(parameters["copies"]) if "copies" in parameters else None
