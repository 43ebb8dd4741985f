"""`nvstore mount` and `umount`."""

from pathlib import Path
from typing import Annotated

import typer

from nvstore_client.cli.options import path_argument

commands = typer.Typer()

Directory = Annotated[str, path_argument("DIR", "The mount point.")]


@commands.command()
def mount(
    volume: Annotated[
        str, typer.Argument(metavar="VOLUME[@SNAPSHOT]", help="A snapshot is read-only.")
    ],
    directory: Directory,
    options: Annotated[
        list[str] | None,
        typer.Option(
            "--options",
            "-o",
            metavar="OPTIONS",
            help="With commas: ro, allow_other, subdir=PATH, buffer=SIZE, io_timeout=DURATION,"
            " connect_timeout=DURATION, local_locks, cluster=FILE, log=FILE, metrics=HOST:PORT,"
            " force (take over a block volume), and the usual flags such as noexec.",
        ),
    ] = None,
    foreground: Annotated[
        bool, typer.Option("--foreground", "-f", help="Stay until unmounted, and log to stderr.")
    ] = False,
) -> None:
    """Mount a volume, and return once it is usable."""
    from nvstore_client.fuse import mounting  # Only these two commands need libfuse.

    mounting.mount(None, volume, Path(directory), ",".join(options or ()), foreground)


@commands.command()
def umount(directory: Directory) -> None:
    """Write out what a mount holds, and unmount it."""
    from nvstore_client.fuse import mounting

    mounting.unmount(Path(directory))
