"""Object stores, through fsspec."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec

from sepdask.errors import InputError, without_credentials

WRITABLE = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az"}
"""The schemes of object stores, each with its usual spelling."""


def filesystem(url: str) -> Any:
    """It caches no listings, as other machines write to the same places."""
    try:
        return fsspec.filesystem(url.partition("://")[0], use_listings_cache=False)
    except ImportError as error:
        raise InputError(
            f"{url} needs a package that is not installed ({error}). "
            "In a clone of sepdask, run: pip install '.[cloud]'"
        ) from None


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Each store's library has exception types of its own, which may hold secrets."""
    try:
        yield
    except OSError as error:
        if error.strerror is None:
            error.strerror = without_credentials(str(error)) or type(error).__name__
        raise
    except (InputError, MemoryError):
        raise
    except Exception as error:
        denied = "Credential" in type(error).__name__
        reason = without_credentials(str(error)) or type(error).__name__
        raise OSError(errno.EACCES if denied else errno.EIO, reason) from None
