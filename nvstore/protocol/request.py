"""What every request declares: its number on the wire, its reply and the access it needs."""

import enum
import typing
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Generic, TypeVar, dataclass_transform

from nvstore.protocol.codec import record

Reply = TypeVar("Reply", covariant=True)
Declared = TypeVar("Declared", bound="type[Request[Any]]")


class Access(enum.Enum):
    GUEST = "anybody who knows the server, under TLS"
    ANY = "any holder of a key"
    READ = "a reader of the volume"
    WRITE = "a writer of the volume"
    NODE = "a storage daemon, about its own node"
    ADMIN = "an administrator"


class Effect(enum.Enum):
    NONE = "changes nothing"
    REPEATABLE = "changes something, and may safely happen twice"
    ONCE = "carries a sequence number, and its outcome is stored"


class FieldCheck(enum.Enum):
    """What the server does with a field when a token sends it. The field's type says which."""

    INODE = "must be within the token's reach, and the root stands for the token's top"
    UID = "becomes the token's user"
    GID = "becomes the token's group, unless it is one of them"


ReachableInode = Annotated[int, FieldCheck.INODE]
CallerUid = Annotated[int, FieldCheck.UID]
CallerGid = Annotated[int, FieldCheck.GID]


class Request(Generic[Reply]):
    __slots__ = ()

    CODE: ClassVar[int]
    ACCESS: ClassVar[Access]
    EFFECT: ClassVar[Effect]
    PAYLOAD_BYTES: ClassVar[int]
    SECRET: ClassVar[bool]
    """It or its reply holds secrets that are not sealed, so it travels under TLS on any cluster."""
    REPLY: ClassVar[type]

    @property
    def quiet_s(self) -> float:
        """For how long the server may hold it without a sign of life, at no cost to either end."""
        return 0.0


REQUESTS: dict[int, type[Request[Any]]] = {}


@dataclass_transform(frozen_default=True)
def request(
    code: int,
    access: Access,
    effect: Effect = Effect.NONE,
    payload_bytes: int = 0,
    secret: bool = False,
) -> Callable[[Declared], Declared]:
    """Declare a request. A code is never given to another one."""

    def declare(cls: Any) -> Any:
        assert code not in REQUESTS, f"{cls.__name__} has the code of {REQUESTS[code].__name__}"
        cls.REPLY = typing.get_args(cls.__orig_bases__[0])[0]
        cls.CODE, cls.ACCESS, cls.EFFECT, cls.PAYLOAD_BYTES = code, access, effect, payload_bytes
        cls.SECRET = secret
        REQUESTS[code] = record(cls)
        return REQUESTS[code]

    return declare


@record
class Done:
    """The reply of a request that has nothing to report."""


@record
class Failure:
    """The reply of a request that failed."""

    name: str
    errno: int
    message: str
