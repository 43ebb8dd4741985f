"""Arguments that name a place: in a volume, or on this host."""

import os
from typing import Any

import typer

from nvstore.api.places import Place, parse_place
from nvstore.base.errors import InvalidArgument
from nvstore_client.cli.options import parsed_by

SPELLINGS = "VOLUME[@SNAPSHOT]:/path, nvstore://VOLUME/path, or a path on this host."


def place_argument(metavar: str = "PLACE", help: str = SPELLINGS) -> Any:
    return typer.Argument(metavar=metavar, parser=parsed_by(_parse), help=help)


def _parse(text: str) -> Place:
    place = parse_place(text)
    volume, colon, path = text.partition(":")
    # Else `cp file train:data` would quietly make a local file of that name.
    if place.volume is None and colon and "/" not in volume and not os.path.lexists(text):
        raise InvalidArgument(f"write {volume}:/{path} for a volume, or ./{text} for this host")
    return place
