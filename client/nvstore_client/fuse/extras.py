"""The other file calls that pyfuse3 does not forward, or does not make atomic."""

import dataclasses
import os

from nvstore.base.errors import Unsupported
from nvstore.fs.file import Handle
from nvstore.protocol import acls, files
from nvstore_client.fuse import kernel
from nvstore_client.fuse.acls import creation
from nvstore_client.fuse.control import Controls
from nvstore_client.fuse.kernel import KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE, Opcode, RequestHeader
from nvstore_client.fuse.names import check_xattr_name
from nvstore_client.fuse.state import Mount

_MOST_COPIED_BYTES = 1 << 31


class ExtraRequests:
    def __init__(self, mount: Mount, controls: Controls) -> None:
        self._mount = mount
        self._controls = controls
        self._filesystem = mount.filesystem
        mount.channel.handlers |= {
            Opcode.FALLOCATE: self._fallocate,
            Opcode.LSEEK: self._lseek,
            Opcode.COPY_FILE_RANGE: self._copy_file_range,
            Opcode.SETXATTR: self._setxattr,
            Opcode.TMPFILE: self._tmpfile,
        }

    async def _about_to_change(self, caller: RequestHeader, number: int) -> Handle:
        handle = self._mount.handle(number)
        await handle.sync()
        if caller.uid:
            await self._mount.drop_set_id_bits(handle.file.inode)
        return handle

    async def _fallocate(self, header: RequestHeader, body: bytes) -> bytes:
        number, offset, length, mode = kernel.FALLOCATE_IN.unpack_from(body)
        if mode & ~(KEEP_SIZE | PUNCH_HOLE | ZERO_RANGE):
            raise Unsupported("ranges cannot be collapsed or inserted")
        handle = await self._about_to_change(header, number)
        zero, keep_size = bool(mode & (PUNCH_HOLE | ZERO_RANGE)), bool(mode & KEEP_SIZE)
        request = files.Allocate(handle.file.inode, offset, length, zero, keep_size)
        await self._filesystem.metadata.call(request)
        if zero:
            self._mount.mappings.note_hole(request.inode, offset, offset + length)
        return b""

    async def _lseek(self, header: RequestHeader, body: bytes) -> bytes:
        number, offset, whence = kernel.LSEEK_IN.unpack_from(body)
        request = files.Seek(self._mount.handle(number).file.inode, offset, whence == os.SEEK_HOLE)
        position = await self._filesystem.after_writes(request, request.inode)
        return kernel.LSEEK_OUT.pack(position.offset)

    async def _copy_file_range(self, header: RequestHeader, body: bytes) -> bytes:
        source_number, source_offset, number, offset, length = kernel.COPY_IN.unpack_from(body)
        source = self._mount.handle(source_number).file
        target = await self._about_to_change(header, number)
        request = files.CopyRange(
            source.inode, source_offset, target.file.inode, offset, min(length, _MOST_COPIED_BYTES)
        )
        copied = await self._filesystem.after_writes(request, source.inode)
        return kernel.WRITE_OUT.pack(copied.length)

    async def _setxattr(self, header: RequestHeader, body: bytes) -> bytes:
        size, flags = kernel.SETXATTR_IN.unpack_from(body)
        inode, rest = self._mount.nodes.inode(header.node), body[kernel.SETXATTR_IN.size :]
        if self._mount.channel.extends_setxattr:
            drops_setgid = bool(kernel.SETXATTR_MORE_IN.unpack_from(rest)[0] & kernel.ACL_KILL_SGID)
            rest = rest[kernel.SETXATTR_MORE_IN.size :]
        else:  # Before Linux 5.13, the caller's other groups are not known.
            attr = await self._filesystem.metadata.attr(inode)
            drops_setgid = header.uid != 0 and header.gid != attr.gid
        name, _, value = rest.partition(b"\0")
        if name in acls.NAMES:
            wanted = files.SetAcl(inode, name == acls.DEFAULT, value[:size], drops_setgid)
            await self._filesystem.after_writes(wanted, inode)
            return b""
        check_xattr_name(name)
        request = files.SetXattr(
            inode,
            name,
            value[:size],
            must_exist=bool(flags & os.XATTR_REPLACE),
            must_be_new=bool(flags & os.XATTR_CREATE),
        )
        await self._filesystem.after_writes(request, request.inode)
        return b""

    async def _tmpfile(self, header: RequestHeader, body: bytes) -> bytes:
        mount, (flags, mode) = self._mount, kernel.CREATE_IN.unpack_from(body)
        (umask,) = kernel.UMASK_IN.unpack_from(body)
        request = creation(mount.nodes.inode(header.node), b"", mode, umask, header.uid, header.gid)
        attr, handle = await self._filesystem.create(request)
        self._controls.credit(handle, header.pid)
        open_flags = kernel.OPEN_DIRECT_IO if mount.bypasses_page_cache(flags) else 0
        entry = mount.nodes.entry_out(dataclasses.replace(attr, links=1))  # The kernel takes one.
        return entry + kernel.OPEN_OUT.pack(mount.register(handle, flags), open_flags)
