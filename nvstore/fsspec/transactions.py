"""Transactions that belong to whoever began them, and not to an instance of the file system.

fsspec keeps a transaction in the instance. That is too wide, since threads share instances and a
failure drops their files too. It is also too narrow, since pandas makes an instance of its own.
Here it is kept in the context of the thread or task, and covers every instance for its cluster.
"""

import os
import threading
from collections import deque
from contextvars import ContextVar
from typing import Any

import fsspec.transaction

from nvstore.api.draft import Draft
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Busy, InvalidArgument
from nvstore.base.text import quoted
from nvstore.fsspec.callers import threads_served_by_arrow

_begun: ContextVar[tuple["DraftTransaction", ...]] = ContextVar("nvstore transactions", default=())
"""A task that inherits these may outlive them, so only those in `_open` count."""
_open: dict["DraftTransaction", int] = {}
"""With the thread that began each."""
os.register_at_fork(after_in_child=_open.clear)  # A child's files would never be committed.


def current(fs: Any) -> "DraftTransaction | None":
    """Return the transaction that a file opened here and now belongs to."""
    if not _open:
        return None
    threads, cluster = dict(_open), fs.cluster_file()
    candidates = [one for one in reversed(threads) if one.cluster == cluster]
    if own := next((one for one in reversed(_begun.get()) if one in candidates), None):
        return own
    served = threads_served_by_arrow(fs)
    found = next((one for one in candidates if threads[one] in served), None)
    if found and len(served) > 1:
        raise Busy(
            "several threads write data sets through one file system, and one is in a"
            " transaction; give each its own, with skip_instance_cache=True"
        )
    return found


class DraftTransaction(fsspec.transaction.Transaction):
    """A `with` inside another gives its files to the outer one, or drops only its own."""

    files: deque[Draft]
    cluster: ClusterFile

    def __init__(self, fs: Any, outer: "DraftTransaction | None" = None) -> None:
        super().__init__(fs)
        self._outer = outer
        self._entered = False

    def __enter__(self) -> "DraftTransaction":
        if self._entered:
            return DraftTransaction(self.fs, self).__enter__()
        if self not in _open:
            self.start()
        self._entered = True
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        ending = next((one for one in _begun.get() if one._outer is self and one._entered), self)
        ending._entered = False
        ending.complete(commit=kind is None)

    def start(self) -> None:
        if self._entered:
            return
        self._discard()  # What a start that was never completed has left.
        self.cluster = self.fs.cluster_file()
        _begun.set((*(one for one in _begun.get() if one in _open and one is not self), self))
        _open[self] = threading.get_ident()

    def complete(self, commit: bool = True) -> None:
        try:
            if _open.pop(self, None) is None or not commit:
                return
            if self._outer is not None and self._outer in _open:
                self._outer.files.extend(self.files)
                self.files.clear()
            else:
                self._commit()
        finally:
            self._discard()

    def _commit(self) -> None:
        # One that is not pending has failed, and the program has seen that and gone on.
        pending = [file for file in self.files if file.pending]
        for file in pending:
            if not file.closed:  # A buffer above it may hold its last bytes.
                raise InvalidArgument(
                    f"{quoted(file.name)} is still open at the end of the transaction,"
                    " so no file was written; close it first"
                )
        for file in pending:
            file.commit()

    def _discard(self) -> None:
        while self.files:
            self.files.pop().discard()
