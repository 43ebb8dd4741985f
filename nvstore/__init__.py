"""Software-defined NVMe storage for GPU clusters."""
