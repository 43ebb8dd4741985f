"""Installing, starting and removing the units, the service user and the mount helper."""

import contextlib
import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from nvstore.base.errors import AccessDenied, Error, NotFound, Unsupported
from nvstore.base.text import printable
from nvstore_client.install import nvstored, units

HOST = Path("/")

_ALL_UNITS = ("nvstore-*.service", "nvstore*.target")  # A pattern may match nothing.
_UNFINISHED = units.UNIT_DIRECTORY / ".nvstore-to-enable"
"""Names the units that an install which was killed has written, and has not enabled."""


def require_host() -> None:
    if not units.is_booted():
        raise Unsupported(
            "systemd does not run here; pass --output DIR, and run `nvstored` yourself"
        )
    if os.geteuid():
        raise AccessDenied("this changes the system's files; run it as root, or pass --output DIR")


def install(
    top: Path, now: bool, only: Sequence[units.DaemonUnit] | None = None
) -> list[units.InstalledFile]:
    """With `only`, no other daemon is checked or started: an operator may have stopped it."""
    files = units.wanted(top)
    daemons = units.configured(top) if only is None else only
    # Running this again must not enable what an operator has disabled since.
    marks = {daemon.unit: daemon.drop_in for daemon in units.daemons(top)}
    marks[units.TARGET] = units.UNIT_DIRECTORY / units.TARGET
    new = [name for name, path in marks.items() if not units.under(top, path).exists()]

    _write(top, next(file for file in files if file.path == units.USER_FILE))
    _run("systemd-sysusers", f"--root={top}", str(units.under(top, units.USER_FILE)))
    if top == HOST:
        _require_reachable(daemons)
    unfinished = units.under(top, _UNFINISHED)
    new += unfinished.read_text().split() if unfinished.exists() else []
    _write(top, units.InstalledFile(_UNFINISHED, " ".join(new)))
    for file in files:
        _write(top, file)
    if new:
        _run("systemctl", f"--root={top}", "enable", *dict.fromkeys(new))
    unfinished.unlink()
    if top == HOST and units.is_booted():
        _run("systemctl", "daemon-reload")
    if now:
        for daemon in daemons:
            _start(daemon.unit)
        # The target would start every daemon, and has to run so that stopping it stops them.
        alone = ["--job-mode=ignore-requirements"] * (only is not None)
        _run("systemctl", "start", *alone, units.TARGET)
    return files


def stop(daemon: units.DaemonUnit) -> None:
    if (units.UNIT_DIRECTORY / units.TARGET).exists():
        _run("systemctl", "stop", daemon.unit)


def remove(daemon: units.DaemonUnit) -> None:
    """Stop a storage daemon for good. Its config goes last, so that this can be done again."""
    stop(daemon)
    if daemon.name != daemon.role:
        _run("systemctl", "disable", daemon.unit)
        daemon.drop_in.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It may hold the operator's own drop-ins.
            daemon.drop_in.parent.rmdir()
    daemon.config.unlink()


def uninstall(top: Path) -> list[Path]:
    """Return what was removed."""
    live = top == HOST and units.is_booted()
    if live:
        _run("systemctl", "stop", *_ALL_UNITS)
    directory = units.under(top, units.UNIT_DIRECTORY)
    links = [link for pattern in _ALL_UNITS for link in directory.glob(f"*.wants/{pattern}")]
    installed = [
        *(units.UNIT_DIRECTORY / name for name in units.UNITS),
        *(units.USER_FILE, units.UDEV_RULES, units.MOUNT_HELPER, units.UNMOUNT_HELPER),
    ]
    found = [*links, *filter(os.path.lexists, (units.under(top, path) for path in installed))]
    for daemon in map(units.DaemonUnit, ("meta", "storage", "storage@?*")):
        found += directory.glob(str(daemon.drop_in.relative_to(units.UNIT_DIRECTORY)))
    for path in found:
        path.unlink()
        if path.parent.name.startswith("nvstore"):
            with contextlib.suppress(OSError):  # It may hold the operator's own drop-ins.
                path.parent.rmdir()
    if live:
        _run("systemctl", "daemon-reload")
    return found


def _require_reachable(configured: Sequence[units.DaemonUnit]) -> None:
    """Find now what would otherwise be a service that fails for ever with `Permission denied`."""
    if not configured:
        return
    for daemon in configured:
        nvstored.run(daemon.role, "--config", daemon.config, "--grant", units.USER)
    if not _user_can(*nvstored.command("--version")):
        raise AccessDenied(
            f"the user {units.USER} cannot run nvstore with {printable(sys.executable)};"
            " install both under /opt, with the system's Python and a umask of 022"
        )
    written = (path for daemon in configured for path in units.writable_paths(HOST, daemon))
    for path in (*(daemon.config for daemon in configured), *written):
        if path.exists() and not _user_can("test", "-e", str(path)):
            raise AccessDenied(
                f"the user {units.USER} cannot reach {printable(path)};"
                " open the directories above it with chmod o+x, or move it"
            )


def _user_can(*command: str) -> bool:
    entry = pwd.getpwnam(units.USER)
    try:
        done = subprocess.run(
            command,
            user=entry.pw_uid,
            group=entry.pw_gid,
            extra_groups=[],
            cwd="/",
            env={"PATH": os.defpath},
            capture_output=True,
        )
    except PermissionError:
        return False
    return done.returncode == 0


def _start(name: str) -> None:
    if subprocess.run(["systemctl", "start", name], capture_output=True).returncode:
        raise Error(f"{name} did not start, and will keep trying; see `journalctl -u {name}`")


def _write(top: Path, file: units.InstalledFile) -> None:
    path = units.under(top, file.path)
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(file.text)
    draft.chmod(file.mode)
    draft.replace(path)


def _run(program: str, *arguments: str) -> str:
    if shutil.which(program) is None:
        raise NotFound(f"{program} is missing; install systemd, or run `nvstored` yourself")
    done = subprocess.run([program, *arguments], capture_output=True, errors="replace")
    if done.returncode:
        raise Error(f"{program} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
    return done.stdout
