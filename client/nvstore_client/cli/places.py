"""Arguments that name a place: in a volume, or on this host."""

from typing import Any

import typer

from nvstore.api.places import parse_place
from nvstore_client.cli.options import parsed_by

SPELLINGS = "VOLUME[@SNAPSHOT]:/path, nvstore://VOLUME/path, or a path on this host."


def place_argument(metavar: str = "PLACE", help: str = SPELLINGS) -> Any:
    return typer.Argument(metavar=metavar, parser=parsed_by(parse_place), help=help)
