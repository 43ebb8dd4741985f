"""Who this process is when it makes a file."""

import re
from pathlib import Path


def umask() -> int:
    """Read it without setting it, which would race with other threads."""
    try:
        found = re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    except OSError:
        found = None
    return int(found[1], 8) if found else 0o022
