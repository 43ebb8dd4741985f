"""What mount(8) and umount(8) run for a file system of this type."""

import getopt
import os
import subprocess
import sys
from pathlib import Path

from nvstore.api.places import FILE_SYSTEM_TYPE
from nvstore.base.errors import Busy, InvalidArgument
from nvstore.base.text import printable, quoted
from nvstore_client.cli.output import describe
from nvstore_client.fuse import mounting
from nvstore_client.fuse.options import MountOptions

_USAGE, _FAILURE = 1, 32  # As mount(8) has them.


def main(command: str, *arguments: str) -> int:
    try:
        (_run_mount if command == "mount" else _run_umount)(list(arguments))
    except getopt.GetoptError as error:
        print(f"{command}.nvstore: {printable(error.msg)}; see {command}(8)", file=sys.stderr)
        return _USAGE
    except OSError as error:
        print(f"{command}.nvstore: {printable(describe(error))}", file=sys.stderr)
        return _FAILURE
    except KeyboardInterrupt:
        return _FAILURE
    return 0


def _run_mount(arguments: list[str]) -> None:
    flags, words = getopt.gnu_getopt(arguments, "sfnvo:t:")
    if len(words) != 2:
        raise getopt.GetoptError("give VOLUME[@SNAPSHOT][:/PATH] and a directory")
    volume, options = _translate(words[0], [value for flag, value in flags if flag == "-o"])
    if ("-f", "") in flags:
        MountOptions.parse(options)
    else:
        _mount(volume, Path(words[1]), options)
        if ("-n", "") not in flags and os.geteuid() == 0:
            _mark_as_remote(Path(words[1]))


def _run_umount(arguments: list[str]) -> None:
    """Return once the process has ended its lease, which it cannot do after the network stops."""
    flags, words = getopt.gnu_getopt(arguments, "flnrvN:t:")
    if len(words) != 1:
        raise getopt.GetoptError("give a mount point")
    if any(flag in ("-f", "-l", "-N") for flag, _ in flags):
        os.execvp("umount", ["umount", "--internal-only", "--no-canonicalize", *arguments])
    mounting.unmount(Path(words[0]))


def _mount(volume: str, directory: Path, options: str) -> None:
    """`mount -a` cannot always tell that an entry is mounted already, and then asks again."""
    try:
        mounting.mount(None, volume, directory, options, foreground=False)
    except Busy:
        wanted, there = MountOptions.parse(options), mounting.mounted_at(directory)
        read_only = "ro" in wanted.kernel_flags or "@" in volume
        same = (volume, wanted.subdir, read_only)
        if there is None or (there.volume, there.root, there.read_only) != same:
            raise


def _mark_as_remote(directory: Path) -> None:
    """Have systemd unmount it before the network stops.

    Once it is mounted, systemd looks for `_netdev` in libmount's table, not in fstab. What mount(8)
    records there is ignored if its source is spelled otherwise than the kernel's.
    """
    if (mounted := mounting.mounted_at(directory)) is None:
        return
    source = mounted.volume if mounted.root == "/" else f"{mounted.volume}:{mounted.root}"
    recorded = ["findmnt", "--mtab", "--nocanonicalize", "-O", "_netdev", "-M", str(directory)]
    record = ["mount", "--fake", "--internal-only", "--no-canonicalize", "-o", "_netdev"]
    if subprocess.run(recorded, capture_output=True).returncode:
        subprocess.run([*record, "-t", FILE_SYSTEM_TYPE, source, directory])


def _translate(source: str, given: list[str]) -> tuple[str, str]:
    if "remount" in ",".join(given).split(","):
        raise InvalidArgument("a mount's options cannot change; unmount it and mount it again")
    volume, _, subdirectory = _as_typed(source).partition(":")
    if "," in subdirectory:
        raise InvalidArgument(f"{quoted(subdirectory)} has a comma; mount another directory")
    defaults = [
        "allow_other" * (os.geteuid() == 0),  # As with any file system that root mounts.
        # At boot the cluster may come up later. The mount unit's own timeout ends the wait.
        "connect_timeout=1d" * _is_run_by_systemd(),
        f"subdir={subdirectory}" * bool(subdirectory),
    ]
    return volume, ",".join([*defaults, *given])


def _as_typed(source: str) -> str:
    """mount(8) resolves a source that happens to name something in the current directory."""
    if not source.startswith("/"):
        return source
    if Path(source).parent == Path.cwd():
        return Path(source).name
    links = [e.name for e in os.scandir() if e.is_symlink() and os.path.realpath(e) == source]
    if len(links) != 1:
        raise InvalidArgument(f"{quoted(source)} is not a volume's name; write VOLUME or VOLUME:/")
    return links[0]


def _is_run_by_systemd() -> bool:
    return os.environ.get("SYSTEMD_EXEC_PID") == str(os.getppid())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
