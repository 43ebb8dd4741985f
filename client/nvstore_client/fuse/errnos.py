"""Every failure becomes an errno here, because any other exception would end the mount."""

import errno
import functools
import logging
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from nvstore.base.errors import Error
from nvstore_client.fuse.library import pyfuse3

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


def errno_for(error: Exception, operation: str) -> int:
    if not isinstance(error, Error):
        log.error("%s failed", operation, exc_info=error)
        return errno.EIO
    # The kernel takes ENOSYS to mean that it need never ask again, even for an fsync.
    known = error.errno in errno.errorcode and error.errno != errno.ENOSYS
    code = error.errno if known and error.errno else errno.EIO
    if code in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
        log.warning("%s failed: %s", operation, error)
    return code


def translate_errors(
    handler: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(handler)
    async def translating(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return await handler(*arguments, **keywords)
        except Exception as error:
            raise pyfuse3.FUSEError(errno_for(error, handler.__name__)) from None

    return translating
