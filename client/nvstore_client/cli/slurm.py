"""`nvstore slurm`: a scratch volume for each job that asks for one."""

import enum
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from nvstore.api.places import Place
from nvstore.base import cluster_file
from nvstore.base.errors import AccessDenied, NotFound
from nvstore.base.text import quoted
from nvstore.base.units import parse_size
from nvstore.protocol.layout import MAX_COPIES
from nvstore.protocol.limits import check_label
from nvstore_client.cli.options import Json, number_option, parsed_by, path_option, period_option
from nvstore_client.cli.output import print_json, say
from nvstore_client.cli.places import place_or_url_argument
from nvstore_client.cli.volume import Code
from nvstore_client.connection import connect_for_data
from nvstore_client.slurm import installing, users
from nvstore_client.slurm.settings import SlurmSettings

commands = typer.Typer(
    name="slurm", help="Give Slurm's jobs scratch volumes, and stage their data."
)

_SUDOERS = Path("/etc/sudoers.d/nvstore-slurm")
_KEEP_S = 30 * 86400


class JobStage(enum.StrEnum):
    SET_UP = "set-up"
    STAGE_IN = "stage-in"
    START = "start"
    PROLOG = "prolog"
    EPILOG = "epilog"
    STAGE_OUT = "stage-out"
    TEAR_DOWN = "tear-down"


@commands.command()
def install(
    directory: Annotated[str, path_option("DIR", "Where slurm.conf is.")] = "/etc/slurm",
    scratch: Annotated[
        str, path_option("DIR", "Where nodes mount the volumes.")
    ] = "/run/nvstore-jobs",
    copies: Annotated[
        int | None, number_option("Of each volume. Default: 2.", 1, MAX_COPIES)
    ] = None,
    ec: Code = None,
    max_size: Annotated[
        int,
        typer.Option(
            metavar="SIZE", parser=parsed_by(parse_size), help="For a job. 0 is no limit."
        ),
    ] = 0,
    keep: Annotated[
        float | None,
        period_option(
            "How long a volume stays if its stage-out fails. Default: 30d. 0 is for ever."
        ),
    ] = None,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Of the volumes' names.")] = "job-",
    slurm_user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: SlurmUser in slurm.conf.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the burst buffer script, the prolog and the epilog, and say what slurm.conf lacks.

    Run it on the controllers and on every node, with the same options.
    """
    if ec and copies:
        raise typer.BadParameter("give --copies or --ec, not both")
    top, mounts = (Path(os.path.abspath(path)) for path in (directory, scratch))
    if not (top / "slurm.conf").is_file():
        raise NotFound(f"there is no slurm.conf in {quoted(top)}; pass --directory")
    if os.geteuid():
        raise AccessDenied("this changes the system's files; run it as root")
    if (file := cluster_file.ClusterFile.load()).token:
        raise AccessDenied("making volumes takes the cluster key, and this file has a token")
    slurm_user = slurm_user or [*installing.configured(top, "SlurmUser"), "root"][0]
    for what, text in (("the directory", top), ("--scratch", mounts), ("the user", slurm_user)):
        installing.require_plain(what, str(text))
    if slurm_user != "root" and not shutil.which("sudo"):
        raise NotFound(
            f"Slurm runs as {slurm_user}, and needs sudo to act as a job's user; install it"
        )
    check_label("volume", f"{prefix}{(1 << 32) - 1}")
    keep_s, layout = _KEEP_S if keep is None else keep, str(ec or copies or 2)
    settings = SlurmSettings(
        cluster_file.locate(file.path), mounts, prefix, layout, max_size, keep_s
    )
    files = installing.install(top, settings, slurm_user, _SUDOERS)
    missing = installing.missing_lines(top)
    if as_json:
        print_json({"files": files, "missing": missing})
        return
    say(f"Installed {', '.join(map(str, files))}.")
    if missing:
        say("Add these lines to slurm.conf, and restart slurmctld and slurmd:")
        for line in missing:
            say(f"  {line}")
    if installing.configured(top, "Prolog") and any(line.startswith("Prolog") for line in missing):
        say("Slurm before 24.05 takes one Prolog and one Epilog, so have yours run these.")


@commands.command(hidden=True)
def hook(
    settings: Annotated[Path, typer.Option()],
    stage: JobStage,
    job: int,
    uid: Annotated[int, typer.Argument()] = 0,
    gid: Annotated[int, typer.Argument()] = 0,
) -> None:
    """What Slurm runs, as root."""
    chosen = SlurmSettings.load(settings)
    if stage in (JobStage.PROLOG, JobStage.EPILOG):
        from nvstore_client.slurm import nodes  # Only these need libfuse.

        if stage == JobStage.PROLOG:
            nodes.mount(chosen, job, uid)
        else:
            nodes.unmount(chosen, job)
        return
    from nvstore_client.slurm.controller import SlurmJob

    users.end_with_pipe(sys.stdout.fileno(), signal.SIGKILL)
    with connect_for_data(chosen.cluster) as cluster:
        own = SlurmJob(cluster, chosen, job)
        match stage:
            case JobStage.SET_UP:
                own.set_up(uid, gid, sys.stdin.buffer.read())
            case JobStage.STAGE_IN:
                own.stage_in()
            case JobStage.START:
                own.start()
            case JobStage.STAGE_OUT:
                own.stage_out()
            case JobStage.TEAR_DOWN:
                own.tear_down()


@commands.command(hidden=True)
def copy(
    source: Annotated[Any, place_or_url_argument("SOURCE")],
    destination: Annotated[Any, place_or_url_argument("DESTINATION")],
) -> None:
    """What a hook runs, as the job's user: a copy that goes to the same place when repeated."""
    from nvstore_client.cli.cp import cp
    from nvstore_client.copy.trees import Trees, stat_or_none

    users.end_with_pipe(sys.stdin.fileno(), signal.SIGTERM)
    if isinstance(source, Place) and isinstance(destination, Place):
        with Trees() as trees:
            is_directory = stat.S_ISDIR(trees.of(source).stat(source.path).st_mode)
            exists = stat_or_none(trees.of(destination), destination.path) is not None
        if is_directory and exists and not destination.path.endswith("/"):
            source /= "."
    cp([source], destination, recursive=True, update=True, merge=True)
    if isinstance(destination, Place) and destination.volume is None:
        # The other copy is about to be deleted, and `cp` syncs files but not their names.
        subprocess.run(["sync", "--file-system", "--", destination.path], check=True)
