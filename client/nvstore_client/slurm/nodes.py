"""The prolog and the epilog, which mount a job's volume on each of its nodes.

They run for every job, and Slurm drains a node on which one fails.
"""

import logging
from pathlib import Path

from nvstore.base.errors import AccessDenied, Busy, Unavailable, Unreachable
from nvstore.base.text import quoted
from nvstore_client.connection import connect
from nvstore_client.fuse import mounting
from nvstore_client.slurm import record
from nvstore_client.slurm.settings import SlurmSettings
from nvstore_client.slurm.users import write_for

log = logging.getLogger(__name__)


def mount(settings: SlurmSettings, job: int, uid: int) -> None:
    name, (directory, token) = settings.volume_of(job), _paths(settings, job)
    try:
        with connect(settings.cluster) as cluster:
            found = record.find(cluster, name)
            if found is None or found.uid != uid:
                return
            secret = found.volume.read(record.TOKEN)
    except (Unavailable, Unreachable) as error:
        # Most jobs need no volume. One that does was started only if the controller could reach it.
        log.warning("mounting nothing for job %d: %s", job, error)
        return
    _make_private(settings.scratch)
    write_for(uid, token, secret)
    mounting.clear_dead(directory)
    if not mounting.mounted_at(directory):
        directory.mkdir(mode=0, exist_ok=True)
        options = f"subdir={record.DATA},allow_other,nosuid,nodev"
        mounting.mount(settings.cluster, name, directory, options, foreground=False)


def unmount(settings: SlurmSettings, job: int) -> None:
    directory, token = _paths(settings, job)
    if mounting.mounted_at(directory):
        try:
            mounting.unmount(directory)
        except Busy:  # The stage-out waits for whatever Slurm has failed to kill.
            mounting.detach(directory, lazy=True)
    token.unlink(missing_ok=True)
    if directory.exists():
        directory.rmdir()


def _paths(settings: SlurmSettings, job: int) -> tuple[Path, Path]:
    return settings.scratch / str(job), settings.scratch / f"{job}.toml"


def _make_private(scratch: Path) -> None:
    """Else a user could put a link where the next job's directory will be."""
    if not scratch.exists():
        scratch.mkdir(parents=True, exist_ok=True)
        scratch.chmod(0o755)
    if (status := scratch.stat()).st_uid or status.st_mode & 0o022:
        raise AccessDenied(
            f"others than root can write to {quoted(scratch)}; use another --scratch"
        )
