"""The metadata server: names, maps, leases and checkpoint rounds."""
