"""Gives a copy the owner, extended attributes, mode and times of its source.

Only root keeps owners. Nobody keeps what would make a program run with more rights than its
caller, since whoever can write to a volume can put such a file there: see `kept_mode` and
`kept_xattrs`. What the destination cannot hold does not stop the copy, and is reported.
"""

import errno
import os
import stat
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from nvstore.api import identity
from nvstore.api.places import Place
from nvstore_client.copy.items import Item, kept_mode, kept_owner, times_ns
from nvstore_client.copy.trees import ACCESS_ACL, DEFAULT_ACL, CopyTree, Trees, kept_xattrs

# An id may be unknown in a user namespace, and ext4 has one block for all of a file's attributes.
_REFUSALS = {
    *(errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.EINVAL),
    *(errno.E2BIG, errno.ERANGE, errno.ENOSPC),
}
_ACL_OWNING_GROUP = 4


class Attributes:
    def __init__(self, sources: Trees, destination: CopyTree) -> None:
        self.not_kept: dict[str, list[Place]] = defaultdict(list)
        """For each thing that was refused, with the cause, the sources that it belongs to."""
        self._sources = sources
        self._tree = destination

    def copy(self, item: Item) -> None:
        path = item.destination.path
        self.copy_owner(item)
        self._tree.chmod(path, self._copy_xattrs(item, {}) if item.has_xattrs else kept_mode(item))
        self._tree.utime(path, ns=times_ns(item))  # Last: it is what shows the copy to be done.

    def begin_directory(self, item: Item) -> None:
        """A source's default ACL is set last. Its files have their own, and must inherit none."""
        tree, path = self._tree, item.destination.path
        if (
            item.has_xattrs
            and DEFAULT_ACL in self._sources.of(item.source).listxattr(item.source.path)
            and DEFAULT_ACL in tree.listxattr(path)
        ):
            with self._tolerating(item, f"attribute {DEFAULT_ACL}"):
                tree.removexattr(path, DEFAULT_ACL)

    def refresh(self, item: Item, existing: os.stat_result) -> None:
        """Change only what differs, in a file whose bytes and time are current."""
        tree, path = self._tree, item.destination.path
        self.copy_owner(item, existing)
        present = self._xattrs(tree, item, path)
        wanted = self._xattrs(self._sources.of(item.source), item, item.source.path)
        unasked = ACCESS_ACL in present.keys() - wanted.keys()
        if unasked and DEFAULT_ACL in tree.listxattr(os.path.dirname(path) or "."):
            del present[ACCESS_ACL]  # A new copy would inherit one too.
        mode = stat.S_IMODE(existing.st_mode)
        if present != wanted:
            tree.chmod(path, mode | stat.S_IWUSR)
            tree.chmod(path, self._copy_xattrs(item, present))
        elif mode != kept_mode(item):
            tree.chmod(path, kept_mode(item))

    def set_for_stream(self, item: Item, replaced: os.stat_result | None) -> None:
        """A pipe's own attributes mean nothing, so the file keeps those that it had."""
        mode = replaced.st_mode if replaced else item.stat.st_mode & ~identity.umask()
        if replaced:
            self._set_owner(item, kept_owner(replaced), None)
        self._tree.chmod(item.destination.path, mode & 0o777)

    def copy_owner(self, item: Item, existing: os.stat_result | None = None) -> None:
        self._set_owner(item, kept_owner(item.stat), existing)

    def _set_owner(
        self, item: Item, owner: tuple[int, int] | None, existing: os.stat_result | None
    ) -> None:
        if owner is None:
            return
        tree, path = self._tree, item.destination.path
        existing = existing or (tree.stat if item.named else tree.lstat)(path)
        if owner != (existing.st_uid, existing.st_gid):
            # Under a token with a user, or NFS's root_squash, we are not root there.
            with self._tolerating(item, "the owner", expected=existing.st_uid != 0):
                tree.chown(path, *owner, follow_symlinks=item.named)

    def _copy_xattrs(self, item: Item, present: dict[str, bytes]) -> int:
        """Return the mode that the copy is to have."""
        tree, path, mode = self._tree, item.destination.path, kept_mode(item)
        wanted = self._xattrs(self._sources.of(item.source), item, item.source.path)
        for name in present.keys() - wanted.keys():
            tree.removexattr(path, name)
        # An ACL goes last, as it may take away the right to write the others.
        for name in sorted(wanted, key=lambda name: name == ACCESS_ACL):
            kept = present.get(name) == wanted[name]
            with self._tolerating(item, f"attribute {name}"):
                if not kept:
                    tree.setxattr(path, name, wanted[name])
                kept = True
            if name == ACCESS_ACL and not kept:
                # With an ACL, a mode's group bits are a mask, and may be more than the group had.
                mode &= ~stat.S_IRWXG | _rights_of_owning_group(wanted[name]) << 3
        return mode

    def _xattrs(self, tree: CopyTree, item: Item, path: str) -> dict[str, bytes]:
        found = {}
        for name in kept_xattrs(tree, path):
            with self._tolerating(item, f"attribute {name}"):
                found[name] = tree.getxattr(path, name)
        return found

    @contextmanager
    def _tolerating(self, item: Item, what: str, expected: bool = False) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            if not expected:
                self.not_kept[f"{what} ({os.strerror(error.errno).lower()})"].append(item.source)


def _rights_of_owning_group(acl: bytes) -> int:
    entries = struct.iter_unpack("<HHI", acl[4:])
    return next((int(rights) for tag, rights, _ in entries if tag == _ACL_OWNING_GROUP), 0)
