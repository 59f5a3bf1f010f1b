"""Requests to a store through fsspec: each is retried, and fails in one of a few known ways."""

import errno
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec

from sepdask.errors import InputError, without_credentials
from sepdask.storage.access import SERVER_OPTIONS, Access, fsspec_options, store_of
from sepdask.storage.retries import (
    LOST_CONNECTIONS,
    StoreError,
    http_status,
    is_kind,
    is_transient,
    with_retries,
)

Result = TypeVar("Result")

AT_ONCE = 32
"""The most requests that one read or write has under way."""

UNREACHABLE = errno.ENOTCONN
"""The errno of a `StoreError` if the server does not answer. The others are EACCES (denied), EIO
(transient), ENOSPC (full), ENOSYS (not implemented) and EINVAL (any other refusal)."""

_NO_CREDENTIALS = {
    "ClientAuthenticationError",
    "DefaultCredentialsError",
    "NoCredentialsError",
    "PartialCredentialsError",
}
_REFUSALS = (errno.EACCES, errno.EINVAL, errno.ENOSYS)
_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_")

_opened: dict[Any, Any] = {}
_opening = threading.Lock()
# A server that has answered is probably restarting; one that never has is probably misspelt.
_answered: set[tuple[str, str | None]] = set()


def request(url: str, access: Access, action: Callable[[Any], Result]) -> Result:
    """Return ``action(filesystem)``. It raises FileNotFoundError only if the store says so."""
    server = _server(url, access)

    def attempt() -> Result:
        try:
            return action(filesystem(url, access))
        except (InputError, MemoryError):
            raise
        except Exception as error:
            failure = classify(error)
        raise failure  # out here, as the library's own exception may hold a secret

    try:
        result = with_retries(attempt, patient=server in _answered, about=url)
    except (FileNotFoundError, InputError):
        raise
    except OSError as error:
        if is_transient(error):
            _answered.discard(server)
        raise StoreError(error.errno, error.strerror) from None
    _answered.add(server)
    return result


def is_refusal(error: Exception) -> bool:
    """Whether the server refused the request, as opposed to failing.

    Only then may an optional file be taken to be absent.
    """
    return not isinstance(error, StoreError) or error.errno in _REFUSALS


def expect_answers(url: str, access: Access) -> None:
    """Retry patiently from the start: a worker may begin while the server is restarting."""
    _answered.add(_server(url, access))


def filesystem(url: str, access: Access) -> Any:
    """Return the fsspec file system, which is cached for each process and set of credentials."""
    store = store_of(url) or url.partition("://")[0]
    environment = tuple(os.environ[name] for name in os.environ if name.startswith(_VARIABLES))
    try:
        kind = fsspec.get_filesystem_class(store)
        in_url = kind._get_kwargs_from_urls(url) if store == "az" else {}
        key = (store, access, repr(in_url), os.getpid(), environment)
        with _opening:
            if key not in _opened:
                _opened[key] = kind(**_options(store, access) | in_url)
                if store == "s3":
                    _opened[key].retries = 1
            return _opened[key]
    except ImportError as error:
        raise InputError(
            f"{url} needs a package that is not installed ({error}). "
            "In a clone of sepdask, run: pip install '.[cloud]'"
        ) from None
    except ValueError as error:
        raise InputError(f"The store of {url} is not set up properly: {error}") from None


def _options(store: str, access: Access) -> dict[str, Any]:
    given = fsspec_options(store)
    # No listing is cached, as other machines write to the same places.
    options: dict[str, Any] = given | {"use_listings_cache": False, "skip_instance_cache": True}
    if access.server:
        options[SERVER_OPTIONS[store]] = access.server
    if access.anonymous:
        options |= {"token": "anon"} if store == "gs" else {"anon": True}
    if store == "s3":
        # Retries are ours, or the layers would multiply. Concurrency costs a HEAD for each GET.
        ours = {"max_pool_connections": AT_ONCE, "retries": {"total_max_attempts": 1}}
        client = {k: v for k, v in given.get("client_kwargs", {}).items() if k != "endpoint_url"}
        options |= {"config_kwargs": ours | given.get("config_kwargs", {}), "max_concurrency": 1}
        options |= {"client_kwargs": client}
    return options


def _server(url: str, access: Access) -> tuple[str, str | None]:
    store = store_of(url) or ""
    return store, url.split("/")[2] if store == "http" else access.server


def classify(error: Exception) -> OSError:
    """Convert any library's error to an OSError with a known errno and no credentials."""
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    reason = without_credentials(reason).partition("\n")[0]
    status = http_status(error)
    if status == 404 or (isinstance(error, FileNotFoundError) and not is_transient(error)):
        return FileNotFoundError(errno.ENOENT, "it does not exist")
    if status == 501:
        return OSError(errno.ENOSYS, f"the server does not implement the request ({reason})")
    if status == 507:
        return OSError(errno.ENOSPC, f"the store is full ({reason})")
    is_denied = isinstance(error, PermissionError) or reason.startswith("Forbidden")  # gcsfs
    if is_denied or status in (401, 403) or is_kind(error, _NO_CREDENTIALS):
        remedy = "check the credentials, or set SEPDASK_ANONYMOUS if the bucket is public"
        return OSError(errno.EACCES, f"access was denied ({reason}); {remedy}")
    if "CERTIFICATE_VERIFY_FAILED" in str(error):  # which each library wraps in its own way
        remedy = "check its address, and name a private authority in SSL_CERT_FILE or AWS_CA_BUNDLE"
        return OSError(errno.EACCES, f"the server is not trusted ({reason}); {remedy}")
    if is_kind(error, LOST_CONNECTIONS):
        return OSError(UNREACHABLE, f"the server does not answer ({reason}); check its address")
    # Others are bodies that were cut short, for which each library has its own type.
    is_answer = isinstance(error, OSError | ValueError | TypeError) or status is not None
    return OSError(errno.EIO if is_transient(error) or not is_answer else errno.EINVAL, reason)
