"""The checks that extents pass, in the transaction that first points at them."""

from nvstore.base.errors import InvalidArgument, Misplaced
from nvstore.protocol.extents import KEY_BYTES, Extent, split_key
from nvstore.protocol.layout import MAX_COPIES
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.slices import Slice
from nvstore_daemon.meta.db import extents
from nvstore_daemon.meta.db.database import all_in
from nvstore_daemon.meta.db.transaction import Transaction

_DIGEST_BYTES = 8


def admit(tx: Transaction, offered: tuple[Extent, ...], pieces: tuple[Slice, ...]) -> None:
    sizes = {extent.id: extent.size_bytes for extent in offered}
    if sizes.keys() != {piece.extent for piece in pieces}:
        raise InvalidArgument("a commit must list exactly the extents that its slices use")
    for piece in pieces:
        if not 0 <= piece.extent_offset < piece.extent_offset + piece.length <= sizes[piece.extent]:
            raise InvalidArgument("a slice is empty, or reaches outside its extent")
    devices = list({copy.device for extent in offered for copy in extent.copies})
    working = all_in(
        tx.db, "SELECT id, node FROM devices WHERE state <> 'failed' AND id IN", devices
    )
    node_of: dict[int, str] = dict(working)
    for extent in offered:
        _check_shape(tx, extent)
        nodes = {node_of.get(copy.device) for copy in extent.copies}
        if None in nodes:
            raise Misplaced("a copy is on a device that has failed")
        if len(nodes) < max(len(extent.copies), min(tx.volume.copies, 2)):
            raise Misplaced("the copies of an extent are on too few nodes")
        new = extents.insert(tx.db, extent, tx.volume.copies)
        if not new and extents.load(tx.db, [extent.id])[extent.id].size_bytes != extent.size_bytes:
            raise InvalidArgument("an extent was committed before, with another size")


def _check_shape(tx: Transaction, extent: Extent) -> None:
    replicated = (extent.data_shards, extent.parity_shards) == (1, 0)
    if not (
        replicated
        and 0 < extent.size_bytes <= EXTENT_BYTES
        and len(extent.copies) <= MAX_COPIES
        and len(extent.digest) == _DIGEST_BYTES
    ):
        raise InvalidArgument("an extent has a size or layout that this server does not accept")
    for key in (extent.id, *(copy.key for copy in extent.copies)):
        lease, serial = split_key(key)
        if len(key) != KEY_BYTES or lease != tx.lease.id or serial < tx.lease.keys_closed_below:
            raise InvalidArgument("a commit names a key that its lease has not reserved")
