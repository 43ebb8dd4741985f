"""What a token's holder may ask, checked in the request's own transaction.

Its client may have been changed, so nothing in a request is believed: not an inode, nor an owner.
A field's type says whether it is one (`protocol.request.FieldCheck`). A request that has no rule
here is refused.
"""

import functools
import stat
import typing
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nvstore.base.errors import AccessDenied, InvalidArgument, NotPermitted, ReadOnly
from nvstore.protocol import blocks, checkpoints, files, leases, locks, nodes, tenants, volumes
from nvstore.protocol.coordinated import AbortAsRank, DrawBorrowed, GetBorrowedMap, RecordRanks
from nvstore.protocol.delegation import ApplyChanges, Delegate, GiveBack
from nvstore.protocol.files import NOW_NS, Attr
from nvstore.protocol.indexes import GetIndex
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.merging import Merge
from nvstore.protocol.mirrors import CHANGING, GetPage, ListBases, ListMirrors
from nvstore.protocol.packs import WriteMany
from nvstore.protocol.removal import RemoveTree
from nvstore.protocol.request import FieldCheck, Request
from nvstore.protocol.runs import CommitStored, CreateStored, ShareRanges
from nvstore.protocol.sections import MapSections
from nvstore.protocol.tables import ListFiles, LocateMany
from nvstore_daemon.meta.db import entries, holds, inodes, modes, reach
from nvstore_daemon.meta.db.modes import READ, SEARCH, WRITE
from nvstore_daemon.meta.db.tokens import Token
from nvstore_daemon.meta.db.transaction import Transaction

Rule = Callable[[Transaction, Any], object]

_SET_IDS = stat.S_ISUID | stat.S_ISGID
_MAX_DEPTH = 2048
_MAX_OPENED = 8192


def authorize(tx: Transaction, token: Token, request: Any) -> Request[Any]:
    """Raise, or return the request as it is to be carried out."""
    kind: type = type(request)
    rule = RULES.get(kind)
    if rule is None:
        raise AccessDenied("a token cannot make this request")
    changes: dict[str, object] = {}
    for name, check in checked_fields(kind):
        given = getattr(request, name)
        if check is FieldCheck.INODE:
            if given == ROOT_INODE:
                changes[name] = token.root
            elif not (_is_whole(token) or _is_within_reach(tx, token, inodes.require(tx, given))):
                raise AccessDenied("the token does not reach this file")
        elif token.uid > 0 and check is FieldCheck.UID:
            changes[name] = token.uid
        elif token.uid > 0 and given not in token.groups:
            changes[name] = token.groups[0]
    request = replace(request, **changes) if changes else request
    amended = rule(tx, request)
    result: Request[Any] = amended if isinstance(amended, Request) else request
    return result


@functools.cache
def checked_fields(kind: type) -> tuple[tuple[str, FieldCheck], ...]:
    hints = typing.get_type_hints(kind, include_extras=True).items()
    return tuple(
        (name, check) for name, hint in hints for check in getattr(hint, "__metadata__", ())
    )


def _is_within_reach(tx: Transaction, token: Token, attr: Attr) -> bool:
    """Whether it is an open file, or a path that the user may walk leads to it from the top."""
    # Not an open directory: if that were moved out, `..` would lead to all the rest.
    if attr.inode == token.root or (attr.is_file and holds.by_caller(tx, attr.inode)):
        return True
    if attr.is_directory or not attr.links:
        return _is_walkable(tx, token, attr.parent)
    return any(_is_walkable(tx, token, parent) for parent in reach.parents_of(tx, attr.inode))


def _is_walkable(tx: Transaction, token: Token, directory: int) -> bool:
    known, passed = tx.walkable, list[int]()
    while directory not in known:
        here = inodes.find(tx, directory) if len(passed) < _MAX_DEPTH else None
        if here is None or not modes.allow(tx, here, SEARCH):
            known[directory] = False
        elif directory in (token.root, ROOT_INODE):
            known[directory] = directory == token.root
        else:
            passed.append(directory)
            directory = here.parent
    known.update(dict.fromkeys(passed, known[directory]))
    return known[directory]


def _is_whole(token: Token) -> bool:
    return token.root == ROOT_INODE and token.uid <= 0


def _token(tx: Transaction) -> Token:
    assert tx.token is not None
    return tx.token


def _anyone(tx: Transaction, request: object) -> None:
    """It acts only on the caller's own lease, or checks as it goes."""


def _needs(field: str, wanted: int) -> Rule:
    return lambda tx, r: modes.require(tx, inodes.require(tx, getattr(r, field)), wanted)


def _own_volume(tx: Transaction, name: str) -> None:
    if name and name != reach.volume_name(tx.db, _token(tx).volume):
        raise AccessDenied("the token is for another volume")


