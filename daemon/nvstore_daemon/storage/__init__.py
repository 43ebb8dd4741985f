"""The storage daemon: keeps copies of extents on devices."""
