"""pyfuse3, loaded after the hook that it has to bind to. Import it from here alone."""

import os
import sys

_flags = sys.getdlopenflags()
sys.setdlopenflags(_flags | os.RTLD_GLOBAL)
try:
    from nvstore_client.fuse import _hook as hook
finally:
    sys.setdlopenflags(_flags)

import pyfuse3  # noqa: E402

__all__ = ["hook", "pyfuse3"]
