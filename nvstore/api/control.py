"""The client's end of a mount's control file."""

import errno
import fcntl
import os
import select
import weakref
from typing import Any, Self, TypeVar

from nvstore.api.finalizers import finalizer
from nvstore.api.places import find_mounts
from nvstore.base.errors import Error, InvalidArgument, from_os_error, rebuild
from nvstore.base.text import quoted
from nvstore.protocol import codec, frames
from nvstore.protocol.control import REQUEST_BYTES, SUBMIT
from nvstore.protocol.limits import CONTROL_NAME
from nvstore.protocol.request import Failure, Request

R = TypeVar("R")

# A rank lives for as long as its control file is open, so a forked child must not keep it.
_OPEN: "weakref.WeakSet[ControlFile]" = weakref.WeakSet()


def _close_inherited() -> None:
    for control in list(_OPEN):
        control.close()


os.register_at_fork(after_in_child=_close_inherited)


def require_mounted(path: bytes) -> None:
    """Raise unless the path, or the nearest of its parents that exists, is in a mount."""
    existing = os.path.abspath(path)
    while True:
        try:
            device = os.stat(existing).st_dev
            break
        except FileNotFoundError:
            existing = os.path.dirname(existing)
        except OSError as error:
            raise from_os_error(error, path) from None
    if f"{os.major(device)}:{os.minor(device)}" not in {mount.device for mount in find_mounts()}:
        raise InvalidArgument(
            f"{quoted(path)} is not in an nvstore mount; mount the volume, or use VOLUME:/path"
        )


def is_mounted(path: bytes) -> bool:
    try:
        require_mounted(path)
    except InvalidArgument:
        return False
    return True


class ControlFile:
    def __init__(self, directory: bytes, writable: bool) -> None:
        self._descriptor = -1
        self._directory = directory
        require_mounted(directory)
        flags = os.O_RDWR if writable else os.O_RDONLY
        try:
            self._descriptor = os.open(os.path.join(directory, CONTROL_NAME), flags)
        except OSError as error:
            raise from_os_error(error, directory) from None
        _OPEN.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @finalizer
    def __del__(self) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._descriptor < 0

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            try:
                os.close(descriptor)
            except OSError as error:
                if error.errno != errno.ENOTCONN:  # The mount has died, which callers have heard.
                    raise

    def call(self, request: Request[R]) -> R:
        self.send(request)
        reply: R = self.receive(request.REPLY)
        return reply

    def send(self, request: Request[Any]) -> None:
        frame = frames.pack_frame(
            frames.FrameKind.REQUEST, 0, codec.encode(request), code=request.CODE
        )
        if len(frame) > REQUEST_BYTES:
            raise InvalidArgument("a checkpoint's name or attempt is too long")
        try:
            fcntl.ioctl(self._descriptor, SUBMIT, bytearray(frame.ljust(REQUEST_BYTES, b"\0")))
        except OSError as error:
            raise from_os_error(error, self._directory) from None

    def is_ready(self, timeout_s: float | None = 0) -> bool:
        waiting = select.poll()
        waiting.register(self._descriptor, select.POLLIN)
        return bool(waiting.poll(None if timeout_s is None else timeout_s * 1000))

    def receive(self, kind: type[R]) -> R:
        self.is_ready(None)
        header = frames.unpack_header(self._read(frames.HEADER_BYTES))
        body = self._read(header.body_bytes)
        if header.kind == frames.FrameKind.FAILURE:
            failure = codec.decode(Failure, body)
            raise rebuild(failure.name, failure.errno, failure.message)
        return codec.decode(kind, body)

    def _read(self, size_bytes: int) -> bytes:
        data = b""
        while len(data) < size_bytes:
            try:
                chunk = os.read(self._descriptor, size_bytes - len(data))
            except OSError as error:
                raise from_os_error(error, self._directory) from None
            if not chunk:
                raise Error(f"the mount at {quoted(self._directory)} cut its answer short")
            data += chunk
        return data
