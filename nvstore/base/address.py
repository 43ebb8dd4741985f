"""TCP addresses."""

import re
from dataclasses import dataclass

from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted

META_PORT = 7420
STORAGE_PORT = 7421
META_METRICS_PORT = 7422
STORAGE_METRICS_PORT = 7423

_SPELLING = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|([A-Za-z0-9_.-]{1,253}))(?::([0-9]{1,5}))?")


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = 0) -> "Address":
        """Read `HOST`, `HOST:PORT` or `[IPV6]:PORT`."""
        match = _SPELLING.fullmatch(text.strip())
        if not match or int(match[3] or 0) > 65535 or (match[2] or "").isdecimal():
            raise InvalidArgument(f"{quoted(text)} is not an address; write HOST:PORT")
        return cls(match[1] or match[2], int(match[3] or default_port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
