"""The NBD export of a block volume."""
