"""All-or-nothing checkpoints for torch.distributed.checkpoint. Needs `nvstore[torch]`."""

from nvstore.torch.reader import StorageReader
from nvstore.torch.sites import latest_checkpoint
from nvstore.torch.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter", "latest_checkpoint"]
