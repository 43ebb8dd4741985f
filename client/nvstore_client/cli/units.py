"""The files that tie this installation to systemd, as text."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from nvstore.base.cluster_file import DEFAULT_PATH
from nvstore.base.config import ConfigFile
from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore_client.cli import nvstored

USER = "nvstore"
TARGET = "nvstore.target"
DAEMONS = {"meta": "nvstore-meta.service", "storage": "nvstore-storage.service"}
UNITS = (*DAEMONS.values(), "nvstore-nbd@.service", TARGET)
UNIT_DIRECTORY = Path("/etc/systemd/system")
USER_FILE = Path("/etc/sysusers.d/nvstore.conf")
MOUNT_HELPER = Path("/sbin/mount.nvstore")
UNMOUNT_HELPER = Path("/sbin/umount.fuse.nvstore")

_PROGRAM = re.compile(r"^(Exec\w+=\+?)(nvstored?) ", re.MULTILINE)
_MODULES = {"nvstored": nvstored.MODULE, "nvstore": "nvstore_client.cli"}
_NOTICE = "# Written by `nvstore systemd install`, which replaces it.\n"


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    text: str
    mode: int = 0o644


def is_booted() -> bool:
    return Path("/run/systemd/system").is_dir()


def under(root: Path, path: Path) -> Path:
    inside = root / path.relative_to("/")
    if not inside.parent.resolve().is_relative_to(root):
        raise InvalidArgument(f"a link leads {quoted(inside)} out of the image; make it relative")
    return inside


def config_of(role: str) -> Path:
    return DEFAULT_PATH.with_name(f"{role}.toml")


def drop_in_of(role: str) -> Path:
    return UNIT_DIRECTORY / f"{DAEMONS[role]}.d" / "paths.conf"


def wanted(root: Path) -> list[File]:
    """Return what should be installed, given the configs under `root`."""
    return [
        *(File(UNIT_DIRECTORY / name, _NOTICE + _with_programs(_shipped(name))) for name in UNITS),
        *(File(drop_in_of(role), _drop_in(writable_paths(root, role))) for role in DAEMONS),
        File(USER_FILE, _NOTICE + _shipped("nvstore.sysusers")),
        File(MOUNT_HELPER, _helper("mount"), 0o755),
        File(UNMOUNT_HELPER, _helper("umount"), 0o755),
    ]


def writable_paths(root: Path, role: str) -> list[Path]:
    """Return the files and directories that a daemon's config has it write."""
    if not under(root, config_of(role)).exists():
        return []
    config = ConfigFile(under(root, config_of(role)), None)

    def place(text: str) -> Path:
        return Path(os.path.normpath(DEFAULT_PATH.parent / os.path.expanduser(text)))

    if role == "storage":
        devices = config.get_list("devices", place)
        return [path for path in devices if not path.is_relative_to("/dev")]
    database = config.get("database", str)
    paths = [] if "://" in database else [place(database).parent]
    return [*paths, *filter(None, [config.get("backup_directory", place, None)])]


def _helper(command: str) -> str:
    program = f"{shlex.quote(sys.executable)} -P -m nvstore_client.cli.mount_helper"
    return f'#!/bin/sh\n{_NOTICE}exec {program} {command} "$@"\n'


def _shipped(name: str) -> str:
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "systemd", package.parents[1] / "systemd"
    return ((in_wheel if in_wheel.is_dir() else in_checkout) / name).read_text()


def _with_programs(unit: str) -> str:
    """Name this installation's Python, which systemd would not find."""
    if re.search(r"""["'\\$]""", sys.executable):
        raise InvalidArgument(f"systemd cannot run {quoted(sys.executable)}; install under /opt")

    def replace(found: re.Match[str]) -> str:
        setting, _, prefix = found[1].partition("=")
        return f"{setting}={_word(prefix + sys.executable)} -P -m {_MODULES[found[2]]} "

    return _PROGRAM.sub(replace, unit)


def _drop_in(paths: list[Path]) -> str:
    # Unlike ReadWritePaths, BindPaths reaches into the /tmp that the sandbox hides.
    bound = "".join(f"BindPaths={_word(f'-{path}')}\n" for path in paths)
    return f"{_NOTICE}[Service]\n{bound}"


def _word(text: str) -> str:
    if not text.isprintable():
        raise InvalidArgument(f"a unit file cannot name {quoted(text.lstrip('+-'))}; rename it")
    return '"' + re.sub(r'(["\\])', r"\\\1", text).replace("%", "%%") + '"'
