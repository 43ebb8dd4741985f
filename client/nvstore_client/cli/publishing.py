"""The commands that take part in a round: `checkpoint run` and `checkpoint import`."""

import os
import secrets
import stat
from pathlib import PurePosixPath
from typing import Annotated, Any

import typer

import nvstore
from nvstore.api.places import Place, find_mounts
from nvstore.base.errors import CheckpointAborted, NotADirectory, NotFound, ReadOnly, Unsupported
from nvstore.base.units import format_size
from nvstore.protocol.checkpoints import DEFAULT_ROUND_TIMEOUT_S
from nvstore.protocol.limits import MAX_WORLD_SIZE
from nvstore_client.cli.options import Json, duration_option, number_option
from nvstore_client.cli.output import complain, counted, report
from nvstore_client.cli.places import place_argument, place_or_url_argument
from nvstore_client.cli.supervisor import CommandFailed, run_in_round
from nvstore_client.copy.engine import Copier
from nvstore_client.copy.trees import LocalTree

Target = Annotated[Place, place_argument(help="The name that the checkpoint will have.")]
Keep = Annotated[int, number_option("Then delete all but the newest N of its series. 0 keeps all.")]
KeepEvery = Annotated[int, number_option("Spare every Nth checkpoint from --keep.")]
KeepMatching = Annotated[
    str | None,
    typer.Option(
        metavar="GLOB",
        help="The series that --keep counts. Default: names that differ only in their numbers.",
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a checkpoint of that name, once this is whole.")
]

_IMPORT_TIMEOUT_S = 7 * 86400.0


def run(
    place: Target,
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="This rank's work, after a --.")
    ],
    rank: Annotated[
        int | None, number_option("Default: from torchrun, Slurm or MPI.", 0, MAX_WORLD_SIZE - 1)
    ] = None,
    world_size: Annotated[
        int | None, number_option("Default: from torchrun, Slurm or MPI.", 1, MAX_WORLD_SIZE)
    ] = None,
    attempt: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="The same on all ranks, and new at each start of the job."
            " Default: $NVSTORE_ATTEMPT, or from torchrun, Slurm or MPI.",
        ),
    ] = None,
    timeout: Annotated[
        float, duration_option("Abort if a rank has not voted by then.")
    ] = DEFAULT_ROUND_TIMEOUT_S,
    keep: Keep = 0,
    keep_every: KeepEvery = 0,
    keep_matching: KeepMatching = None,
    overwrite: Overwrite = False,
) -> None:
    """Run COMMAND as one rank of a checkpoint.

    COMMAND writes into $NVSTORE_CHECKPOINT_DIR, and is told $NVSTORE_RANK and
    $NVSTORE_WORLD_SIZE. Exits 0 only if the checkpoint was published.
    """
    round = nvstore.checkpoint(
        _mounted_path(place),
        rank=rank,
        world_size=world_size,
        attempt=attempt,
        timeout=timeout,
        keep=keep,
        keep_every=keep_every,
        keep_matching=keep_matching,
        overwrite=overwrite,
    )
    try:
        with round:
            environment = os.environ | {
                "NVSTORE_CHECKPOINT_DIR": str(round.dir),
                "NVSTORE_RANK": str(round.rank),
                "NVSTORE_WORLD_SIZE": str(round.world_size),
            }
            run_in_round(command, environment, round)
    except CommandFailed as error:
        raise CheckpointAborted(f"{place} was not published: rank {round.rank}: {error}") from None


def _mounted_path(place: Place) -> str:
    if place.volume is None:
        return place.path
    if "@" in place.volume:
        raise ReadOnly(f"{place.volume} is a snapshot, which cannot change; name a volume")
    path = PurePosixPath(os.path.normpath(place.path))
    directories = {
        os.path.join(mount.directory, path.relative_to(mount.root))
        for mount in find_mounts()
        if mount.volume == place.volume
        and not mount.read_only
        and PurePosixPath(mount.root) in path.parents
    }
    if not directories:
        raise NotFound(
            f"COMMAND needs a writable mount that shows {place}, and this host has none;"
            f" run 'nvstore mount {place.volume} DIR'"
        )
    return min(directories)


def import_directory(
    source: Annotated[Any, place_or_url_argument("SOURCE", "An export, or a directory or prefix.")],
    place: Target,
    keep: Keep = 0,
    keep_every: KeepEvery = 0,
    keep_matching: KeepMatching = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Copy a directory or a prefix, and publish it as a checkpoint.

    An export is checked against its manifest, and refused if it is unfinished, short or altered.
    """
    from nvstore_client.archive import importing
    from nvstore_client.objects.ends import Ends
    from nvstore_client.objects.folders import Folder

    not_kept = {}
    with Ends() as trees:
        is_place = isinstance(source, Place)
        if is_place and not stat.S_ISDIR(trees.of(source).stat(source.path).st_mode):
            raise NotADirectory(f"{source} is not a directory; give the one that holds the files")
        found = importing.examine(trees.open(source))
        begin = trees.volume(place.volume).checkpoint if place.volume else nvstore.checkpoint
        with begin(
            place.path,
            rank=0,
            world_size=1,
            attempt=f"import-{secrets.token_hex(4)}",
            timeout=_IMPORT_TIMEOUT_S,
            keep=keep,
            keep_every=keep_every,
            keep_matching=keep_matching,
            overwrite=overwrite,
        ) as round:
            # Writing through the round itself puts the bytes on its record.
            tree, top = (
                (round, ".") if isinstance(round, nvstore.Checkpoint) else (LocalTree(), round.dir)
            )
            if is_place and not found.manifest:
                copy = _copy_directory(Copier(trees, tree), source, str(top))
                files, size_bytes = copy.file_count, copy.copied_bytes
                not_kept = copy.attributes.not_kept
            else:
                totals = found.copy_to(Folder(tree, place, trees.workers, str(top)))
                files, size_bytes = totals.files, totals.size_bytes
    for what, places in not_kept.items():
        complain(f"could not keep {what} of {counted(len(places), 'file')}, such as {places[0]}")
    report(
        {"path": str(place), "files": files, "size_bytes": size_bytes},
        as_json,
        f"Published {place}: {counted(files, 'file')}, {format_size(size_bytes)}.",
    )


def _copy_directory(copy: Copier, source: Place, top: str) -> Copier:
    copy.add(source, Place(None, top))
    if copy.special_files:
        raise Unsupported(f"{copy.special_files[0]} is a special file; move it away first")
    copy.run()
    return copy
