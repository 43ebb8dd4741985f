"""A device's first state, and its state after a stop of any kind. Every call blocks.

A batch's records and its copies' data share one flush, so a power cut may keep either alone:

    batch 1: data, records, flush    batch 2: data, records, flush    batch 3: data, records ✗

A batch is written only after the flush before it, so only the last one found can name data that
never arrived. Its copies are read back, and those that fail are dropped.

Invariant: every copy that was acknowledged is in the recovered index, or the device is refused.
Serving part of a damaged log would hand out blocks that still hold live copies. The exception is
damage to the last batch, which looks like a crash until `Store.seal` has put another after it.
"""

import logging

from nvstore.base.system import System
from nvstore.protocol.extents import DeviceId
from nvstore_daemon.storage import copies
from nvstore_daemon.storage.allocator import Allocator
from nvstore_daemon.storage.disk import EncryptedDisk, RawDisk
from nvstore_daemon.storage.format import records
from nvstore_daemon.storage.format.superblock import (
    NONCE_BYTES,
    Superblock,
    Unusable,
    area_blocks_for,
)
from nvstore_daemon.storage.index import Index, IndexChange, read_superblock

log = logging.getLogger(__name__)


def initialize(
    disk: RawDisk, cluster_id: bytes, system: System, encrypt: bool = False
) -> Superblock:
    """Make `disk` an empty device with a new id. The new nonce disowns any older log on it.

    An encrypted one gets its key, and so its first log, when it is first recovered.
    """
    device, nonce = DeviceId(system.random_id()), system.random_bytes(NONCE_BYTES)
    area_blocks = area_blocks_for(disk.size_blocks)
    superblock = Superblock(
        cluster_id, device, nonce, disk.size_blocks, area_blocks, encrypted=encrypt
    )
    assert superblock.data_blocks
    index = Index(disk, system, superblock)
    if encrypt:
        index.write_superblocks(superblock)
    else:
        index.compact(IndexChange())
    return index.superblock


def recover(
    disk: RawDisk, cluster_id: bytes, system: System, wrapped_key: bytes = b""
) -> tuple[Index, Allocator]:
    """Raise Unusable, having written nothing, unless all of the index can be trusted.

    `wrapped_key` is that of an EncryptedDisk, to be stored if the device lacks it.
    """
    superblock, slot = read_superblock(disk, cluster_id)
    if superblock.encrypted != isinstance(disk, EncryptedDisk):
        raise Unusable("it cannot be read without its own key").of(superblock.device)
    index = Index(disk, system, superblock, slot)
    index.wrapped_key = wrapped_key or superblock.wrapped_key
    try:
        for key in index.load():
            if not copies.is_intact(disk, records.unpack_entry(index.entries[key])):
                log.warning("%s: dropped the unfinished copy %s", disk.name, key.hex())
                del index.entries[key]
        allocator = Allocator(superblock.data_blocks, records.sorted_runs(index.entries.values()))
        # After a killed process, what was just read may be only in the drive's cache.
        disk.flush()
        # A new log, so that neither a torn batch's pages nor a dropped copy can come back.
        index.compact(IndexChange())
    except ValueError as error:
        problem = f"its index log is damaged: {error}; replace it"
        raise Unusable(problem).of(superblock.device) from None
    except OSError as error:
        problem = f"it failed during recovery: {error.strerror}; replace it"
        raise Unusable(problem).of(superblock.device) from None
    return index, allocator