def _open_lease(tx: Transaction, request: leases.OpenLease) -> leases.OpenLease:
    if request.volume_id not in (0, _token(tx).volume):
        raise AccessDenied("the token is for another volume")
    if not request.volume_id:
        _own_volume(tx, request.volume)
    return replace(request, volume_id=_token(tx).volume) if request.volume else request


def _by_name(field: str) -> Rule:
    def check(tx: Transaction, request: object) -> None:
        _own_volume(tx, getattr(request, field))
        # A deleted volume keeps its tokens, and a new one may have its name.
        if reach.is_deleted(tx.db, _token(tx).volume):
            raise AccessDenied("the token's volume has been deleted")

    return check


def _create_snapshot(tx: Transaction, request: volumes.CreateSnapshot) -> None:
    _by_name("volume")(tx, request)
    if not _is_whole(_token(tx)):
        raise AccessDenied("a snapshot takes a token for the whole volume, with no user")


def _mirroring(tx: Transaction, request: object) -> None:
    if not _is_whole(_token(tx)):
        raise AccessDenied("a mirror takes a token for the whole volume, with no user")


def _update_lease(tx: Transaction, request: leases.UpdateLease) -> leases.UpdateLease:
    if len(request.opened) + len(request.closed) > _MAX_OPENED:
        raise InvalidArgument(f"a report names up to {_MAX_OPENED} files")
    if not request.opened or _is_whole(token := _token(tx)):
        return request
    found = inodes.find_many(tx, list(request.opened)).values()
    return replace(request, opened=tuple(a.inode for a in found if _is_within_reach(tx, token, a)))


def _report_damage(tx: Transaction, request: nodes.ReportDamage) -> None:
    if not reach.uses_copy(tx.db, _token(tx).volume, request.key):
        raise AccessDenied("the token's volume has no such copy")


def _attach(tx: Transaction, request: blocks.Attach) -> None:
    if request.writable and _token(tx).read_only:
        raise ReadOnly("the token is read-only; pass --read-only")


def _create(tx: Transaction, request: files.Create) -> Request[Any]:
    directory = inodes.require(tx, request.parent)
    modes.require(tx, directory, WRITE | SEARCH)
    kind = stat.S_IFMT(request.mode)
    is_device = kind == stat.S_IFBLK or (kind == stat.S_IFCHR and request.rdev)  # 0 is a whiteout.
    if modes.is_bound(tx) and is_device:
        raise NotPermitted("only root can make a device")
    return replace(request, mode=modes.allowed_for_new(tx, directory, request.mode))


def _may_change_name(tx: Transaction, parent: int, name: bytes) -> Attr | None:
    directory = inodes.require_directory(tx, parent)
    modes.require(tx, directory, WRITE | SEARCH)
    if found := entries.find(tx, parent, name):
        modes.require_removable(tx, directory, found)
    return found


def _link(tx: Transaction, request: files.Link) -> None:
    _may_change_name(tx, request.parent, request.name)
    attr = inodes.require(tx, request.inode)
    harmless = attr.is_file and not attr.mode & _SET_IDS and modes.allow(tx, attr, READ | WRITE)
    if not (harmless or modes.owns(tx, attr)):
        raise NotPermitted("a hard link takes owning the file, or reading and writing it")


def _rename(tx: Transaction, request: files.Rename) -> None:
    moved = _may_change_name(tx, request.parent, request.name)
    other = _may_change_name(tx, request.new_parent, request.new_name)
    for attr in (moved, other if request.exchange else None):
        if attr and attr.is_directory and request.parent != request.new_parent:
            modes.require(tx, attr, WRITE)


def _read(tx: Transaction, inode: int) -> None:
    if not modes.allow_data(tx, inodes.require(tx, inode), READ):
        raise modes.denial(tx)


def _write(tx: Transaction, request: Any) -> None:
    attr = inodes.require(tx, request.inode)
    # A kernel clears these bits before it writes. A client that does not is refused.
    privileged = attr.mode & stat.S_ISUID or attr.mode & 0o2010 == 0o2010
    if not modes.allow_data(tx, attr, WRITE) or (privileged and not modes.owns(tx, attr)):
        raise modes.denial(tx)


def _copy_range(tx: Transaction, request: files.CopyRange) -> None:
    _read(tx, request.source)
    _write(tx, request)


def _set_attr(tx: Transaction, request: files.SetAttr) -> files.SetAttr:
    if not modes.is_bound(tx):
        return request
    attr = inodes.require(tx, request.inode)
    owner, writer = modes.owns(tx, attr), modes.allow_data(tx, attr, WRITE)
    mode = attr.mode if request.mode is None else request.mode
    only_drops_ids = not (mode ^ attr.mode) & 0o7777 & ~(attr.mode & _SET_IDS)
    times = {request.atime_ns, request.mtime_ns} - {None}
    regrouped = request.gid is not None and request.gid != attr.gid
    if (request.size is not None or times == {NOW_NS}) and not writer:
        raise modes.denial(tx)
    if (
        request.uid not in (None, attr.uid)
        or (regrouped and not (owner and modes.is_member(tx, request.gid or 0)))
        or (request.mode is not None and not (owner or (writer and only_drops_ids)))
        or (times - {NOW_NS} and not owner)
    ):
        raise NotPermitted("the token's user may not change that")
    if request.size is not None and not owner:
        return replace(request, mode=mode & ~_SET_IDS)
    if request.mode is not None and not (regrouped or modes.is_member(tx, attr.gid)):
        return replace(request, mode=mode & ~stat.S_ISGID)
    return request


