"""Settings for reaching a store. They hold no secrets, so each URL takes them to the workers."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

from fsspec.config import conf

from sepdask.errors import InputError

WRITABLE = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gs",
    "gcs": "gs",
    "az": "az",
    "abfs": "az",
    "abfss": "az",
}
"""The schemes of object stores, each with its usual spelling."""

STORES = WRITABLE | {"http": "http", "https": "http"}
_AZURE_ACCOUNT = re.compile(
    r"^(?:([^/:@]+)@\w+\.(?:dfs|blob)|\w+\.dfs)\.core\.windows\.net(?=/|$)", re.ASCII
)
_USER = re.compile(r"[^/]*(?:@|:.*@)", re.DOTALL)  # a secret key may hold a slash
_ANONYMOUS = "SEPDASK_ANONYMOUS"
_SERVER_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "gs": ("STORAGE_EMULATOR_HOST",),
    "az": ("AZURE_STORAGE_ACCOUNT_NAME",),
}
SERVER_OPTIONS = {"s3": "endpoint_url", "gs": "endpoint_url", "az": "account_name"}
"""What each store's library calls `Access.server`."""

# Not a context variable, as a job opens URLs in several threads.
_configured: list[tuple[str | None, bool | list[str]]] = [(None, False)]


@dataclass(frozen=True)
class Access:
    """A store's settings, without credentials. ``server`` is an endpoint, or Azure's account."""

    server: str | None = None
    anonymous: bool = False

    @classmethod
    def to(cls, url: str) -> "Access":
        """Return the settings for ``url``: from `configured`, fsspec or the environment."""
        store = store_of(url)
        if store not in SERVER_OPTIONS:
            return cls()
        _check_object_url(url, store)
        endpoint, anonymous = _configured[-1]
        options = fsspec_options(store)
        servers = [
            endpoint if store == "s3" else None,
            options.get(SERVER_OPTIONS[store]),
            options.get("client_kwargs", {}).get("endpoint_url"),
            *map(os.environ.get, _SERVER_VARIABLES[store]),
        ]
        anonymous = anonymous or _anonymous_by_environment()
        if isinstance(anonymous, list):
            anonymous = any(is_within(url, prefix) for prefix in anonymous)
        by_fsspec = options.get("anon") is True or options.get("token") == "anon"
        return cls(next(filter(None, servers), None), anonymous or by_fsspec)


@contextmanager
def configured(
    *, endpoint: str | None = None, anonymous: bool | list[str] = False
) -> Iterator[None]:
    """Apply these settings to URLs that are opened inside the block. Each URL keeps them.

    ``endpoint`` is the server of ``s3://``. ``anonymous`` is for every URL, or for those under
    the listed prefixes. None and False leave the choice to the environment.
    """
    if endpoint is not None:
        _check_endpoint(endpoint)
    if not isinstance(anonymous, bool):
        anonymous = _prefixes("anonymous", anonymous)
    _configured.append((endpoint, anonymous))
    try:
        yield
    finally:
        _configured.pop()


def store_of(location: object) -> str | None:
    """Return s3, gs, az or http; or None for a path or a URL of any other kind."""
    scheme, is_url, _ = str(location).partition("://")
    return STORES.get(scheme.lower()) if is_url else None


def is_within(url: str, prefix: str) -> bool:
    """Whether ``url`` is under ``prefix``. ``s3://open`` does not hold ``s3://open-later/a``."""
    inner, outer = (f"{text.partition('://')[2].rstrip('/')}/" for text in (url, prefix))
    return store_of(url) == store_of(prefix) and (outer == "/" or inner.startswith(outer))


def object_path(url: str) -> str:
    """Return the bucket and the key, as listings spell them: without Azure's account."""
    path = url.partition("://")[2]
    return _AZURE_ACCOUNT.sub(r"\1", path).lstrip("/") if store_of(url) == "az" else path


def fsspec_options(store: str) -> dict:
    """Return what fsspec's configuration holds for any of the store's schemes."""
    spellings = [scheme for scheme, usual in STORES.items() if usual == store]
    return {name: value for scheme in spellings for name, value in conf.get(scheme, {}).items()}


def _check_object_url(url: str, store: str) -> None:
    if _USER.match(object_path(url)):  # the libraries would show it as the bucket's name
        azure = " or abfs://container@account.dfs.core.windows.net/name" * (store == "az")
        raise InputError(
            f"A {store}:// URL has a user or a password, which belong in the environment. "
            f"Write it like {store}://bucket/name{azure}."
        )
    if store == "az" and "#" in url:  # adlfs would drop the rest, and so reach another blob
        raise InputError(f"{url} cannot be used, as a name on Azure must not hold a '#'.")


def _check_endpoint(endpoint: object) -> None:
    parts = urlsplit(endpoint if store_of(endpoint) == "http" else "")  # type: ignore[call-overload]
    if not parts.hostname or "@" in parts.netloc or parts.query:
        raise InputError(
            f"endpoint is {endpoint!r}, but must be like 'https://host:9000', with no user, "
            "password or query. Credentials come from the environment."
        )


def _anonymous_by_environment() -> bool | list[str]:
    value = os.environ.get(_ANONYMOUS, "").strip()
    if value.lower() in ("", "0", "false", "1", "true"):
        return value.lower() in ("1", "true")
    return _prefixes(_ANONYMOUS, [prefix.strip() for prefix in value.split(",")])


def _prefixes(name: str, value: object) -> list[str]:
    if isinstance(value, list) and all(store_of(prefix) in SERVER_OPTIONS for prefix in value):
        return list(value)
    raise InputError(
        f"{name} is {value!r}, but must be true, false, or a list of prefixes such as "
        "'s3://bucket/folder', which begin with s3://, gs:// or az://."
    )
