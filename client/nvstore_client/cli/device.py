"""`nvstore device`: the drives that hold the data."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from nvstore.base.cluster_file import locate
from nvstore.base.units import format_size
from nvstore.protocol.extents import format_device_id
from nvstore_client.cli import nvstored
from nvstore_client.cli.connection import connect
from nvstore_client.cli.options import Json, path_argument, size_option
from nvstore_client.cli.output import print_json, print_table, say

commands = typer.Typer(name="device", help="Format and list drives.")


@commands.command("format")
def format_device(
    path: Annotated[str, path_argument("PATH", "A block device, or a file.")],
    size: Annotated[int | None, size_option("Of a file that is to be created.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Erase what PATH holds.")] = False,
    as_json: Json = False,
) -> None:
    """Make a drive or a file a device of this cluster."""
    device = nvstored.format_device(Path(path), locate(), size, force)
    if as_json:
        print_json(device)
    else:
        capacity = format_size(device["capacity_bytes"])
        say(f"Formatted {device['path']} as device {device['id']}, with room for {capacity}.")


@commands.command("list")
def list_devices(as_json: Json = False) -> None:
    """List every node's devices."""
    with connect() as cluster:
        devices = sorted(cluster.devices(), key=lambda device: (device.node, device.path))
    if as_json:
        print_json([dataclasses.asdict(d) | {"id": format_device_id(d.id)} for d in devices])
        return
    print_table(
        ("id", "node", "state", "used", "capacity", "path", "problem"),
        (
            (
                format_device_id(device.id),
                device.node,
                device.state,
                format_size(device.used_bytes),
                format_size(device.capacity_bytes),
                device.path,
                device.problem,
            )
            for device in devices
        ),
    )
