"""Connections that the adapters of a process share, and that last until it ends."""

import os

from nvstore.api.cluster import Cluster
from nvstore.api.link import ClusterLink
from nvstore.base.cluster_file import ClusterFile
from nvstore.fs.settings import Settings

AnyCluster = Cluster | str | os.PathLike[str] | None

_links: dict[tuple[ClusterFile, Settings], ClusterLink] = {}
"""Frameworks make an adapter for each save or file. They all share one lease for each volume."""


def shared_cluster(cluster: AnyCluster, settings: Settings | None = None) -> Cluster:
    """Return `cluster` itself, or the connection for its cluster file, which nobody may close."""
    if isinstance(cluster, Cluster):
        return cluster
    file = ClusterFile.load(cluster)
    key = (file, settings or Settings())
    return Cluster(_links.get(key) or _links.setdefault(key, ClusterLink(*key)), file)


def shared_link(cluster: AnyCluster) -> ClusterLink:
    """Like `shared_cluster`, for work that needs no lease. It connects to nothing."""
    return shared_cluster(cluster)._link
