"""Runs the `nvstored` of this installation. The client never imports the daemon."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from nvstore.base.errors import Error

MODULE = "nvstore_daemon.main"


def command(*arguments: str | Path) -> list[str]:
    # With -P, a directory named nvstore in the current one is not taken for the package.
    return [sys.executable, "-P", "-m", MODULE, *map(str, arguments)]


def last_complaint(output: str, status: int) -> str:
    lines = output.strip().splitlines()
    return lines[-1].removeprefix("nvstored: ") if lines else f"nvstored ended with status {status}"


def format_device(
    path: Path, cluster_path: Path, size_bytes: int | None, force: bool = False
) -> dict[str, Any]:
    """Return the new device's `id`, `path` and `capacity_bytes`, or raise nvstored's refusal."""
    arguments = command("format", path.absolute(), "--cluster", cluster_path, "--json")
    if size_bytes is not None:
        arguments += ["--size", str(size_bytes)]
    if force:
        arguments.append("--force")
    done = subprocess.run(
        arguments, stdin=subprocess.DEVNULL, capture_output=True, errors="surrogateescape"
    )
    if done.returncode:
        raise Error(last_complaint(done.stderr, done.returncode))
    device: dict[str, Any] = json.loads(done.stdout)
    return device
