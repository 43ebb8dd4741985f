"""Software-defined NVMe storage for GPU clusters.

`connect` reaches a cluster without a mount; `checkpoint` saves one through a mount.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nvstore.base.errors import (
    AccessDenied,
    AlreadyExists,
    BadConfig,
    Busy,
    CheckpointAborted,
    Corrupt,
    Error,
    InvalidArgument,
    IsADirectory,
    LeaseEnded,
    NoSpace,
    NotADirectory,
    NotEmpty,
    NotFound,
    NotPermitted,
    QuotaExceeded,
    ReadOnly,
    Sealed,
    Stale,
    Unavailable,
    WrongKey,
)
from nvstore.base.version import VERSION as __version__

if TYPE_CHECKING:
    from nvstore.api.checkpoint import Checkpoint
    from nvstore.api.cluster import Cluster, connect
    from nvstore.api.directory import Directory
    from nvstore.api.disk import Disk
    from nvstore.api.file import File
    from nvstore.api.index import FileIndex
    from nvstore.api.mounted import MountedCheckpoint, checkpoint, latest_checkpoint
    from nvstore.api.volume import Volume
    from nvstore.api.writing import NewFile

# Imported on first use, so that a daemon or `nvstore --help` does not load the whole client.
_API_MODULES = {
    "Checkpoint": "checkpoint",
    "Cluster": "cluster",
    "Directory": "directory",
    "Disk": "disk",
    "File": "file",
    "FileIndex": "index",
    "MountedCheckpoint": "mounted",
    "NewFile": "writing",
    "Volume": "volume",
    "checkpoint": "mounted",
    "connect": "cluster",
    "latest_checkpoint": "mounted",
}

__all__ = [
    "AccessDenied", "AlreadyExists", "BadConfig", "Busy", "Checkpoint", "CheckpointAborted",
    "Cluster", "Corrupt", "Directory", "Disk", "Error", "File", "FileIndex", "InvalidArgument",
    "IsADirectory", "LeaseEnded", "MountedCheckpoint", "NewFile", "NoSpace", "NotADirectory",
    "NotEmpty", "NotFound", "NotPermitted", "QuotaExceeded", "ReadOnly", "Sealed", "Stale",
    "Unavailable", "Volume", "WrongKey", "__version__", "checkpoint", "connect",
    "latest_checkpoint",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _API_MODULES:
            raise AttributeError(f"module 'nvstore' has no attribute {name!r}")
        return getattr(importlib.import_module(f"nvstore.api.{_API_MODULES[name]}"), name)
