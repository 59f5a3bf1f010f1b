"""Trying again after storage errors that may pass."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

PAUSES = (0.1, 0.4, 1.6, 6.4)
_PASSING_ERRNOS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.EMFILE,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENFILE,
    errno.ENOTCONN,
    errno.ESTALE,
}
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
# aiohttp's, by name, as it is installed only where URLs are read.
_PASSING_KINDS = {"ClientConnectionError", "ClientPayloadError"}


def with_retries(action: Callable[[], Result]) -> Result:
    """The result of ``action``, which must be safe to repeat."""
    for pause in PAUSES:
        try:
            return action()
        except Exception as error:
            if not _may_pass(error):
                raise
        # Unevenly, so that workers that failed together do not come back together.
        time.sleep(pause * random.SystemRandom().uniform(0.75, 1.25))
    return action()


def _may_pass(error: BaseException | None) -> bool:
    """A full disk, denied permission and damaged data do not."""
    if error is None:
        return False
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or getattr(error, "errno", None) in _PASSING_ERRNOS
        or getattr(error, "status", None) in _PASSING_STATUSES
        or any(kind.__name__ in _PASSING_KINDS for kind in type(error).__mro__)
        or _may_pass(error.__cause__)
    )
