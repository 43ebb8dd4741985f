"""`nvstore block`: block volumes as devices of this host, or over NBD or NVMe."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from nvstore.base import service
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import InvalidArgument
from nvstore.base.text import quoted
from nvstore.base.units import parse_size
from nvstore.fs.disk import AttachedDisk
from nvstore.fs.settings import DEFAULT_BUFFER_BYTES, Settings
from nvstore.protocol.blocks import Attachment, ListAttachments
from nvstore.protocol.limits import DEFAULT_IO_TIMEOUT_S
from nvstore_client.cli.exporting import Buffer, IoTimeout, Metrics, Volume, mount_options
from nvstore_client.cli.options import Json, parsed_by, path_argument, path_option
from nvstore_client.cli.output import format_time, print_json, print_table, report
from nvstore_client.connection import connect
from nvstore_client.fuse import attaching, slots
from nvstore_client.fuse.options import MountOptions
from nvstore_client.gateway import nvmet, supervising
from nvstore_client.gateway.attachment import GatewayAttachment
from nvstore_client.gateway.nvme import NvmeExport
from nvstore_client.nbd import listening, server

commands = typer.Typer(name="block", help="Use block volumes as devices, or over NBD or NVMe.")

_SECTOR_SIZES = (512, 1024, 2048, 4096)


def _sector_size(text: str) -> int:
    if (size_bytes := parse_size(text)) not in _SECTOR_SIZES:
        raise InvalidArgument(f"{quoted(text)} is not a sector size; use 512, 1024, 2048 or 4096")
    return size_bytes


def _listen(text: str) -> str:
    listening.parse_listen(text)
    return text


def _transport(text: str) -> str:
    if text not in nvmet.TRANSPORTS:
        raise InvalidArgument(f"{quoted(text)} is not a transport; use tcp or rdma")
    return text


def _mount_options(text: str) -> str:
    MountOptions.parse(text)
    return text


ReadOnly = Annotated[bool, typer.Option("--read-only", help="Any number of nodes can do this.")]
Force = Annotated[
    bool, typer.Option("--force", help="Take over from the writer, whose requests then fail.")
]


@commands.command()
def attach(
    volume: Volume,
    read_only: ReadOnly = False,
    force: Force = False,
    sector_size: Annotated[
        int,
        typer.Option(metavar="SIZE", parser=parsed_by(_sector_size), help="From 512 to 4096."),
    ] = 512,
    options: Annotated[
        list[str] | None,
        typer.Option(
            "--options",
            "-o",
            metavar="OPTIONS",
            parser=parsed_by(_mount_options),
            help="With commas: buffer=SIZE, io_timeout=DURATION, connect_timeout=DURATION,"
            " log=FILE.",
        ),
    ] = None,
    foreground: Annotated[
        bool, typer.Option("--foreground", "-f", help="Stay until interrupted, and then detach.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make a volume a block device of this host, and print the device."""
    _check_force(volume, read_only, force)
    words = ",".join([*(options or ()), "ro" * read_only, "force" * force])

    def announce(device: Path | None) -> None:
        facts = {"volume": volume, "device": device, "link": slots.LINKS / volume}
        report(facts, as_json, str(device))
        sys.stdout.flush()

    if foreground:
        service.log_to_stderr()
        held = GatewayAttachment(volume)
        supervising.serve(
            held, lambda: held.set_up(words, sector_size), lambda: announce(held.device)
        )
    else:
        announce(attaching.attach(None, volume, words, sector_size))


@commands.command()
def detach(
    device: Annotated[str, path_argument("DEVICE", "The device, its link, or the volume's name.")],
    as_json: Json = False,
) -> None:
    """Write out what a device holds, and remove it."""
    detached = attaching.detach(device)
    if as_json:
        print_json({"device": detached})


@commands.command("list")
def list_attachments(as_json: Json = False) -> None:
    """List the attachments and exports of all hosts."""
    with connect() as cluster:
        found = cluster.call(ListAttachments()).attachments
    if as_json:
        print_json([dataclasses.asdict(one) | {"device": _device(one)} for one in found])
        return
    rows = (
        (
            one.volume + (one.snapshot and f"@{one.snapshot}"),
            "rw" if one.writable else "ro",
            "connected" if one.connected else "disconnected",
            *(one.host, one.pid, format_time(one.since_ns), one.place),
        )
        for one in found
    )
    print_table(("volume", "mode", "state", "host", "pid", "since", "place"), rows)


