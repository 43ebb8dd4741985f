"""`nvstore bench`: how fast this host uses the cluster, through the library."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Annotated, Any

import typer

from nvstore.api.places import Place
from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore.base.units import format_duration, format_size, parse_size
from nvstore.protocol.layout import MAX_COPIES, Layout
from nvstore.protocol.limits import MAX_FILE_BYTES
from nvstore_client.bench import scratch
from nvstore_client.bench.measures import BLOCK_BYTES, MAX_SMALL_FILE_BYTES, Bench, Plan, Result
from nvstore_client.cli.options import Json, number_option, parsed_by
from nvstore_client.cli.output import print_json, print_table, say
from nvstore_client.cli.places import place_argument
from nvstore_client.progress import byte_bar

commands = typer.Typer()

_MEASURES = ("large", "random", "small", "checkpoint")

Steps = dict[Callable[[Bench], Result], int]
"""What to time, in order, and the bytes that each moves."""


def _size_option(name: str, least: int, most: int, help: str) -> Any:
    def parse(text: str) -> int:
        if not least <= (size_bytes := parse_size(text)) <= most:
            limits = f"{format_size(least)} to {format_size(most)}"
            raise InvalidArgument(f"{quoted(text)} is not from {limits}")
        return size_bytes

    return typer.Option(
        name, metavar="SIZE", parser=parsed_by(parse), help=help, show_default=False
    )


@commands.command()
def bench(
    place: Annotated[
        Place | None,
        place_argument("PLACE", "VOLUME:/path, to work in a temporary directory there."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="MEASURE,...", help=f"Of {', '.join(_MEASURES)}. Default: all."),
    ] = None,
    size: Annotated[
        int,
        _size_option(
            "--size",
            BLOCK_BYTES,
            MAX_FILE_BYTES,
            "Of the large file, and of the checkpoint. Default: 1G.",
        ),
    ] = 1 << 30,
    files: Annotated[int, number_option("How many small files.", 1, 10**6)] = 2000,
    file_size: Annotated[
        int, _size_option("--file-size", 1, MAX_SMALL_FILE_BYTES, "Of a small file. Default: 4K.")
    ] = BLOCK_BYTES,
    reads: Annotated[int, number_option("How many random reads of 4 KiB.", 1)] = 20000,
    ranks: Annotated[int, number_option("How many ranks save the checkpoint.", 1, 256)] = 8,
    copies: Annotated[
        int | None, number_option("Of the temporary volume. Default: 2.", 1, MAX_COPIES)
    ] = None,
    ec: Annotated[
        Layout | None,
        typer.Option(
            metavar="K+M",
            parser=parsed_by(Layout.parse),
            help="An erasure code, in place of copies.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure the cluster from this host.

    It works in a temporary volume or directory, checks all that it reads, and removes what it made.
    """
    plan = Plan(size, files, file_size, reads, ranks)
    chosen = _chosen(only)
    steps = _steps(plan, chosen)
    with (
        _scratch(place, copies, ec, _need(plan, steps)) as where,
        byte_bar(sum(steps.values())) as advance,
    ):
        running = Bench(where.volume, where.directory, plan, advance)
        results = [step(running) for step in steps]
    if as_json:
        records = [_as_record(result) for result in results]
        print_json({"layout": str(where.layout), **asdict(plan), "results": records})
        return
    print_table(("measure", "size", "time", "speed", "operations"), map(_as_row, results))
    say(f"Measured with {'erasure code ' * bool(where.layout.parity_shards)}{where.layout}.")


def _chosen(only: list[str] | None) -> set[str]:
    chosen = {name.strip() for names in only or _MEASURES for name in names.split(",")}
    if unknown := chosen.difference(_MEASURES):
        message = f"{quoted(min(unknown))} is not one of {', '.join(_MEASURES)}"
        raise typer.BadParameter(message, param_hint="'--only'")
    return chosen


def _steps(plan: Plan, chosen: set[str]) -> Steps:
    large, small = plan.size_bytes, plan.files * plan.file_bytes
    by_measure: dict[str, Steps] = {
        "large": {Bench.write_large: large, Bench.read_large: large},
        "random": {Bench.write_large: large, Bench.read_at_random: plan.reads * BLOCK_BYTES},
        "small": {Bench.write_small: small, Bench.read_small: small},
        "checkpoint": {Bench.save_checkpoint: large, Bench.load_checkpoint: large},
    }
    steps: Steps = {}
    for name in filter(chosen.__contains__, _MEASURES):
        steps |= by_measure[name]
    return steps


def _need(plan: Plan, steps: Steps) -> scratch.NeededSpace:
    inodes = {
        Bench.write_large: 1,
        Bench.write_small: plan.files + plan.directories,
        Bench.save_checkpoint: plan.ranks + 1,
    }
    return scratch.NeededSpace(
        steps.get(Bench.write_large, 0) + steps.get(Bench.save_checkpoint, 0),
        steps.get(Bench.write_small, 0),
        1 + sum(count for step, count in inodes.items() if step in steps),
    )


def _scratch(
    place: Place | None, copies: int | None, ec: Layout | None, need: scratch.NeededSpace
) -> AbstractContextManager[scratch.Scratch]:
    if ec and copies:
        raise typer.BadParameter("give --copies or --ec, not both")
    if place is None:
        return scratch.new_volume(ec or Layout(copies or 2), need)
    if ec or copies:
        raise typer.BadParameter(
            "PLACE has its volume's layout; leave it out, or --copies and --ec"
        )
    if place.volume is None:
        raise typer.BadParameter(f"{quoted(place.path)} is on this host; write VOLUME:/path")
    if "@" in place.volume:
        raise typer.BadParameter("a snapshot is read-only; name a volume")
    return scratch.new_directory(place.volume, place.path, need)


def _as_record(result: Result) -> dict[str, object]:
    return asdict(result) | {
        "bytes_per_s": result.size_bytes / result.seconds,
        "operations_per_s": result.operations / result.seconds,
    }


def _as_row(result: Result) -> tuple[str, ...]:
    return (
        result.measure,
        format_size(result.size_bytes),
        format_duration(result.seconds),
        f"{format_size(result.size_bytes / result.seconds)}/s",
        f"{result.operations / result.seconds:.0f}/s" if result.operations else "",
    )
