"""Limits and timings that both ends of a connection rely on."""

import re

from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore.base.units import KIB, MIB

EXTENT_BYTES = 4 * MIB
WINDOW_BYTES = 4 * MIB
MAX_BODY_BYTES = 8 * MIB
MAX_FILE_BYTES = 1 << 60
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 4095
MAX_LINKS = 65000
MAX_XATTR_BYTES = 64 * KIB
"""Of one attribute's value, and of all of an inode's attribute names together."""
MAX_XATTR_TOTAL_BYTES = MIB
MAX_WORLD_SIZE = 1 << 17
MAX_ATTEMPT_BYTES = 255
MAX_LIST_ITEMS = 1 << 17
MAX_PAGE_ENTRIES = 1024
MAX_HEARTBEAT_KEYS = 4096
"""For each list of keys in a heartbeat or its reply, over all of the node's devices."""

DEFAULT_IO_TIMEOUT_S = 120.0
CACHE_RIGHT_S = 2.0
RENEW_INTERVAL_S = 0.5
HEARTBEAT_INTERVAL_S = 1.0

ROOT_INODE = 1
CONTROL_NAME = b".nvstore-control"
STAGING_PREFIX = b".nvstore-staging-"

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


def is_label(text: str) -> bool:
    return _LABEL.fullmatch(text) is not None


def check_label(kind: str, name: str) -> str:
    """Return the name of a volume, snapshot, node or rack, if it is a valid one."""
    if not is_label(name):
        raise InvalidArgument(
            f"{quoted(name[:80])} is not a valid {kind} name; use up to 63 letters, digits,"
            " '_', '.' and '-', starting with a letter or digit"
        )
    return name


def staging_name(round_id: int) -> bytes:
    """The unlisted name under which a round's directory is found in its parent."""
    return STAGING_PREFIX + b"%d" % round_id
