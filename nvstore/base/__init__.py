"""What every layer needs: errors, units, configs, buffers and checksums."""
