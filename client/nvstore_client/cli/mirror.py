"""`nvstore mirror`: a read-only copy of a volume on another cluster."""

import itertools
import signal
import time
from dataclasses import replace
from typing import Annotated

import trio
import typer

from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Busy, Error, InvalidArgument, NotPermitted, Unavailable
from nvstore.base.tasks import first_cause
from nvstore.base.units import format_duration, format_size
from nvstore.fs.settings import Settings
from nvstore.protocol.mirrors import Base, ListMirrors, MirrorInfo, PromoteMirror, Role
from nvstore.protocol.volumes import VolumeState
from nvstore.rpc.client import Endpoint
from nvstore_client.cli.options import Json, Yes, label, name_argument, path_option, period_option
from nvstore_client.cli.output import (
    complain,
    confirm,
    format_time,
    print_json,
    print_table,
    report,
    say,
)
from nvstore_client.connection import connect
from nvstore_client.mirror import passes
from nvstore_client.mirror.transfer import PassTotals
from nvstore_client.progress import waiting

commands = typer.Typer(name="mirror", help="Keep a read-only copy of a volume on another cluster.")

Volume = Annotated[str, name_argument("volume", "VOLUME")]

_LONGEST_RETRY_S = 60.0
_SHOWN_ID_DIGITS = 8


@commands.command()
def run(
    volume: Volume,
    to: Annotated[str, path_option("CLUSTER_FILE", "The other cluster's file, or a token's.")],
    name: Annotated[
        str | None,
        typer.Option("--as", metavar="NAME", parser=label("volume"), help="Its name there."),
    ] = None,
    every: Annotated[float | None, period_option("Go on, with a pass this often.")] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Bring a volume on another cluster up to a fresh snapshot of this one.

    It creates the volume there if need be, sends only what changed, and resumes if interrupted.
    """
    if every is not None and every < 1:
        raise typer.BadParameter("passes must be at least a second apart", param_hint="'--every'")
    here, there = Endpoint(ClusterFile.load()), Endpoint(ClusterFile.load(to))
    route = passes.Route(here, volume, there, name or volume)
    for number in itertools.count():
        started, wait_s = time.monotonic(), every or 0.0
        try:
            if number:
                _make_pass(route, as_json)
            else:
                _make_first_pass(route, yes, as_json)
        except Error as error:
            may_pass = isinstance(error, Error if number else Unavailable | Busy)
            if not (every and may_pass) or isinstance(error, NotPermitted):
                raise
            complain(f"{error}; will try again")
            wait_s = min(every, _LONGEST_RETRY_S)
        if not every:
            return
        time.sleep(max(0.0, started + wait_s - time.monotonic()))


def _make_first_pass(route: passes.Route, yes: bool, as_json: bool) -> None:
    """Only this one may discard: a `--yes` is about the far volume as it is now."""
    try:
        _make_pass(route, as_json)
        return
    except passes.WouldDiscard as refusal:
        since_ns = refusal.common_ns
    lost = f"its changes since {format_time(since_ns)}" if since_ns else "all that it holds"
    confirm(f"make '{route.name}' there a mirror of '{route.volume}', and discard {lost}", yes)
    _make_pass(replace(route, agreed_ns=since_ns), as_json)


def _make_pass(route: passes.Route, as_json: bool) -> None:
    started, tally = time.monotonic(), PassTotals()
    with waiting(f"Mirroring {route.volume}"):
        shown = trio.run(_unless_signalled, route, tally)
    if isinstance(shown, int):
        signal.raise_signal(shown)
        return
    seconds = time.monotonic() - started
    result = {"snapshot": shown.name, "sent_bytes": tally.sent_bytes, "seconds": seconds}
    sent = f"sent {format_size(tally.sent_bytes)} in {format_duration(seconds)}"
    report(result, as_json, f"Mirror '{route.name}' shows {route.volume}@{shown.name}; {sent}.")
    print(end="", flush=True)


async def _unless_signalled(route: passes.Route, tally: PassTotals) -> Base | int:
    """A signal's number comes back once the leases are closed, for its usual handler."""
    outcomes: list[Base | int] = []

    async def watch(scope: trio.CancelScope) -> None:
        heeded = [
            n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN
        ]
        with trio.open_signal_receiver(*heeded or [signal.SIGTERM]) as signals:
            outcomes.append(await anext(signals))
            scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, nursery.cancel_scope)
            outcomes.append(await passes.run(route, Settings(), tally))
            nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise first_cause(group) from None
    return outcomes[0]


@commands.command("list")
def list_mirrors(as_json: Json = False) -> None:
    """List the mirrors of this cluster's volumes and those on it, each with its lag."""
    with connect() as cluster:
        mirrors = cluster.call(ListMirrors()).mirrors
    if as_json:
        print_json(mirrors)
        return
    print_table(("volume", "role", "other end", "shows", "lag", "pass"), map(_row, mirrors))


def _row(mirror: MirrorInfo) -> tuple[str, ...]:
    return (
        mirror.volume,
        mirror.role,
        f"{mirror.peer_cluster[:_SHOWN_ID_DIGITS]}/{mirror.peer_volume}",
        format_time(mirror.created_ns) if mirror.snapshot else "",
        "" if mirror.lag_s is None else format_duration(mirror.lag_s),
        "unfinished" if mirror.in_pass else "",
    )


@commands.command()
def promote(volume: Volume, yes: Yes = False) -> None:
    """Make a mirror writable, as of the snapshot that it shows. It then refuses its old source."""
    with connect() as cluster:
        cluster.volume_info(volume)
        listed = cluster.call(ListMirrors()).mirrors
        mirror = next((m for m in listed if (m.volume, m.role) == (volume, Role.MIRROR)), None)
        if mirror is None:
            raise InvalidArgument(f"volume '{volume}' is not a mirror; see 'nvstore mirror list'")
        if not mirror.snapshot:
            raise Busy(f"mirror '{volume}' has yet to finish its first pass")
        taken = format_time(mirror.created_ns)
        confirm(f"promote '{volume}' as of {taken}, and take no more from its source", yes)
        cluster.call(PromoteMirror(volume))
        with waiting(f"Promoting {volume}"):
            while cluster.volume_info(volume).state == VolumeState.RESTORING:
                time.sleep(0.02)
    say(f"Promoted '{volume}', which is now writable.")
