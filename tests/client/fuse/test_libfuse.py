"""The mount does not depend on what libfuse does with requests that pyfuse3 has no handler for."""

import ctypes
import struct

_STATX_BTIME, _STATX_SIZE_AT = 0x800, 40

_SILENT_LIBFUSE = """
import errno
from nvstore_client.fuse.channel import KernelChannel

def receive(self, descriptor, receive=KernelChannel._receive):
    size = receive(self, descriptor)
    newer_than_pyfuse3 = size > 0 and self.buffer[4] > 45
    return -errno.EINTR if newer_than_pyfuse3 else size

KernelChannel._receive = receive
"""


def test_statx_is_answered_though_libfuse_would_not(mount_altered, spawn):
    """Release 3.18 drops the request if it was built without statx, as conda's is."""

    def size_of(path):
        found = ctypes.create_string_buffer(256)
        assert ctypes.CDLL(None).statx(-1, bytes(path), 0, 0x7FF | _STATX_BTIME, found) == 0
        return struct.unpack_from("Q", found, _STATX_SIZE_AT)[0]

    with mount_altered(_SILENT_LIBFUSE) as directory:
        (directory / "f").write_bytes(b"four")
        assert spawn(size_of, directory / "f").result(within_s=30) == 4
