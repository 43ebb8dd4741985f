"""The identity of a new cluster."""

import secrets

from nvstore.base.address import Address
from nvstore.base.cluster_file import ID_BYTES, KEY_BYTES, ClusterFile


def new_cluster_file(meta: Address) -> ClusterFile:
    return ClusterFile(secrets.token_bytes(ID_BYTES), secrets.token_bytes(KEY_BYTES), (meta,))
