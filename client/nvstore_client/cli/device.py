"""`nvstore device`: the drives that hold the data."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import nvstore
from nvstore.base.cluster_file import ClusterFile, locate
from nvstore.base.errors import NotFound
from nvstore.base.text import quoted
from nvstore.base.units import format_size
from nvstore.protocol.extents import DeviceId, format_device_id
from nvstore.protocol.nodes import Device, DeviceMode
from nvstore_client.cli import joining, retiring
from nvstore_client.cli.options import Json, Yes, name_argument, path_argument, size_option
from nvstore_client.cli.output import confirm, counted, print_json, print_table, say
from nvstore_client.connection import connect
from nvstore_client.install import nvstored
from nvstore_client.joining.changes import Changes, require_removed
from nvstore_client.joining.node import LocalNode, own_cluster_file
from nvstore_client.progress import byte_bar, waiting

commands = typer.Typer(name="device", help="Add, list, replace, drain and remove drives.")

Id = Annotated[str, typer.Argument(metavar="ID", help="As `nvstore device list` shows it.")]
Place = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "--output",
        metavar="DIR|FILE",
        help="The node's directory, or one daemon's config. Default: that of the cluster file.",
    ),
]


@commands.command("format")
def format_device(
    path: Annotated[str, path_argument("PATH", "A block device, or a file.")],
    size: Annotated[int | None, size_option("Of a file that is to be created.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Erase what PATH holds.")] = False,
    encrypt: Annotated[
        bool, typer.Option("--encrypt", help="Keep its data under a key that no host stores.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make a drive or a file a device of this cluster."""
    device = nvstored.format_device(Path(path), locate(own_cluster_file()), size, force, encrypt)
    if as_json:
        print_json(device)
    else:
        capacity = format_size(device["capacity_bytes"])
        say(f"Formatted {device['path']} as device {device['id']}, with room for {capacity}.")


@commands.command()
def add(
    paths: Annotated[list[str], path_argument("PATH...", "Blank drives or files.")],
    encrypt: joining.Encrypt = None,
    daemons: joining.Daemons = None,
    config: Place = None,
    force: joining.Force = False,
    yes: Yes = False,
) -> None:
    """Format drives and put them into service, on the node that this runs on."""
    changes = Changes(LocalNode.find(config))
    chosen = changes.choose([Path(path) for path in paths], force, encrypt)
    joining.show_and_ask(chosen, f"for node {changes.name}", (), yes)
    with waiting("Adding"):
        added = changes.add(chosen, daemons)
    say(f"Added {counted(len(added.drives), 'drive')} to node {changes.name}.")
    if added.to_start:
        joining.say_how_to_start(added.to_start)


@commands.command()
def replace(
    old: Annotated[str, path_argument("OLD", "The id or the path of a device of this node.")],
    path: Annotated[str, path_argument("PATH", "The blank drive that takes its place.")],
    encrypt: Annotated[
        bool | None, typer.Option("--encrypt/--no-encrypt", help="Default: as the old one is.")
    ] = None,
    config: Place = None,
    force: joining.Force = False,
    yes: Yes = False,
) -> None:
    """Add a drive, then drain the old one if it works, and remove it. Run this on their node."""
    changes = Changes(LocalNode.find(config))
    device = changes.find(old, Path(path))
    chosen = changes.choose_for(device, Path(path), force, encrypt)
    what = f"device {format_device_id(device.id)}"
    also = [f"remove {what} ({device.path}, {device.state})"]
    joining.show_and_ask([chosen], f"on node {changes.name}", also, yes)
    with waiting("Adding"):
        added = changes.add([chosen], None, device)
    with byte_bar(device.used_bytes) as advance:
        emptied = changes.retire(device, advance)
    serial = f", serial number {device.serial}," * bool(device.serial)
    say(f"Replaced {what} with {chosen.path}. The old drive{serial} can be wiped or pulled.")
    for gone in emptied:
        say(f"First stop the daemon of {gone.path}, which had no other drive, and is deleted.")
    if added.to_start:
        joining.say_how_to_start(added.to_start)


@commands.command()
def assign(id: Id, node: Annotated[str, name_argument("node", "NODE")]) -> None:
    """Let a node serve a drive that was carried over from another, with its data."""
    with connect() as cluster:
        cluster.assign_device(_find(cluster, id), node)
    say(f"Node {node} may serve device {id}. Run `nvstore device add PATH` there.")


@commands.command("list")
def list_devices(as_json: Json = False) -> None:
    """List every node's devices."""
    with connect() as cluster:
        devices = sorted(cluster.devices(), key=lambda device: (device.node, device.path))
    if as_json:
        print_json([dataclasses.asdict(d) | {"id": format_device_id(d.id)} for d in devices])
        return
    headings = ("id", "node", "state", "used", "capacity", "host", "path", "serial", "model")
    more = ("encrypted", "read/write/checksum errors", "problem")
    print_table((*headings, *more), map(_row, devices))


@commands.command()
def drain(id: Id, cancel: retiring.Cancel = False, no_wait: retiring.NoWait = False) -> None:
    """Move a device's data to the others."""
    with connect() as cluster:
        device = _find(cluster, id)
        retiring.drain(cluster, f"device {format_device_id(device)}", [device], cancel, no_wait)


@commands.command()
def remove(id: Id, lost: retiring.Lost = False, yes: Yes = False, as_json: Json = False) -> None:
    """Forget a device. What it holds is rebuilt elsewhere at once."""
    with connect() as cluster:
        device = _find(cluster, id)
        act = partial(cluster.remove_device, device)
        what = f"device {format_device_id(device)}"
        retiring.remove(cluster, what, [device], act, lost, yes, as_json)


@commands.command()
def wipe(
    path: Annotated[str, path_argument("PATH", "A device that was removed.")],
    force: Annotated[
        bool, typer.Option("--force", help="Even if it is in service, damaged or foreign.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Erase a device's marks, and an encrypted one's key. Plain data is not overwritten."""
    confirm(f"wipe {path}", yes)
    if not force and (key := ClusterFile.load(own_cluster_file())).node:
        require_removed(Path(path).absolute(), key)
        force = True
    say(nvstored.run("wipe", Path(path).absolute(), *["--force"] * force).strip())


def _row(device: Device) -> tuple[object, ...]:
    mode = "" if device.mode == DeviceMode.ACTIVE else f",{device.mode}"
    return (
        format_device_id(device.id),
        device.node,
        device.state + mode,
        format_size(device.used_bytes),
        format_size(device.capacity_bytes),
        device.host,
        device.path,
        device.serial,
        device.model,
        "yes" if device.encrypted else "no",
        f"{device.read_errors}/{device.write_errors}/{device.damaged_copies}",
        device.problem,
    )


def _find(cluster: "nvstore.Cluster", spelled: str) -> DeviceId:
    for device in cluster.devices():
        if format_device_id(device.id) == spelled.strip().lower():
            return device.id
    raise NotFound(f"there is no device {quoted(spelled[:80])}; see `nvstore device list`")
