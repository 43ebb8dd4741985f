"""`nvstore systemd`: the units, the service user and the mount helper."""

import os
from pathlib import Path
from typing import Annotated

import typer

from nvstore.base.errors import AccessDenied, NotFound
from nvstore.base.text import printable
from nvstore_client.cli.options import Json, path_option
from nvstore_client.cli.output import print_json, report, say
from nvstore_client.install import services, units
from nvstore_client.joining.node import LocalNode

commands = typer.Typer(name="systemd", help="Run nvstore's daemons and mounts under systemd.")

Root = Annotated[str, path_option("DIR", "Work on the system image in DIR, not on this host.")]


@commands.command()
def install(
    now: Annotated[bool, typer.Option("--now", help="Start the configured daemons too.")] = False,
    root: Root = "/",
    as_json: Json = False,
) -> None:
    """Install and enable the units, the service user and the mount helper.

    Run it again after an upgrade, or after a config names a new directory or file.
    """
    top = _require_root(root)
    if now and not (top == services.HOST and units.is_booted()):
        raise typer.BadParameter("--now needs a host on which systemd runs, and no --root")
    files, configured = services.install(top, now), units.configured(top)
    if now and (storage := [one for one in configured if one.role == "storage"]):
        LocalNode(storage[0].config, has_units=True).server().await_any()

    if as_json:
        started = [daemon.name for daemon in configured] * now
        print_json({"files": [file.path for file in files], "started": started})
    elif now and configured:
        say(f"Installed the units. Running: {', '.join(one.unit for one in configured)}.")
    else:
        start = f" Start the daemons with: systemctl start {units.TARGET}" * bool(configured)
        say(f"Installed the units, the user {units.USER} and {units.MOUNT_HELPER}.{start}")


@commands.command()
def uninstall(root: Root = "/", as_json: Json = False) -> None:
    """Stop and remove the units and the mount helper. Configs, data and their user stay."""
    found = services.uninstall(_require_root(root))
    line = "Removed the units and the mount helper." if found else "Nothing was installed."
    report({"removed": found}, as_json, line)


def _require_root(root: str) -> Path:
    top = Path(root).resolve()
    if not top.is_dir():
        raise NotFound(f"there is no directory {printable(top)}; create it first")
    if not os.access(top, os.W_OK) and os.geteuid():
        raise AccessDenied("this changes the system's files; run it as root")
    return top
