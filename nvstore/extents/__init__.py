"""Storing and fetching extents on the storage daemons."""
