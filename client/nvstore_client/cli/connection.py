"""How long commands wait for the cluster."""

from pathlib import Path

import nvstore
from nvstore.protocol.limits import DEFAULT_IO_TIMEOUT_S

_PATIENCE_S = 4.0


def connect(cluster_path: Path | None = None) -> "nvstore.Cluster":
    """For an administrator, who would rather hear of an outage than sit through it."""
    return nvstore.connect(cluster_path, io_timeout=_PATIENCE_S, connect_timeout=_PATIENCE_S)


def connect_for_data() -> "nvstore.Cluster":
    """For long work, to which an outage after its start is a pause."""
    return nvstore.connect(io_timeout=DEFAULT_IO_TIMEOUT_S, connect_timeout=_PATIENCE_S)
