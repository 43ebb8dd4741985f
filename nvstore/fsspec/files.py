"""The file objects that fsspec hands out, beside the library's own."""

import contextlib
import io
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from typing import Any, cast

from fsspec import AbstractFileSystem
from fsspec.compression import compr

from nvstore.api.draft import Draft
from nvstore.api.file import File
from nvstore.api.tree import Tree
from nvstore.base.text import quoted
from nvstore.base.units import KIB
from nvstore.fsspec.callers import is_closing_after_failure

log = logging.getLogger(__name__)

_READ_BUFFER_BYTES = 64 * KIB


class LineReader(io.BufferedReader):
    """The buffer is for lines and other tiny reads. The library reads ahead by itself."""

    def __init__(self, fs: AbstractFileSystem, path: str, file: File) -> None:
        super().__init__(file, _READ_BUFFER_BYTES)
        self.fs = fs
        self.path = path
        self._file = file

    @property
    def size(self) -> int:
        return self._file.stat().st_size

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _reopen, (self.fs, self.path, self.tell())

    def __del__(self) -> None:
        """Leave it to the File, whose finalizer does not wait as `close` does."""


class DraftWriter(Draft):
    """A draft that is dropped also when a library closes it because of an exception."""

    def __init__(self, tree: Tree, path: str, mode: str, autocommit: bool) -> None:
        super().__init__(tree, path, mode, autocommit)
        self._handled_at_open = sys.exception()

    def close(self) -> None:
        if not self.closed and is_closing_after_failure(self._handled_at_open):
            log.warning("dropping %s, whose writing ended in an exception", quoted(self.name))
            self.discard()
        self._handled_at_open = None
        super().close()


class TextWriter(io.TextIOWrapper):
    """The inherited `__exit__` and finalizer would close the draft, and so publish it."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            self.close()
        else:
            cast(io.IOBase, self.buffer).__exit__(kind, error, traceback)

    def __del__(self) -> None:
        pass


class Compressing(io.BufferedIOBase):
    """Most codecs leave the file beneath them open, and a draft that is never closed is lost."""

    def __init__(self, file: Draft | File, codec: str) -> None:
        self._file = file
        self._stream = compr[codec](file, mode="w")

    @property
    def closed(self) -> bool:
        return self._file.closed

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._stream.tell())

    def write(self, buffer: Any) -> int:
        return int(self._stream.write(buffer))

    def close(self) -> None:
        if not self.closed:
            with self._file:
                self._stream.close()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # What was appended cannot be taken back, and without its trailer would spoil the file.
        if error is not None and isinstance(self._file, Draft):
            self._file.discard()
            with contextlib.suppress(ValueError):  # It would write its trailer when collected.
                self._stream.close()
        self.close()

    def __del__(self) -> None:
        """Only `close` may publish the file."""


@contextlib.contextmanager
def replacing_local(path: str) -> Iterator[str]:
    """Yield the path to write. A link, a pipe or a device is written through, and not replaced."""
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        yield path
        return
    directory = os.path.dirname(os.path.abspath(path))
    draft = os.path.join(directory, f".nvstore-get-{secrets.token_hex(8)}")
    try:
        if os.path.exists(path):
            os.close(os.open(draft, os.O_CREAT | os.O_EXCL, 0o600))  # As private as it may be.
        yield draft
        if os.path.exists(path):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def _reopen(fs: AbstractFileSystem, path: str, position: int) -> LineReader:
    file: LineReader = fs.open(path)
    file.seek(position)
    return file
