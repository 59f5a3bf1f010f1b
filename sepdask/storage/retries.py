"""Retrying after transient storage errors."""

import errno
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from sepdask.errors import without_credentials

Result = TypeVar("Result")

logger = logging.getLogger(__name__)

PAUSES = (0.1, 0.4, 1.6, 6.4)
_PATIENT_REPEATS = 10
# Seconds after which no attempt begins, as one may itself wait for a time-out.
_LONGEST = {False: 30, True: 120}
_TRANSIENT_ERRNOS = {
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
    getattr(errno, "EREMOTEIO", errno.EIO),  # only Linux has it
}
# Windows refuses to replace or remove a file while a viewer or a virus scanner has it open.
_TRANSIENT_WINERRORS = {5, 32, 33}
# Every server error but "not implemented", "version not supported" and "insufficient storage".
_TRANSIENT_STATUSES = {408, 429, *range(500, 600)} - {501, 505, 507}
LOST_CONNECTIONS = {
    "ClientConnectionError",
    "ConnectionError",
    "HTTPClientError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TimeoutError",
}
"""The names of such exceptions in Python, aiohttp, botocore and Azure."""


class StoreError(OSError):
    """A request to a store failed, even after any retries."""


def with_retries(action: Callable[[], Result], *, patient: bool = False, about: str = "") -> Result:
    """Return ``action()``, calling it again after a transient error, so it must be safe to repeat.

    ``patient`` retries for long enough to outlast a server's restart. ``about`` is for the log.
    """
    pauses = (*PAUSES, *PAUSES[-1:] * (_PATIENT_REPEATS if patient else 0))
    started = time.monotonic()
    for pause in pauses:
        try:
            return action()
        except Exception as error:
            if not is_transient(error) or time.monotonic() - started > _LONGEST[patient]:
                raise
            failure = without_credentials(f"{about} failed: {error}" if about else str(error))
        logger.info("Retrying in about %.1f s, after %s", pause, failure)
        # Unevenly, so that workers that failed together do not come back together.
        time.sleep(pause * random.SystemRandom().uniform(0.75, 1.25))
    return action()


def is_transient(error: BaseException | None) -> bool:
    """Whether a retry may succeed. A full disk, denied access and damaged data are permanent."""
    if error is None or isinstance(error, StoreError):
        return False
    return (
        getattr(error, "errno", None) in _TRANSIENT_ERRNOS
        or getattr(error, "winerror", None) in _TRANSIENT_WINERRORS
        or http_status(error) in _TRANSIENT_STATUSES
        or is_kind(error, LOST_CONNECTIONS | {"ClientPayloadError"})
        or is_transient(error.__cause__)
    )


def http_status(error: BaseException | None) -> int | None:
    """Return the status with which a server answered, from the error or from its cause."""
    if error is None:
        return None
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((n for n in found if isinstance(n, int)), None) or http_status(error.__cause__)


def is_kind(error: BaseException, names: set[str]) -> bool:
    """Like isinstance, but by name, as a store's library may not be installed."""
    return any(kind.__name__ in names for kind in type(error).__mro__)
