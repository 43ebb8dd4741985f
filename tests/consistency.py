"""The checks of `nvstore fsck` on a database, which need no server. Tests end with them."""

from nvstore_daemon.meta.ops.consistency import FAULTS

_QUERIES = FAULTS | {"the deletion alarm is on": "SELECT alarm FROM cluster WHERE alarm <> ''"}


def inconsistencies(query):
    """`query` runs SQL and returns its rows."""
    found = {fault: query(f"{sql} LIMIT 3") for fault, sql in _QUERIES.items()}
    return {fault: rows for fault, rows in found.items() if rows}
