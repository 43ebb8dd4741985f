"""`nvstore node invite` and `node join`, and what they share with `device add` and `replace`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from nvstore.base.address import STORAGE_PORT, Address
from nvstore.base.units import format_size
from nvstore_client.cli.options import (
    Yes,
    address_option,
    duration_option,
    label,
    number_option,
    path_argument,
    path_option,
)
from nvstore_client.cli.output import confirm, counted, format_time, print_table, say
from nvstore_client.connection import connect
from nvstore_client.joining.configs import Config
from nvstore_client.joining.drives import Action, DrivePlan
from nvstore_client.joining.join import HostJoin, Options
from nvstore_client.progress import waiting

Force = Annotated[bool, typer.Option("--force", help="Erase a named drive that is not blank.")]
Daemons = Annotated[
    int | None, number_option("The most daemons to run here. Default: one for each core.", least=1)
]
Encrypt = Annotated[
    bool | None,
    typer.Option(
        "--encrypt/--no-encrypt",
        help="Encrypt all data on the drives. Default: only if the node has an encrypted one.",
    ),
]


def invite(
    output: Annotated[str, path_option("FILE", "Where to write it. It is a secret.")],
    uses: Annotated[int, number_option("How many hosts may join with it.", least=1)] = 1,
    expires: Annotated[float | None, duration_option("Default: 1h.")] = None,
    node: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            parser=label("node"),
            help="Only for this node, which may exist: it then gets a new credential.",
        ),
    ] = None,
) -> None:
    """Write an invitation, with which a host becomes a storage node."""
    lasts_s = 3600 if expires is None else expires
    with connect() as cluster:
        made = cluster.invite(output, uses=uses, expires=lasts_s, node=node or "")
    who = f"node {node}" if node else counted(made.uses, "host")
    say(f"Wrote {output}, which admits {who} until {format_time(made.expires_ns)}.")
    say(
        f"Copy it there, and run: nvstore node join {Path(output).name}"
        + " --all-blank" * (not node)
    )


def join(
    invitation: Annotated[str, path_argument("FILE", "From `nvstore node invite`.")],
    more: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    device: Annotated[
        list[str] | None, path_option("PATH...", "Blank drives or files, one or more.")
    ] = None,
    all_blank: Annotated[
        bool, typer.Option("--all-blank", help="Every local drive that is blank and not in use.")
    ] = False,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", parser=label("node"), help="Default: the host's."),
    ] = None,
    rack: Annotated[
        str | None,
        typer.Option(metavar="NAME", parser=label("rack"), help="Copies go to different racks."),
    ] = None,
    encrypt: Encrypt = None,
    listen: Annotated[
        Address | None,
        address_option(
            STORAGE_PORT, "Default: every interface, port 7421. Each further daemon adds 10."
        ),
    ] = None,
    advertise: Annotated[
        list[Address] | None,
        address_option(0, "Where clients connect. Default: the address that reaches the server."),
    ] = None,
    daemons: Daemons = None,
    output: Annotated[
        str | None, path_option("DIR", "Write the configs there, and install and start nothing.")
    ] = None,
    force: Force = False,
    yes: Yes = False,
) -> None:
    """Make this host a storage node: format its drives, configure its daemons and start them.

    It is safe to run again. A drive that the node has already is never formatted.
    """
    if more and not (device and all(more)):
        raise typer.BadParameter("give one invitation, and the drives after --device")
    if all_blank and (device or force):
        raise typer.BadParameter("--all-blank goes with neither --device nor --force")
    options = Options(
        devices=[Path(path) for path in (*(device or ()), *(more or ()))],
        all_blank=all_blank,
        force=force,
        encrypt=encrypt,
        name=name,
        rack=rack,
        listen=listen,
        advertise=tuple(advertise or ()),
        daemons=daemons,
        output=Path(output) if output else None,
    )
    joiner = HostJoin(Path(invitation), options)
    also = ["restart the daemons"] * joiner.may_restart
    show_and_ask(joiner.drives, f"for node {joiner.name}", also, yes)
    with waiting("Joining"):
        configs = joiner.run()
    drives = counted(sum(len(config.devices) for config in configs), "drive")
    say(f"Node {joiner.name} has joined, with {drives} and {counted(len(configs), 'daemon')}.")
    if output:
        say_how_to_start(configs, "Restart" if joiner.moved else "Start")
    for old_key in {config.cluster for config in joiner.moved} - {configs[0].cluster}:
        say(f"Its daemons no longer need {old_key}. Delete that, unless something else here does.")


def show_and_ask(drives: Sequence[DrivePlan], purpose: str, also: Sequence[str], yes: bool) -> None:
    if drives:
        print_table(("path", "size", "model", "serial", "action"), map(_row, drives))
    acts = []
    for verb, action in (("format", Action.FORMAT), ("erase", Action.ERASE)):
        if number := sum(drive.action is action for drive in drives):
            acts.append(f"{verb} {counted(number, 'drive')}")
    if acts or also:
        confirm(f"{' and '.join([*acts, *also])} {purpose}", yes)


def say_how_to_start(configs: Sequence[Config], verb: str = "Start") -> None:
    say(f"{verb} {'each of these' if len(configs) > 1 else 'this'}:")
    for config in configs:
        say(f"nvstored storage --config {shlex.quote(str(config.path))}")


def _row(drive: DrivePlan) -> tuple[object, ...]:
    encrypted = ", encrypted" * drive.encrypted
    action = {
        Action.FORMAT: f"format{encrypted}",
        Action.ERASE: f"ERASE {drive.reason}, and format{encrypted}",
        Action.KEEP: f"serve with its data{encrypted}",
        Action.NONE: "none: it is this node's already",
        Action.SKIP: f"skip: {drive.reason}",
    }[drive.action]
    size = format_size(drive.size_bytes) if drive.size_bytes else ""
    return drive.path, size, drive.model, drive.serial, action
