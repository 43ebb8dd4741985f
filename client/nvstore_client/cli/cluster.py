"""`nvstore cluster`: the identity and the configs of a cluster on real hosts."""

import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from nvstore.base.address import META_PORT, Address
from nvstore.base.cluster_file import DEFAULT_PATH
from nvstore.base.config import write_config
from nvstore.base.errors import InvalidArgument
from nvstore_client.cli.new_files import locked_directory, new_cluster_file, refuse_existing
from nvstore_client.cli.options import Json, address_option, path_argument, path_option
from nvstore_client.cli.output import print_json, say

commands = typer.Typer(name="cluster", help="Set up a cluster on real hosts.")

_SYSTEM_DATABASE = Path("/var/lib/nvstore/meta.db")


@commands.command()
def init(
    directory: Annotated[
        str | None,
        path_argument("DIR", "Where to write. Default: where the cluster file is looked for."),
    ] = None,
    meta: Annotated[
        Address | None,
        address_option(META_PORT, "Where all hosts reach this one. Default: its name, port 7420."),
    ] = None,
    listen: Annotated[
        Address | None,
        address_option(META_PORT, "Default: every interface, at the port of --meta."),
    ] = None,
    database: Annotated[
        str | None,
        path_option(
            "PATH", f"The SQLite file. Default: {_SYSTEM_DATABASE} for /etc/nvstore, else in DIR."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a new cluster.toml and meta.toml, on the metadata server's host."""
    usual = Path(os.environ.get("NVSTORE_CLUSTER") or DEFAULT_PATH)
    cluster_path = (Path(directory, DEFAULT_PATH.name) if directory else usual).absolute()
    meta_path = cluster_path.with_name("meta.toml")
    meta = meta or Address.parse(socket.gethostname(), META_PORT)
    if meta.host in ("0.0.0.0", "::") or not meta.port:
        raise InvalidArgument(f"no host can connect to {meta}; give --meta a real host and port")
    listen = listen or Address("::" if ":" in meta.host else "0.0.0.0", meta.port)
    beside = _SYSTEM_DATABASE if cluster_path == DEFAULT_PATH else meta_path.with_suffix(".db")
    database_path = Path(database or beside).absolute()

    cluster_path.parent.mkdir(parents=True, exist_ok=True)
    with locked_directory(cluster_path.parent):
        for path in (cluster_path, meta_path, database_path):
            refuse_existing(path)
        database_path.parent.mkdir(parents=True, exist_ok=True)
        keys = {"cluster": cluster_path.name, "listen": str(listen), "database": str(database_path)}
        write_config(meta_path, keys)
        cluster = new_cluster_file(meta)
        cluster.save(cluster_path)

    if as_json:
        identity = cluster.cluster_id.hex()
        print_json({"cluster_id": identity, "cluster": cluster_path, "meta_config": meta_path})
    else:
        say(f"Wrote {cluster_path}. It holds the key: copy it to each host, with mode 0600.")
        say(f"Start the metadata server with: nvstored meta --config {meta_path}")
