"""Creating many small files with their contents, in a few statements for all of them."""

import itertools
import operator
import stat

from nvstore.base.errors import AlreadyExists, InvalidArgument
from nvstore.base.text import quoted
from nvstore.protocol.files import Create
from nvstore.protocol.packs import MAX_PACKED_FILES, CreatePacked
from nvstore.protocol.request import Done
from nvstore.protocol.slices import Slice
from nvstore_daemon.meta.db import entries, inodes
from nvstore_daemon.meta.db.database import all_in
from nvstore_daemon.meta.db.transaction import VISIBLE, Transaction
from nvstore_daemon.meta.db.versioned import ENTRIES, INODES, SLICES
from nvstore_daemon.meta.ops import admission, contents, names

_FIELDS = INODES.columns.split(", ")


def create_packed(tx: Transaction, request: CreatePacked) -> Done:
    directory = names.require_linked_directory(tx, request.parent)
    files, extent = request.files, request.extent
    if not stat.S_ISREG(request.mode) or not 0 < len(files) <= MAX_PACKED_FILES:
        raise InvalidArgument(f"a pack holds from 1 to {MAX_PACKED_FILES} regular files")
    _require_free(tx, directory.inode, [file.name for file in files])
    sizes = [file.size_bytes for file in files]
    starts = itertools.accumulate(sizes, initial=0)
    pieces = [Slice(0, size, extent.id, start) for size, start in zip(sizes, starts, strict=False)]
    admission.admit(tx, (extent,), tuple(pieces))

    # The first file is made as any other is, and the rest are its like.
    owner = (request.mode, request.uid, request.gid)
    first = names.make_inode(tx, directory, Create(directory.inode, b"", *owner))
    inodes.check_quota(tx, len(files) - 1)
    contents.check_quota(tx, sum(sizes))
    tx.volume.used_bytes += sum(sizes)
    tx.volume.next_inode += len(files) - 1
    tx.volume.inodes += len(files) - 1
    del tx.changed_attrs[first.inode]
    like = dict(zip(_FIELDS, operator.attrgetter(*_FIELDS)(first), strict=True))
    numbered = list(enumerate(files, first.inode))
    changes = [
        {"inode": inode, "size": file.size_bytes, "stored_bytes": file.size_bytes}
        for inode, file in numbered
    ]
    INODES.put(tx, [tuple((like | own).values()) for own in changes])
    ENTRIES.put(tx, [(directory.inode, file.name, inode) for inode, file in numbered])
    SLICES.put(
        tx,
        [
            (inode, 0, piece.length, extent.id, piece.extent_offset)
            for inode, piece in enumerate(pieces, first.inode)
        ],
    )
    inodes.update(tx, directory, size=directory.size + len(files), mtime_ns=tx.now_ns)
    return Done()


def _require_free(tx: Transaction, parent: int, wanted: list[bytes]) -> None:
    for name in wanted:
        entries.check_new_name(name)
    query = f"SELECT name FROM entries WHERE {VISIBLE} AND parent = ? AND name IN"
    if taken := all_in(tx.db, query, wanted, *tx.view, parent):
        raise AlreadyExists(f"{quoted(taken[0][0])} already exists")
    if len(set(wanted)) < len(wanted):
        raise AlreadyExists("a pack has two files of one name")
