"""`nvstore://VOLUME[@SNAPSHOT]/path` for fsspec, and so for pandas, PyArrow and `datasets`."""

from nvstore.fsspec.filesystem import NvstoreFileSystem

__all__ = ["NvstoreFileSystem"]
