"""Where an export listens, and whom it lets in. NBD itself has no authentication.

| Listening on      | Who gets in                                       |
|-------------------|---------------------------------------------------|
| A Unix socket     | Whoever can open its file, which has mode 0600    |
| Loopback          | This user, root, and the users who were named     |
| Anywhere with TLS | Whoever has a certificate from the one authority  |

Anything wider takes `--insecure`.
"""

import contextlib
import ipaddress
import os
import pwd
import socket
import ssl
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from nvstore.base.address import Address
from nvstore.base.errors import (
    AccessDenied,
    AlreadyExists,
    BadConfig,
    Busy,
    Error,
    InvalidArgument,
    NotPermitted,
    Unsupported,
)
from nvstore.base.text import printable, quoted
from nvstore_client.nbd import peers
from nvstore_client.nbd.wire import DEFAULT_PORT

_UNIX = "unix:"
_MAX_PATH_BYTES = 107
_CERTIFICATE_FILES = ("ca-cert.pem", "server-cert.pem", "server-key.pem")
_REVOCATIONS_FILE = "ca-crl.pem"


@dataclass(frozen=True, slots=True)
class NbdListener:
    socket: socket.socket
    address: Address | Path
    """With the port that was chosen, if 0 was asked for."""
    uids: frozenset[int] | None = None
    """Who may connect. None leaves that to the socket's mode, to TLS, or to nothing."""

    def __str__(self) -> str:
        return f"{_UNIX if isinstance(self.address, Path) else ''}{self.address}"

    def uri(self, name: str, tls: bool) -> str:
        scheme = "nbds" if tls else "nbd"
        if isinstance(self.address, Path):
            return f"{scheme}+unix:///{name}?socket={quote(bytes(self.address))}"
        return f"{scheme}://{self.address}/{name}"


def check_peer(listener: NbdListener, connected: socket.socket) -> None:
    if listener.uids is None:
        return
    if (uid := peers.peer_uid(connected)) is None:
        raise AccessDenied("it has gone, or is no process of this host")
    if uid not in listener.uids:
        raise AccessDenied(f"it is user {uid}; pass --allow-user {uid} to let that user in")


def parse_listen(text: str) -> Address | Path:
    if not text.startswith(_UNIX):
        return Address.parse(text, DEFAULT_PORT)
    path = Path(text.removeprefix(_UNIX)).absolute()
    if text == _UNIX or len(bytes(path)) > _MAX_PATH_BYTES:
        raise InvalidArgument(f"a socket needs a path of up to {_MAX_PATH_BYTES} bytes")
    return path


def parse_user(text: str) -> int:
    if text.isascii() and text.isdecimal() and len(text) <= 10:
        return int(text)
    try:
        return pwd.getpwnam(text).pw_uid
    except (KeyError, ValueError):
        raise InvalidArgument(f"there is no user {quoted(text[:80])} on this host") from None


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
def listen(
    address: Address | Path, anyone: bool, uids: Collection[int] = ()
) -> Iterator[NbdListener]:
    """With `anyone`, TCP connections are not checked here, and may come from beyond loopback."""
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(address, Path):
                listener = _listen_unix(address, stack)
            else:
                listener = _listen_tcp(address, anyone, uids, stack)
        except Error:
            raise
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", 0) or 0
            cause = os.strerror(number) if number > 0 else getattr(error, "strerror", error)
            raise Error(f"cannot listen on {printable(str(address))}: {cause}") from None
        listener.socket.setblocking(False)
        yield listener


def _listen_tcp(
    address: Address, anyone: bool, uids: Collection[int], stack: contextlib.ExitStack
) -> NbdListener:
    family, *_, bound = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
    if not anyone and not ipaddress.ip_address(bound[0]).is_loopback:
        raise NotPermitted(
            f"anyone who can reach {address} could use the volume;"
            " pass --tls-certificates DIR, or --insecure"
        )
    listening = socket.create_server(bound, family=family, dualstack_ipv6=address.host == "::")
    stack.enter_context(listening)
    if not anyone and not peers.can_tell(listening):
        raise Unsupported(
            "this kernel does not say which user a connection comes from (it needs tcp_diag);"
            " pass --listen unix:PATH, or --insecure to let every user of this host in"
        )
    admitted = None if anyone else frozenset({0, os.geteuid(), *uids})
    return NbdListener(listening, Address(address.host, listening.getsockname()[1]), admitted)


def _listen_unix(path: Path, stack: contextlib.ExitStack) -> NbdListener:
    _clear_stale(path)
    listening = stack.enter_context(socket.socket(socket.AF_UNIX))
    os.fchmod(listening.fileno(), 0o600)  # Linux gives the file this mode.
    listening.bind(os.fspath(path))
    stack.callback(_remove_own, path, path.lstat())
    listening.listen()
    return NbdListener(listening, path)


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
