"""The files that tie this installation to systemd, as text."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from nvstore.base.cluster_file import DEFAULT_PATH
from nvstore.base.config import ConfigFile
from nvstore.base.database_name import is_postgres
from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore.protocol.limits import is_label
from nvstore_client.install import nvstored

USER = "nvstore"
TARGET = "nvstore.target"
_STORAGE_TEMPLATE = "nvstore-storage@.service"
UNITS = (
    *("nvstore-attach@.service", "nvstore-nfs@.service", "nvstore-nvme@.service"),
    *("nvstore-meta.service", "nvstore-storage.service", _STORAGE_TEMPLATE),
    *("nvstore-nbd@.service", "nvstore-archive@.service", "nvstore-mirror@.service", TARGET),
)
UNIT_DIRECTORY = Path("/etc/systemd/system")
USER_FILE = Path("/etc/sysusers.d/nvstore.conf")
UDEV_RULES = Path("/etc/udev/rules.d/10-nvstore.rules")
MOUNT_HELPER = Path("/sbin/mount.nvstore")
UNMOUNT_HELPER = Path("/sbin/umount.fuse.nvstore")

_PROGRAM = re.compile(r"^(Exec\w+=\+?)(nvstored?) ", re.MULTILINE)
_MODULES = {"nvstored": nvstored.MODULE, "nvstore": "nvstore_client.cli"}
_NOTICE = "# Written by `nvstore systemd install`, which replaces it.\n"


@dataclass(frozen=True, slots=True)
class InstalledFile:
    path: Path
    text: str
    mode: int = 0o644


@dataclass(frozen=True, slots=True)
class DaemonUnit:
    name: str
    """`meta`, `storage` or `storage@NAME`."""

    @property
    def role(self) -> str:
        return self.name.partition("@")[0]

    @property
    def unit(self) -> str:
        return f"nvstore-{self.name}.service"

    @property
    def config(self) -> Path:
        return DEFAULT_PATH.with_name(f"{self.name}.toml")

    @property
    def drop_in(self) -> Path:
        return UNIT_DIRECTORY / f"{self.unit}.d" / "paths.conf"


def daemons_in(directory: Path) -> list[DaemonUnit]:
    """Return the two that any host may have, and the further ones whose configs are there."""
    further = sorted(path.stem for path in directory.glob("storage@*.toml"))
    return list(map(DaemonUnit, ["meta", "storage", *further]))


def daemons(root: Path) -> list[DaemonUnit]:
    found = daemons_in(under(root, DEFAULT_PATH).parent)
    for daemon in found[2:]:
        if not is_label(daemon.name.partition("@")[2]):
            raise InvalidArgument(
                f"no unit can be named after {quoted(daemon.config)};"
                " use letters, digits, '_', '.' and '-' after the '@'"
            )
    return found


def configured(root: Path) -> list[DaemonUnit]:
    return [daemon for daemon in daemons(root) if os.path.exists(under(root, daemon.config))]


def is_booted() -> bool:
    return Path("/run/systemd/system").is_dir()


def under(root: Path, path: Path) -> Path:
    inside = root / path.relative_to("/")
    if not inside.parent.resolve().is_relative_to(root):
        raise InvalidArgument(f"a link leads {quoted(inside)} out of the image; make it relative")
    return inside


def wanted(root: Path) -> list[InstalledFile]:
    """Return what should be installed, given the configs under `root`."""
    return [
        *(
            InstalledFile(UNIT_DIRECTORY / name, _NOTICE + _with_programs(_shipped(name)))
            for name in UNITS
        ),
        *(InstalledFile(one.drop_in, _drop_in(writable_paths(root, one))) for one in daemons(root)),
        InstalledFile(USER_FILE, _NOTICE + _shipped("nvstore.sysusers")),
        InstalledFile(UDEV_RULES, _NOTICE + _shipped("nvstore.rules")),
        InstalledFile(MOUNT_HELPER, _helper("mount"), 0o755),
        InstalledFile(UNMOUNT_HELPER, _helper("umount"), 0o755),
    ]


def writable_paths(root: Path, daemon: DaemonUnit) -> list[Path]:
    """Return the files and directories that a daemon's config has it write."""
    if not under(root, daemon.config).exists():
        return []
    config = ConfigFile(under(root, daemon.config), None)

    def place(text: str) -> Path:
        return Path(os.path.normpath(DEFAULT_PATH.parent / os.path.expanduser(text)))

    if daemon.role == "storage":
        devices = config.get_list("devices", place)
        files = [path for path in devices if not path.is_relative_to("/dev")]
        # A node's own credential is rewritten when the cluster's key changes.
        cluster = config.get("cluster", place, DEFAULT_PATH)
        return files + [cluster.parent] * _is_credential(under(root, cluster))
    paths = [] if config.get("database", is_postgres) else [config.get("database", place).parent]
    return [*paths, *filter(None, [config.get("backup_directory", place, None)])]


def _is_credential(path: Path) -> bool:
    return path.exists() and bool(ConfigFile(path, None).get("node", str, ""))


def _helper(command: str) -> str:
    program = f"{shlex.quote(sys.executable)} -P -m nvstore_client.cli.mount_helper"
    return f'#!/bin/sh\n{_NOTICE}exec {program} {command} "$@"\n'


def _shipped(name: str) -> str:
    if name == _STORAGE_TEMPLATE:
        unit = _shipped("nvstore-storage.service").replace("/storage.toml", "/storage@%i.toml")
        # Exports cannot name the instances, but stop before what these stop after.
        return unit.replace(
            "storage daemon\n", "storage daemon %i\nBefore=nvstore-storage.service\n"
        )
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
