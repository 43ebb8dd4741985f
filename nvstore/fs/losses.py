"""Telling programs that changes were lost after their calls had returned.

No open file is left to carry such an error, and the call that gets it may be one whose result
nobody reads. So it is told three times: to the next change, the next `fsync` and the unmount.
"""

import errno
import logging

from nvstore.base.errors import Error, rebuild

log = logging.getLogger(__name__)

_TELLING = (errno.EDQUOT, errno.ENOSPC, errno.EROFS)


class UnreportedLosses:
    def __init__(self) -> None:
        self.first: Error | None = None
        self.latest: Error | None = None
        self._for_change: Error | None = None
        self._for_sync: Error | None = None

    @property
    def has_news(self) -> bool:
        return self._for_change is not None

    def note(self, cause: Error) -> None:
        message = f"changes that waited in the mount were lost: {cause}"
        log.error("%s", message)
        # A caller would take some causes for news of its own file, and carry on.
        kept = cause.errno in _TELLING
        error = rebuild(type(cause).__name__, cause.errno, message) if kept else Error(message)
        self.first = self.first or error
        self.latest = self._for_change = self._for_sync = error

    def report(self) -> None:
        error, self._for_change = self._for_change, None
        if error is not None:
            raise error.again()

    def report_to_sync(self) -> None:
        error, self._for_change, self._for_sync = self._for_sync, None, None
        if error is not None:
            raise error.again()

    def report_after(self, earlier: Error | None) -> None:
        """`earlier` was the latest when a call began to wait. All that waited have to be told."""
        if self.latest is not None and self.latest is not earlier:
            raise self.latest.again()
