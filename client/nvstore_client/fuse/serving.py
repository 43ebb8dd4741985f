"""The process that serves one mount."""

import contextlib
import logging
import logging.handlers
import os
import signal
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

import trio

from nvstore.api.places import find_mounts
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Error, NotADirectory, from_os_error
from nvstore.base.text import printable, quoted
from nvstore.fs.disk import attach
from nvstore.fs.filesystem import FileSystem, open_filesystem
from nvstore.protocol import codec
from nvstore.protocol.files import Resolve
from nvstore.protocol.leases import EndDeadMount
from nvstore.protocol.request import Failure
from nvstore_client import monitoring, process
from nvstore_client.fuse import session
from nvstore_client.fuse.channel import KernelChannel
from nvstore_client.fuse.control import Controls
from nvstore_client.fuse.directories import Directories
from nvstore_client.fuse.disk import DiskRequests
from nvstore_client.fuse.extras import ExtraRequests
from nvstore_client.fuse.kernel import Capability
from nvstore_client.fuse.library import pyfuse3
from nvstore_client.fuse.locks import LockRequests
from nvstore_client.fuse.lookups import Lookups
from nvstore_client.fuse.nodes import KernelNodes
from nvstore_client.fuse.operations import Operations
from nvstore_client.fuse.options import MountOptions, fuse_text
from nvstore_client.fuse.quick_changes import QuickChanges
from nvstore_client.fuse.reads import QuickReads
from nvstore_client.fuse.reports import FAILED, READY
from nvstore_client.fuse.state import Mount

log = logging.getLogger("nvstore_client.fuse")

_HANDLERS = 1024
_HANDSHAKE_S = 10


def run(
    cluster: ClusterFile,
    volume: str,
    directory: Path,
    options: MountOptions,
    on_ready: Callable[[], None],
) -> None:
    """Serve until unmounted or signalled."""
    _log_to(options.log)
    process.tune_memory(options.buffer_bytes)
    os.chdir("/")
    trio.run(_serve, cluster, volume, directory, options, on_ready)


async def _serve(
    cluster: ClusterFile,
    volume: str,
    directory: Path,
    options: MountOptions,
    on_ready: Callable[[], None],
) -> None:
    settings = options.settings(process.identity("mnt", printable(directory)))
    async with (
        monitoring.watched(cluster, options.metrics, "mount", volume) as endpoint,
        open_filesystem(endpoint, volume, settings) as filesystem,
    ):
        operations, mount = await _assemble(filesystem, directory, options)
        channel, serving, staying = mount.channel, False, False
        source = volume if options.subdir == "/" else f"{volume}:{options.subdir}"
        flags = (
            options.kernel_flags - {"rw"} | {"ro"} if filesystem.frozen else options.kernel_flags
        )
        fixed = {"default_permissions", "noatime", "subtype=nvstore", f"fsname={fuse_text(source)}"}
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            end_session = session.begin(operations, directory, fixed | flags)
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_answer_requests, nursery.cancel_scope)
                    with trio.move_on_after(_HANDSHAKE_S):
                        await channel.ready.wait()
                    if channel.ready.is_set():
                        _widen_readahead(directory)
                        log.info("mounted %s at %s", source, quoted(directory))
                        on_ready()
                        serving = True
                        await anext(signals)
                        staying = options.stay_mounted
                        await mount.write_back()
                    nursery.cancel_scope.cancel()
                serving = False
            finally:
                channel.close()
                # After a crash, errors are better than files going to the disk underneath.
                end_session(not (serving or staying))
        if not channel.ready.is_set():
            raise Error("this pyfuse3 does not let nvstore see requests, so locks would not hold")
    log.info("unmounted %s", quoted(directory))


async def _answer_requests(scope: trio.CancelScope) -> None:
    await pyfuse3.main(max_tasks=_HANDLERS)
    scope.cancel()


async def _assemble(
    filesystem: FileSystem, directory: Path, options: MountOptions
) -> tuple[Operations, Mount]:
    if not filesystem.frozen:  # First, since the dead mount may hold the very root.
        await filesystem.lease.call(EndDeadMount())
    root = (await filesystem.metadata.call(Resolve(os.fsencode(options.subdir)))).attrs[0]
    if not root.is_directory:
        raise NotADirectory(f"subdir {quoted(options.subdir)} is not a directory")
    filesystem.lease.holds.add(root)
    block = filesystem.lease.granted.block or options.block or options.force
    wanted = Capability.CACHE_SYMLINKS | Capability.EXPORT_SUPPORT
    wanted |= Capability.POSIX_ACL | Capability.DONT_MASK | Capability.SETXATTR_EXT
    if not (options.local_locks or block):
        wanted |= Capability.POSIX_LOCKS | Capability.FLOCK_LOCKS
    channel = KernelChannel(filesystem.nursery, wanted)
    mount = Mount(filesystem, channel, KernelNodes(root.inode, _generation(filesystem)))
    controls = Controls(mount)
    ExtraRequests(mount, controls)
    Lookups(mount)
    if filesystem.delegation and not block:
        QuickChanges(mount, controls, filesystem.delegation)
    Directories(mount)
    QuickReads(mount)
    if block:
        process.become_io_flusher()
        writable = not (filesystem.frozen or "ro" in options.kernel_flags)
        disk = await attach(filesystem, writable, options.force, os.fspath(directory))
        DiskRequests(mount, disk, directory)
    return Operations(mount, controls, LockRequests(mount, options.nfs_locks)), mount


def _generation(filesystem: FileSystem) -> int:
    granted, cluster = filesystem.lease.granted, filesystem.connections.endpoint.cluster
    return zlib.crc32(b"%s %d %d" % (cluster.cluster_id, granted.volume, granted.generation))


def _widen_readahead(directory: Path) -> None:
    """Page faults in mappings read 128 KiB at a time by default. Only root can raise that."""
    for mounted in find_mounts():
        if mounted.directory == directory:
            with contextlib.suppress(OSError):
                Path(f"/sys/class/bdi/{mounted.device}/read_ahead_kb").write_text("1024")


def _log_to(path: Path | None) -> None:
    try:
        handler = logging.FileHandler(path) if path else logging.StreamHandler()
    except OSError as error:
        raise from_os_error(error, str(path)) from None
    logging.basicConfig(
        handlers=[handler], level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s"
    )


def _detach_from_starter(options: MountOptions) -> None:
    os.write(2, READY)
    # The log is not opened again, as its path may by now lead into this very mount.
    handler = logging.getLogger().handlers[0]
    to_file = isinstance(handler, logging.FileHandler) and handler.stream
    os.dup2((to_file or sys.stdout).fileno(), 2)
    if options.log is None and os.path.exists("/dev/log"):
        syslog = logging.handlers.SysLogHandler("/dev/log", "daemon")
        syslog.ident = f"nvstore[{os.getpid()}]: "
        logging.getLogger().addHandler(syslog)


def main() -> None:
    cluster_path, volume, directory, option_text = sys.argv[1:]
    options = MountOptions.parse(option_text)
    try:
        cluster = ClusterFile.load(cluster_path)
        run(cluster, volume, Path(directory), options, lambda: _detach_from_starter(options))
    except Error as error:
        failure = Failure(type(error).__name__, error.errno or 0, str(error))
        os.write(2, FAILED + codec.encode(failure))
        sys.exit(1)


if __name__ == "__main__":
    main()
