"""One volume as a file system: the lease, caches, reader, writer and rounds."""
