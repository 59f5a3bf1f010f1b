"""Reaching a running scheduler, by its address or its file, with TLS as Dask is configured."""

import json
import os
import re
import ssl

import dask
from distributed import Client, Security
from distributed.comm.core import CommClosedError

from sepdask.cluster.local import new_client
from sepdask.errors import InputError, MissingInputError
from sepdask.storage.local import expand_path

_CA, _CERTIFICATE, _KEY = "ca-file", "client.cert", "client.key"
TLS_KEYS = {_CA: "tls_ca_file", _CERTIFICATE: "tls_cert", _KEY: "tls_key"}
"""What a job file calls each of Dask's settings."""

# Dask's own protocols, or none. A path, such as /home/me@lab/scheduler.json, does not match.
_CREDENTIALS = re.compile(
    r"(?is)\s*(?:(?:tcp|tls|wss?|https?)://.*[@?]|(?!\w+://|\w:\\)[^/]*(?::.*[@?]|@[^/]*:))"
)


def reach(scheduler: str | os.PathLike[str]) -> Client:
    """Connect to a scheduler, or say why that fails."""
    refuse_credentials(scheduler)
    refuse_credentials(address := _address(scheduler))
    if dask.config.get("distributed.comm.require-encryption") and address.startswith("tcp://"):
        raise InputError(
            f"The scheduler at {address} does not use TLS, which the job file's certificates or "
            "Dask's configuration ask for. Start it with --protocol tls."
        )
    if address.startswith("tls://") and not dask.config.get("distributed.client.security-loader"):
        _check_certificates(address)
    try:
        return new_client(address)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(_connection_problem(address, error)) from error


def refuse_credentials(scheduler: object) -> None:
    """Refuse an address with a password or a token, which Dask's errors and logs would show."""
    text = str(scheduler)
    if _CREDENTIALS.match(text) and not os.access(text, os.F_OK):
        raise InputError(
            "scheduler holds a user, a password or a query, none of which Dask uses. "
            "Give it like 'tls://host:8786'; a client proves itself by a TLS certificate."
        )


def _address(scheduler: object) -> str:
    if not isinstance(scheduler, str | os.PathLike) or not scheduler:
        raise InputError(
            f"scheduler is {scheduler!r}, but must be an address like 'tcp://host:8786', "
            "or the path of a scheduler file."
        )
    text = os.fspath(scheduler)
    if "://" in text:
        return text
    path = expand_path(text)
    is_path = not isinstance(scheduler, str) or os.sep in text or text.endswith(".json")
    if not is_path and not path.is_file():
        return text  # such as host:8786
    try:
        address = json.loads(path.read_bytes())["address"]
    except FileNotFoundError:
        raise MissingInputError(
            f"The scheduler file {path} does not exist. Start the scheduler first, "
            "with: dask scheduler --scheduler-file FILE"
        ) from None
    except OSError as error:
        raise InputError(f"The scheduler file {path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        address = None
    if not isinstance(address, str) or not address:
        raise InputError(
            f"{path} is not a scheduler file, which is JSON with an address. "
            "Give the file that dask scheduler --scheduler-file wrote."
        )
    return address


def _setting(name: str) -> str:
    variable = name.upper().replace(".", "__").replace("-", "_")
    return (
        f"DASK_DISTRIBUTED__COMM__TLS__{variable} (distributed.comm.tls.{name} in Dask's YAML, "
        f"or cluster.{TLS_KEYS[name]} in a job file)"
    )


def _check_certificates(address: str) -> None:
    for name in (_CA, _CERTIFICATE, _KEY):
        value = dask.config.get(f"distributed.comm.tls.{name}", None)
        if not value and name != _KEY:  # which may be in the certificate's file
            raise InputError(
                f"{address} needs TLS certificates, but {_setting(name)} is not set. Set it, "
                "with the authority's certificate, the client's certificate and its key."
            )
        # Dask takes a value of several lines as the certificate itself.
        if value and "\n" not in str(value) and not os.access(str(value), os.R_OK):
            raise MissingInputError(
                f"{_setting(name)} is {value}, which does not exist or cannot be read."
            )
    try:
        Security().get_connection_args("client")
    except (OSError, ValueError) as error:
        raise InputError(
            f"The TLS certificates cannot be loaded ({error}). Check that they are PEM files, "
            f"and that {_setting(_KEY)} is the key of the client's certificate."
        ) from None


def _connection_problem(address: str, error: BaseException) -> str:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes) or (
        "CERTIFICATE_VERIFY_FAILED" in str(error)
    ):
        return (
            f"The certificate of the scheduler at {address} is not trusted ({error}). "
            f"Check that it is in date, and signed by the authority in {_setting(_CA)}."
        )
    # Dask retries a failure to connect, and raises these only if the other side hung up.
    if isinstance(error, CommClosedError | ssl.SSLError):
        if address.startswith("tls://"):
            return (
                f"The scheduler at {address} refused this client ({error}). Check that "
                f"{_setting(_CERTIFICATE)} is in date, and signed by the scheduler's authority."
            )
        return (
            f"The scheduler at {address} closed the connection ({error}). "
            "If it uses TLS, its address must begin with tls://."
        )
    return (
        f"No Dask scheduler answers at {address!r} ({error}). Check that it is running, "
        "and that the address is like 'tcp://host:8786', or 'tls://host:8786' with TLS."
    )
