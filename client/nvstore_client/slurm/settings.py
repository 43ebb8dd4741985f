"""What `nvstore slurm install` was told, for the hooks to go by."""

import sys
from dataclasses import dataclass
from pathlib import Path

from nvstore.base.config import ConfigFile
from nvstore.base.units import parse_duration, parse_size

NVSTORE = (sys.executable, "-P", "-m", "nvstore_client.cli")


@dataclass(frozen=True, slots=True)
class SlurmSettings:
    cluster: Path
    scratch: Path
    prefix: str
    layout: str
    """A number of copies, or K+M."""
    max_size: int
    keep: float

    @classmethod
    def load(cls, path: Path) -> "SlurmSettings":
        file = ConfigFile(path, cls.__slots__)
        return cls(
            file.get("cluster", file.beside),
            file.get("scratch", file.beside),
            file.get("prefix", str),
            file.get("layout", str),
            file.get("max_size", parse_size),
            file.get("keep", parse_duration),
        )

    def volume_of(self, job: int) -> str:
        return f"{self.prefix}{job}"
