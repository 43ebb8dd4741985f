"""The cluster file: where the metadata servers are, and which key to use."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from nvstore.base.address import META_PORT, Address
from nvstore.base.config import ConfigFile, write_config
from nvstore.base.errors import BadConfig, InvalidArgument

DEFAULT_PATH = Path("/etc/nvstore/cluster.toml")
ID_BYTES = 16
KEY_BYTES = 32


@dataclass(frozen=True, slots=True)
class ClusterFile:
    cluster_id: bytes
    key: bytes = field(repr=False)
    meta: tuple[Address, ...]
    rack: str = ""
    """Of the host that has this file. Its reads prefer copies there."""

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> "ClusterFile":
        file = ConfigFile(locate(path), ["cluster_id", "key", "meta", "rack"])
        return cls(
            file.get("cluster_id", lambda text: _hex(text, ID_BYTES)),
            file.get("key", lambda text: _hex(text, KEY_BYTES)),
            file.get_list("meta", lambda text: Address.parse(text, META_PORT)),
            file.get("rack", str, ""),
        )

    def save(self, path: Path) -> None:
        meta = [str(address) for address in self.meta]
        write_config(
            path, {"cluster_id": self.cluster_id.hex(), "key": self.key.hex(), "meta": meta}
        )


def locate(path: str | os.PathLike[str] | None = None) -> Path:
    """Return `path`, else $NVSTORE_CLUSTER, else the system's cluster file."""
    if chosen := path or os.environ.get("NVSTORE_CLUSTER"):
        return Path(chosen).absolute()
    if not os.path.exists(DEFAULT_PATH):
        raise BadConfig(
            f"no cluster file at {DEFAULT_PATH}; pass --cluster FILE or set NVSTORE_CLUSTER"
        )
    return DEFAULT_PATH


def _hex(text: str, size_bytes: int) -> bytes:
    try:
        value = bytes.fromhex(text)
    except ValueError:
        value = b""
    if len(value) != size_bytes:  # The text may be most of a secret: never echo it.
        raise InvalidArgument(f"expected {2 * size_bytes} hexadecimal digits; copy it again")
    return value
