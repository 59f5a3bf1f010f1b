"""Trying again after storage errors that may pass."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

PAUSES = (0.1, 0.4, 1.6, 6.4)
_PATIENT_REPEATS = 10
# Seconds after which no attempt begins, as one may itself wait for a time-out.
_LONGEST = {False: 30, True: 120}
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
PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
LOST_CONNECTIONS = {
    "ClientConnectionError",
    "ConnectionError",
    "HTTPClientError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TimeoutError",
}
"""The exceptions of Python, aiohttp, botocore and Azure."""


class StoreError(OSError):
    """A request to a store has failed for good: it has had its retries."""


def with_retries(action: Callable[[], Result], *, patient: bool = False) -> Result:
    """The result of ``action``, which must be safe to repeat. Patience outlasts a restart."""
    pauses = (*PAUSES, *PAUSES[-1:] * (_PATIENT_REPEATS if patient else 0))
    started = time.monotonic()
    for pause in pauses:
        try:
            return action()
        except Exception as error:
            if not is_transient(error) or time.monotonic() - started > _LONGEST[patient]:
                raise
        # Unevenly, so that workers that failed together do not come back together.
        time.sleep(pause * random.SystemRandom().uniform(0.75, 1.25))
    return action()


def is_transient(error: BaseException | None) -> bool:
    """A full disk, denied permission and damaged data do not."""
    if error is None or isinstance(error, StoreError):
        return False
    return (
        getattr(error, "errno", None) in _PASSING_ERRNOS
        or getattr(error, "status", None) in PASSING_STATUSES
        or is_kind(error, LOST_CONNECTIONS | {"ClientPayloadError"})
        or is_transient(error.__cause__)
    )


def is_kind(error: BaseException, names: set[str]) -> bool:
    """By name, as a store's library is installed only where its URLs are read."""
    return any(kind.__name__ in names for kind in type(error).__mro__)