def _get_xattr(tx: Transaction, request: files.GetXattr) -> None:
    if request.name.startswith(b"user."):
        modes.require(tx, inodes.require(tx, request.inode), READ)
    elif request.name.startswith(b"trusted.") and modes.is_bound(tx):
        raise modes.denial(tx)


def _set_xattr(tx: Transaction, request: files.SetXattr) -> None:
    modes.require(tx, inodes.require(tx, request.inode), WRITE)
    dropping = request.name == b"security.capability" and request.value is None
    if modes.is_bound(tx) and not (request.name.startswith(b"user.") or dropping):
        raise NotPermitted("only root can set an attribute outside `user.`")


def _lock(tx: Transaction, request: locks.SetLock) -> None:
    attr = inodes.require(tx, request.inode)
    if request.lock.mode and not any(modes.allow_data(tx, attr, way) for way in (READ, WRITE)):
        raise modes.denial(tx)


def _pin(tx: Transaction, request: checkpoints.PinCheckpoint) -> None:
    top = _may_change_name(tx, request.parent, request.name)
    if top and not (modes.owns(tx, top) or modes.allow(tx, top, WRITE)):
        raise NotPermitted(f"the checkpoint belongs to user {top.uid}")


RULES: dict[type[Request[Any]], Rule] = {
    **dict.fromkeys((nodes.GetDeviceMap, leases.CloseLease, leases.EndDeadMount), _anyone),
    **dict.fromkeys((files.Resolve, files.MakeDirectories, files.GetAttr), _anyone),
    **dict.fromkeys((LocateMany, WriteMany, CreateStored, ShareRanges), _anyone),
    **dict.fromkeys((files.ListXattrs, locks.TestLock, locks.AwaitLock), _anyone),
    **dict.fromkeys((checkpoints.Vote, checkpoints.Progress, checkpoints.Abort), _anyone),
    **dict.fromkeys((AbortAsRank, DrawBorrowed, GetBorrowedMap, RecordRanks), _anyone),
    **dict.fromkeys((blocks.Detach, blocks.Discard, blocks.GetAllocation), _anyone),
    **dict.fromkeys((leases.Renew, checkpoints.Watch, tenants.Draw), _anyone),
    **dict.fromkeys((files.CheckWritable, files.Commit, files.Allocate), _write),
    **dict.fromkeys((*CHANGING, GetPage, ListBases, ListMirrors), _mirroring),
    **dict.fromkeys((Delegate, ApplyChanges, GiveBack), _anyone),
    nodes.ReportDamage: _report_damage,
    leases.OpenLease: _open_lease,
    leases.UpdateLease: _update_lease,
    volumes.GetVolume: _by_name("name"),
    volumes.ListSnapshots: _by_name("volume"),
    volumes.CreateSnapshot: _create_snapshot,
    blocks.Attach: _attach,
    blocks.ReplaceDisk: _write,
    files.Lookup: _needs("parent", SEARCH),
    MapSections: _needs("parent", SEARCH),
    **dict.fromkeys((files.List, ListFiles, GetIndex), _needs("directory", READ | SEARCH)),
    files.Create: _create,
    files.Link: _link,
    files.Remove: lambda tx, request: _may_change_name(tx, request.parent, request.name),
    files.Rename: _rename,
    files.RenameWithWhiteout: _rename,
    **dict.fromkeys((files.SetAcl, RemoveTree), _anyone),
    files.SetAttr: _set_attr,
    files.GetMap: lambda tx, request: _read(tx, request.inode),
    files.Seek: lambda tx, request: _read(tx, request.inode),
    files.CopyRange: _copy_range,
    files.GetXattr: _get_xattr,
    files.SetXattr: _set_xattr,
    Merge: _write,
    CommitStored: _write,
    locks.SetLock: _lock,
    locks.AwaitQuestion: _anyone,
    **dict.fromkeys((checkpoints.Join, checkpoints.Deliver, checkpoints.AwaitDeliveries), _anyone),
    checkpoints.ListCheckpoints: _needs("parent", READ | SEARCH),
    checkpoints.ShowCheckpoint: _needs("parent", SEARCH),
    checkpoints.DeleteCheckpoint: _needs("parent", WRITE | SEARCH),
    checkpoints.PinCheckpoint: _pin,
}