@commands.command()
def export(
    volume: Volume,
    nvme: Annotated[
        str | None,
        typer.Option(
            metavar="tcp|rdma",
            parser=parsed_by(_transport),
            help="Serve NVMe over Fabrics in place of NBD, through the kernel's target.",
        ),
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOSTNQN",
            parser=parsed_by(nvmet.parse_nqn),
            help="With --nvme, let this host in. Repeat it for each.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            parser=parsed_by(_listen),
            help="Default: 127.0.0.1, with port 10809 for NBD and 4420 for NVMe."
            " NBD also takes unix:PATH, and lets in only this user and root.",
        ),
    ] = None,
    allow_user: Annotated[
        list[int] | None,
        typer.Option(
            metavar="USER",
            parser=parsed_by(listening.parse_user),
            help="Let this user in too, over loopback. A name or an id; repeat it for each.",
        ),
    ] = None,
    read_only: ReadOnly = False,
    force: Force = False,
    tls_certificates: Annotated[
        str | None,
        path_option(
            "DIR",
            "Require TLS, and a client certificate signed by DIR/ca-cert.pem."
            " DIR also holds server-cert.pem and server-key.pem.",
        ),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Let in whoever reaches the port, without TLS.")
    ] = False,
    buffer: Buffer = DEFAULT_BUFFER_BYTES,
    io_timeout: IoTimeout = DEFAULT_IO_TIMEOUT_S,
    metrics: Metrics = None,
    as_json: Json = False,
) -> None:
    """Serve a volume over NBD or NVMe, until interrupted. Prints one line once it is ready."""
    _check_force(volume, read_only, force)
    listen = listen or "127.0.0.1"
    if nvme:
        if allow_user or tls_certificates or insecure or listen.startswith("unix:"):
            raise typer.BadParameter(
                "--allow-user, --tls-certificates, --insecure and unix: are for NBD, not --nvme"
            )
        if not allow:
            raise typer.BadParameter("name each host with --allow and its /etc/nvme/hostnqn")
        words = [mount_options(buffer, io_timeout, metrics), "ro" * read_only, "force" * force]
        port = parsed_by(lambda text: nvmet.Port.parse(nvme, text))(listen)
        _export_nvme(volume, port, allow, ",".join(words), as_json)
        return
    if allow:
        raise typer.BadParameter("--allow names NVMe hosts; add --nvme tcp, or see --allow-user")
    if insecure and tls_certificates:
        raise typer.BadParameter("give --tls-certificates or --insecure, not both")
    address, anyone = listening.parse_listen(listen), insecure or bool(tls_certificates)
    if allow_user and anyone:
        raise typer.BadParameter("--allow-user goes with neither --tls-certificates nor --insecure")
    if allow_user and isinstance(address, Path):
        raise typer.BadParameter("--allow-user is for loopback; use chown or chmod on a socket")
    settings, cluster = Settings(io_timeout, buffer_bytes=buffer), ClusterFile.load(None)
    tls = listening.tls_context(Path(tls_certificates)) if tls_certificates else None
    service.log_to_stderr()
    with listening.listen(address, anyone, allow_user or ()) as listener:

        def announce(disk: AttachedDisk) -> None:
            uri = listener.uri(volume, bool(tls))
            facts = {"volume": volume, "uri": uri, "size_bytes": disk.size_bytes}
            report(facts | {"writable": disk.writable}, as_json, f"Serving {volume} at {uri}")
            sys.stdout.flush()

        export = server.NbdExport(volume, listener, tls, read_only, force, settings, metrics)
        server.run(cluster, export, announce)


def _export_nvme(
    volume: str, port: nvmet.Port, hosts: list[str], options: str, as_json: bool
) -> None:
    writable = "@" not in volume and "ro" not in MountOptions.parse(options).kernel_flags
    export = NvmeExport(volume)

    def announce() -> None:
        nqn, address = export.subsystem.nqn, str(port.address)
        facts = {"volume": volume, "transport": port.transport, "address": address, "nqn": nqn}
        more = {"serial": export.subsystem.serial, "size_bytes": export.size_bytes}
        line = f"Serving {volume} over NVMe/{port.transport.upper()} at {address} as {nqn}"
        report({**facts, **more, "writable": writable}, as_json, line)
        sys.stdout.flush()

    service.log_to_stderr()
    supervising.serve(export, lambda: export.set_up(port, hosts, options, writable), announce)


@commands.command()
def unexport(volume: Volume, as_json: Json = False) -> None:
    """Take down whatever an NVMe export has left, if all its processes were killed."""
    supervising.clear(NvmeExport(volume))
    if as_json:
        print_json({"volume": volume})


def _check_force(volume: str, read_only: bool, force: bool) -> None:
    if force and (read_only or "@" in volume):
        raise typer.BadParameter("--force takes over writing, and a reader needs no such thing")


def _device(attachment: Attachment) -> str | None:
    return attachment.place if attachment.place.startswith("/dev/loop") else None
