"""What is known of a job, kept in its volume, so that any controller or node can read it.

/              has the job's state as an attribute, which can change though the quota is used up
/job.json      its user and its transfers
/token.toml    the user's token, which opens /data alone
/data          what the job sees
"""

import enum
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from nvstore.api.cluster import Cluster
from nvstore.api.volume import Volume
from nvstore.base.errors import NotFound
from nvstore_client.slurm.directives import StagingDirective

DATA = "/data"
TOKEN = "/token.toml"
_PATH = "/job.json"
_STATE = "user.nvstore.job"


class State(enum.StrEnum):
    SAVED = "saved"
    """It holds nothing that would be missed."""
    UNSAVED = "unsaved"
    """The job has begun to run, and has not been staged out since."""
    KEPT = "kept"
    """That has failed, and the user has been told."""


@dataclass(frozen=True, slots=True)
class JobRecord:
    volume: Volume
    uid: int
    gid: int
    transfers: Sequence[StagingDirective]

    def save(self) -> None:
        fields = {"uid": self.uid, "gid": self.gid, "transfers": list(map(asdict, self.transfers))}
        with self.volume.replacing(_PATH, mode=0o600) as file:
            file.write(json.dumps(fields).encode())

    def state(self) -> State:
        if _STATE not in self.volume.listxattr("/"):
            return State.SAVED
        return State(self.volume.getxattr("/", _STATE).decode())

    def set_state(self, state: State) -> None:
        self.volume.setxattr("/", _STATE, state.encode())


def find(cluster: Cluster, name: str) -> JobRecord | None:
    """Return None unless there is such a volume, and it is a job's."""
    try:
        if (volume := cluster.volume(name)).lstat(_PATH).st_uid:
            return None
        fields = json.loads(volume.read(_PATH))
    except NotFound:
        return None
    transfers = [StagingDirective(**one) for one in fields["transfers"]]
    return JobRecord(volume, fields["uid"], fields["gid"], transfers)
