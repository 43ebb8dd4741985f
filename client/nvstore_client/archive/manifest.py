"""What an export holds, as JSON beside its files.

An export has no rename to make it appear at once, so two files say how far it is:

    UNFINISHED   is written before any other, and names those to come
    MANIFEST     is written after every other, with their digests; UNFINISHED then goes

Invariant: a place with any file of an export has one of the two, and is whole if it has MANIFEST.
Removal takes the same steps backwards. A manifest comes from outside, so all of it is checked.
"""

import json
import os
import re
import stat
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nvstore.base.errors import Corrupt, FileTooLarge, IncompatibleVersion
from nvstore.base.units import MIB, format_size
from nvstore.protocol.checkpoints import Origin
from nvstore_client.objects.entries import End, ObjectEntry, path_flaw

T = TypeVar("T")

MANIFEST = "nvstore-manifest.json"
UNFINISHED = "nvstore-unfinished.json"

_FORMAT = 1
_MAX_BYTES = 64 * MIB
_NO_DIGEST = "0" * 64
_KINDS = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}


@dataclass(frozen=True, slots=True)
class Manifest:
    name: str
    origin: Origin
    entries: list[ObjectEntry]
    """A directory comes before what it holds. The first is the checkpoint's own."""
    digests: dict[str, str] = field(default_factory=dict)

    @property
    def files(self) -> list[ObjectEntry]:
        return [entry for entry in self.entries if entry.is_file]

    def write(self, end: End, name: str) -> None:
        """Before the digests are known it has zeros for them, and so is as large as it will be."""
        origin = {key: getattr(self.origin, key) for key in Origin.__annotations__}
        head = json.dumps({"format": _FORMAT, "name": self.name, **origin})
        lines = ",\n".join(json.dumps(self._described(entry)) for entry in self.entries)
        data = f'{head[:-1]}, "entries": [\n{lines}\n]}}\n'.encode()
        if len(data) > _MAX_BYTES:
            raise FileTooLarge(
                f"the checkpoint has too many files for a manifest of {format_size(_MAX_BYTES)};"
                " copy it with 'nvstore cp -r'"
            )
        end.make_directories([])
        end.write(
            ObjectEntry(name, stat.S_IFREG | 0o644, len(data), self.origin.published_ns),
            iter([data]),
        )
        end.sync()

    def _described(self, entry: ObjectEntry) -> dict[str, object]:
        uid, gid = entry.owner or (0, 0)
        described = {"path": entry.name, "type": _KIND_NAMES[stat.S_IFMT(entry.mode)]}
        attributes = {"mode": stat.S_IMODE(entry.mode), "uid": uid, "gid": gid}
        if not entry.is_file:
            return described | attributes | ({"target": entry.target} if entry.target else {})
        digest = self.digests.get(entry.name, _NO_DIGEST)
        contents = {"size_bytes": entry.size_bytes, "sha256": digest, "mtime_ns": entry.mtime_ns}
        return described | contents | attributes


def read(end: End, name: str) -> Manifest | None:
    if not (found := end.look(name)):
        return None
    try:
        if found.size_bytes > _MAX_BYTES or not found.is_file:
            raise ValueError(f"it is no file of at most {format_size(_MAX_BYTES)}")
        document = json.loads(b"".join(end.read(found)))
        if _field(document, "format", int) == _FORMAT:
            return _decoded(document)
    except (ValueError, RecursionError) as error:
        if isinstance(error, OSError):
            raise
        raise Corrupt(f"{end.place(name)} is damaged: {error}") from None
    raise IncompatibleVersion(f"{end.place(name)} is from a later nvstore; upgrade this one")


def remove(end: End, name: str) -> None:
    end.remove([ObjectEntry(name, stat.S_IFREG)])
    end.sync()


def is_same_checkpoint(one: Origin, other: Origin) -> bool:
    return (one.published_ns, one.attempt) == (other.published_ns, other.attempt)


def _decoded(document: Any) -> Manifest:
    origin = Origin(
        published_ns=_number(document, "published_ns", 1 << 63),
        number=_number(document, "number", 1 << 63),
        attempt=_field(document, "attempt", str),
        world_size=_number(document, "world_size", 1 << 32),
        pinned=_field(document, "pinned", bool),
    )
    entries, digests = dict[str, ObjectEntry](), {}
    for described in _field(document, "entries", list):
        entry = _entry(described)
        parent = entries.get(os.path.dirname(entry.name))
        inside = parent and parent.is_directory and not path_flaw(entry.name)
        is_top = not entries and not entry.name and entry.is_directory
        if entry.name in entries or entry.name in (MANIFEST, UNFINISHED) or not (inside or is_top):
            raise ValueError(f"{entry.name[:200]!r} is no path inside the checkpoint")
        entries[entry.name] = entry
        if entry.is_file:
            digests[entry.name] = _field(described, "sha256", str)
    if not entries or not all(re.fullmatch("[0-9a-f]{64}", one) for one in digests.values()):
        raise ValueError("it lacks files or their digests")
    return Manifest(_field(document, "name", str), origin, list(entries.values()), digests)


def _entry(described: Any) -> ObjectEntry:
    name, kind = _field(described, "path", str), _KINDS.get(_field(described, "type", str))
    if kind is None:
        raise ValueError(f"{name[:200]!r} has no known type")
    mode = kind | _number(described, "mode", 0o10000)
    owner = (_number(described, "uid", (1 << 32) - 1), _number(described, "gid", (1 << 32) - 1))
    if kind == stat.S_IFREG:
        size_bytes = _number(described, "size_bytes", 1 << 63)
        mtime_ns = _number(described, "mtime_ns", 1 << 63, least=-(1 << 62))
        return ObjectEntry(name, mode, size_bytes, mtime_ns, owner=owner)
    target = _field(described, "target", str) if kind == stat.S_IFLNK else ""
    if kind == stat.S_IFLNK and (not os.fsencode(target) or "\0" in target):
        raise ValueError(f"the link {name[:200]!r} has no valid target")
    return ObjectEntry(name, mode, owner=owner, target=target)


def _field(document: Any, key: str, kind: type[T]) -> T:
    if type(document) is not dict or type(value := document.get(key)) is not kind:
        raise ValueError(f"it has no valid '{key}'")
    return value


def _number(document: Any, key: str, limit: int, least: int = 0) -> int:
    if not least <= (value := _field(document, key, int)) < limit:
        raise ValueError(f"it has no valid '{key}'")
    return value
