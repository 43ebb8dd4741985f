"""Arguments that name a place: in a volume, or on this host."""

from typing import Any

import typer

from nvstore.api.places import parse_place
from nvstore_client.cli.options import nonempty_path, parsed_by

SPELLINGS = "VOLUME[@SNAPSHOT]:/path, nvstore://VOLUME/path, or a path on this host."


def place_argument(metavar: str = "PLACE", help: str = SPELLINGS) -> Any:
    parser = parsed_by(lambda text: parse_place(nonempty_path(text)))
    return typer.Argument(metavar=metavar, parser=parser, help=help)
