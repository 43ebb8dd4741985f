"""Where an export listens, and whom it lets in. NBD itself has no authentication."""

import contextlib
import ipaddress
import os
import socket
import ssl
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from nvstore.base.address import Address
from nvstore.base.errors import (
    AlreadyExists,
    BadConfig,
    Busy,
    Error,
    InvalidArgument,
    NotPermitted,
)
from nvstore.base.text import printable, quoted
from nvstore_client.nbd.wire import DEFAULT_PORT

_UNIX = "unix:"
_MAX_PATH_BYTES = 107
_CERTIFICATE_FILES = ("ca-cert.pem", "server-cert.pem", "server-key.pem")
_REVOCATIONS_FILE = "ca-crl.pem"


@dataclass(frozen=True, slots=True)
class Listener:
    socket: socket.socket
    address: Address | Path
    """With the port that was chosen, if 0 was asked for."""

    def __str__(self) -> str:
        return f"{_UNIX if isinstance(self.address, Path) else ''}{self.address}"

    def uri(self, name: str, tls: bool) -> str:
        scheme = "nbds" if tls else "nbd"
        if isinstance(self.address, Path):
            return f"{scheme}+unix:///{name}?socket={quote(bytes(self.address))}"
        return f"{scheme}://{self.address}/{name}"


def parse_listen(text: str) -> Address | Path:
    if not text.startswith(_UNIX):
        return Address.parse(text, DEFAULT_PORT)
    path = Path(text.removeprefix(_UNIX)).absolute()
    if text == _UNIX or len(bytes(path)) > _MAX_PATH_BYTES:
        raise InvalidArgument(f"a socket needs a path of up to {_MAX_PATH_BYTES} bytes")
    return path


def tls_context(directory: Path) -> ssl.SSLContext:
    """Admit only clients with a certificate from this authority. The names are QEMU's."""
    authority, certificate, key = (directory / name for name in _CERTIFICATE_FILES)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.CERT_REQUIRED
    context.num_tickets = 0
    try:
        context.load_verify_locations(authority)
        context.load_cert_chain(certificate, key, password=b"")
        if (revocations := directory / _REVOCATIONS_FILE).exists():
            context.load_verify_locations(revocations)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    except OSError as error:
        raise BadConfig(
            f"cannot use the certificates in {quoted(directory)}: {error.strerror};"
            f" it must hold {', '.join(_CERTIFICATE_FILES)}, the last without a password"
        ) from None
    return context


@contextlib.contextmanager
def listen(address: Address | Path, beyond_loopback: bool) -> Iterator[Listener]:
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(address, Path):
                listener = _listen_unix(address, stack)
            else:
                listener = _listen_tcp(address, beyond_loopback, stack)
        except Error:
            raise
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", 0) or 0
            cause = os.strerror(number) if number > 0 else getattr(error, "strerror", error)
            raise Error(f"cannot listen on {printable(str(address))}: {cause}") from None
        listener.socket.setblocking(False)
        yield listener


def _listen_tcp(address: Address, beyond_loopback: bool, stack: contextlib.ExitStack) -> Listener:
    family, *_, bound = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
    if not beyond_loopback and not ipaddress.ip_address(bound[0]).is_loopback:
        raise NotPermitted(
            f"anyone who can reach {address} could use the volume;"
            " pass --tls-certificates DIR, or --insecure"
        )
    listening = socket.create_server(bound, family=family, dualstack_ipv6=address.host == "::")
    stack.enter_context(listening)
    return Listener(listening, Address(address.host, listening.getsockname()[1]))


def _listen_unix(path: Path, stack: contextlib.ExitStack) -> Listener:
    _clear_stale(path)
    listening = stack.enter_context(socket.socket(socket.AF_UNIX))
    os.fchmod(listening.fileno(), 0o600)  # Linux gives the file this mode.
    listening.bind(os.fspath(path))
    stack.callback(_remove_own, path, path.lstat())
    listening.listen()
    return Listener(listening, path)


def _clear_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise AlreadyExists(f"{quoted(path)} exists and is not a socket; choose another path")
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(BlockingIOError):
        probe.setblocking(False)
        try:
            probe.connect(os.fspath(path))
        except ConnectionRefusedError:
            path.unlink()
            return
    raise Busy(f"another server listens on {quoted(path)}; stop it, or choose another path")


def _remove_own(path: Path, own: os.stat_result) -> None:
    with contextlib.suppress(OSError):
        if os.path.samestat(path.lstat(), own):
            path.unlink()
