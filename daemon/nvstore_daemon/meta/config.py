"""meta.toml."""

from dataclasses import dataclass
from pathlib import Path

from nvstore.base.address import META_PORT, Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.config import ConfigFile
from nvstore.base.errors import InvalidArgument
from nvstore.base.text import printable


@dataclass(frozen=True, slots=True)
class MetaConfig:
    cluster: ClusterFile
    listen: Address
    database: Path

    @classmethod
    def load(cls, path: Path) -> "MetaConfig":
        file = ConfigFile(path, ["cluster", "listen", "database"])

        def database(text: str) -> Path:
            if "://" in text:
                raise InvalidArgument("only SQLite is supported; give the path of its file")
            found = file.beside(text)
            if not found.parent.is_dir():
                raise InvalidArgument(f"create the directory {printable(found.parent)} first")
            return found

        return cls(
            ClusterFile.load(file.get("cluster", file.beside, None)),
            file.get("listen", lambda text: Address.parse(text, META_PORT), _EVERYWHERE),
            file.get("database", database),
        )


_EVERYWHERE = Address("0.0.0.0", META_PORT)
