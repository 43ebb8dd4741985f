"""What an operator sees of clients and rounds."""

from typing import Any

from nvstore.protocol.request import Request
from nvstore_daemon.meta.ops.once import Operation

OPERATIONS: dict[type[Request[Any]], Operation] = {}
