"""The stages of a job's volume, as Slurm's controller calls them.

    queued                       running              done
    set_up ─▶ stage_in ─▶ start ─────────▶ stage_out ─▶ tear_down

Slurm may kill any of them, repeat it after a restart, go straight to `tear_down`, or begin again
with a requeued job. It does not tell `tear_down` how the rest went. So `start` records that there
are results, and only a stage-out that has succeeded takes that back.

Invariant: a volume with results that are not staged out is never deleted, or staged into, here.
"""

import contextlib
import os
import shlex
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from nvstore.api.cluster import Cluster
from nvstore.base.errors import AlreadyExists, Busy, Error, NotFound
from nvstore.base.text import printable
from nvstore.base.units import format_duration
from nvstore.protocol.watching import ListClients
from nvstore_client.slurm import directives, record
from nvstore_client.slurm.directives import StagingDirective
from nvstore_client.slurm.record import DATA, TOKEN, JobRecord, State
from nvstore_client.slurm.settings import NVSTORE, SlurmSettings
from nvstore_client.slurm.users import User, write_for

_NODES_S = 600.0
"""Slurm begins to stage out while a cancelled job may still be saving."""
_LEFT_OVER_S = 3600.0
"""A volume with nothing to keep expires after this, in case Slurm gives up on `tear_down`."""


class SlurmJob:
    def __init__(self, cluster: Cluster, settings: SlurmSettings, id: int) -> None:
        self._cluster = cluster
        self._settings = settings
        self._id = id
        self._name = settings.volume_of(id)

    def set_up(self, uid: int, gid: int, script: bytes) -> None:
        cluster, name, layout = self._cluster, self._name, self._settings.layout
        asked = directives.parse(script, self._settings.max_size)
        User.find(uid, gid)
        copies, ec = (None, layout) if "+" in layout else (int(layout), None)
        with contextlib.suppress(AlreadyExists):
            cluster.create_volume(name, copies=copies, ec=ec, expires=_LEFT_OVER_S)
        earlier, volume = record.find(cluster, name), cluster.volume(name)
        found = volume.info()
        if earlier.uid != uid if earlier else found.inodes > 1 or found.snapshots:
            raise AlreadyExists(f"volume '{name}' is not this job's; have it renamed or deleted")
        cluster.update_volume(name, size=0)
        (job := JobRecord(volume, uid, gid, asked.transfers)).save()
        volume.makedirs(DATA)
        volume.chown(DATA, uid, gid)
        volume.chmod(DATA, 0o700)
        if not volume.exists(TOKEN):
            with tempfile.TemporaryDirectory() as directory:
                token = Path(directory, "token.toml")
                cluster.create_token(name, token, subdir=DATA, uid=uid, gids=[gid])
                with volume.replacing(TOKEN, mode=0o600) as file:
                    file.write(token.read_bytes())
        if job.state() == State.KEPT:
            job.set_state(State.UNSAVED)
        size_bytes = asked.size_bytes and max(asked.size_bytes, volume.info().used_bytes)
        cluster.update_volume(name, size=size_bytes, expires=0)

    def stage_in(self) -> None:
        if (job := self._open()).state() == State.SAVED:
            for transfer in job.transfers:
                if transfer.inward:
                    self._copy(job, transfer)

    def start(self) -> None:
        job = self._open()
        if not all(transfer.inward for transfer in job.transfers):
            job.set_state(State.UNSAVED)

    def stage_out(self) -> None:
        if (job := self._open()).state() != State.SAVED:
            failures = self._await_nodes()
            for transfer in job.transfers:  # One that fails is no reason to leave the others.
                try:
                    if not transfer.inward:
                        self._copy(job, transfer)
                except OSError as error:
                    failures.append(str(error))
            if failures:
                raise Error(self._keep(job, failures))
        job.set_state(State.SAVED)
        self._cluster.update_volume(self._name, expires=_LEFT_OVER_S)

    def tear_down(self) -> None:
        if (job := record.find(self._cluster, self._name)) is None:
            return
        if (state := job.state()) == State.SAVED:
            try:
                self._cluster.delete_volume(self._name, now=True)
            except Busy:  # A node has yet to unmount it.
                self._cluster.update_volume(self._name, expires=1)
        elif state == State.UNSAVED:
            self._keep(job, ["the stage-out was cancelled, or ran out of time"])

    def _open(self) -> JobRecord:
        if job := record.find(self._cluster, self._name):
            return job
        raise NotFound(f"the job's volume '{self._name}' is gone")

    def _copy(self, job: JobRecord, transfer: StagingDirective) -> None:
        user = User.find(job.uid, job.gid)
        places = [user.expand(transfer.outer), f"{self._name}:{transfer.inner}"]
        source, destination = places if transfer.inward else places[::-1]
        variables = {
            "NVSTORE_CLUSTER": user.expand(transfer.cluster),
            "AWS_PROFILE": transfer.profile,
        }
        variables = {name: value for name, value in variables.items() if value}
        with _readable_by(user, job.volume.read(TOKEN)) as token:
            variables[f"NVSTORE_CLUSTER_FOR_{self._name}"] = token
            try:
                user.run([*NVSTORE, "slurm", "copy", "--", source, destination], variables)
            except Error as error:
                copy = f"{printable(source)} to {printable(destination)}"
                raise Error(f"cannot copy {copy}: {error}") from None

    def _await_nodes(self) -> list[str]:
        """Return a complaint if some still use the volume, and so may yet write to it."""
        deadline, rest_s = time.monotonic() + _NODES_S, 0.1
        while hosts := sorted(set(self._hosts())):
            if time.monotonic() > deadline:
                return [f"the volume is still in use on {', '.join(hosts[:4])}"]
            time.sleep(rest_s := min(2 * rest_s, 5))
        return []

    def _hosts(self) -> Iterator[str]:
        """Of its mounts, and of programs that have the job's token."""
        own, after = (os.uname().nodename, os.getpid()), 0
        while True:
            page = self._cluster.call(ListClients(after))
            for one in page.clients:
                if (one.volume, one.snapshot) == (self._name, "") and (one.host, one.pid) != own:
                    yield one.host
            if not page.more:
                return
            after = page.clients[-1].id

    def _keep(self, job: JobRecord, failures: list[str]) -> str:
        """Tell the user in their home directory, and return what Slurm is to show."""
        name, keep_s = self._name, self._settings.keep
        self._cluster.update_volume(name, expires=keep_s)
        kept = f"kept in volume {name}{f' for {format_duration(keep_s)}' * bool(keep_s)}"
        user = User.find(job.uid, job.gid)
        token, letter = (user.expand(f"~/nvstore-{name}.{end}") for end in ("toml", "txt"))
        text = "\n".join(
            [
                f"The results of job {self._id} were not all staged out:",
                *(f"  {failure}" for failure in failures),
                f"They are {kept}, from {time.strftime('%F %T')}. To fetch them:",
                f"  nvstore --cluster {shlex.quote(token)} cp -r {name}:/. DIRECTORY",
                "",
            ]
        )
        is_told = user.write(token, job.volume.read(TOKEN)) and user.write(
            letter, os.fsencode(text)
        )
        remedy = f"see {printable(letter)}" if is_told else "ask an administrator for a token"
        job.set_state(State.KEPT)
        return f"the results are {kept}; {remedy}; {failures[0]}"


@contextlib.contextmanager
def _readable_by(user: User, content: bytes) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="nvstore-", dir="/tmp") as directory:
        write_for(user.uid, path := Path(directory, "token.toml"), content)
        os.chmod(directory, 0o711)
        yield str(path)
