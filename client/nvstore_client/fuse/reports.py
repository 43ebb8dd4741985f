"""How the process of a mount reports to the commands that start and end it."""

READY = b"\0ready"
"""Written to standard error, which is then closed."""
FAILED = b"\0failed"
"""Likewise, followed by an encoded Failure."""
PID_XATTR = b"system.nvstore.pid"
"""Unlisted. The kernel checks no permission for this namespace, so it answers in an outage too."""
