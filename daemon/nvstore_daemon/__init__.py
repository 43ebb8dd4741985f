"""nvstored: the metadata server and the storage daemon."""
