"""Reading a job file, and checking all of it."""

import tomllib
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dask.utils import parse_timedelta
from pydantic import Field, field_validator

from sepdask.batch.faults import Faults, Table
from sepdask.batch.paths import anchored
from sepdask.batch.steps import Step, parse_steps
from sepdask.cluster.launch import ClusterSpec, parse_cluster
from sepdask.errors import InputError, MissingInputError, counted
from sepdask.storage.access import configured

FORMAT_VERSION = 1


@dataclass(frozen=True)
class JobFile:
    """``min_age`` is in seconds, if given. Object stores must be used inside ``storage()``."""

    folder: Path
    name: str
    inputs: list[str]
    min_age: float | None
    summary: str | None
    cluster: ClusterSpec
    storage: Callable[[], AbstractContextManager[Any]]
    steps: list[Step]


class _Document(Table):
    """The top level of a job file. Its tables are validated on their own."""

    version: Any = Field(None, validate_default=True)
    inputs: Any = Field(None, validate_default=True)
    min_age: Any = None
    summary: str | None = None
    cluster: Any = None
    storage: Any = None
    steps: Any = None

    @field_validator("version")
    @classmethod
    def _check_version(cls, value: object) -> int:
        if type(value) is not int or value != FORMAT_VERSION:
            found = "missing" if value is None else repr(value)
            raise InputError(f"version is {found}. Begin the file with: version = {FORMAT_VERSION}")
        return value

    @field_validator("inputs")
    @classmethod
    def _as_list(cls, value: object) -> list[str]:
        if value is None:
            raise InputError('inputs is missing. Above any [table], write: inputs = ["raw/*.tif"]')
        listed: list[Any] = value if isinstance(value, list) and value else [value]
        for item in listed:
            if not isinstance(item, str) or not item or "\0" in item:
                raise InputError(
                    f"inputs holds {item!r}, but must be paths, URLs or globs, in quotes."
                )
        return listed

    @field_validator("summary")
    @classmethod
    def _check_summary(cls, value: str) -> str:
        if not value.lower().endswith(".csv") or "://" in value:
            raise InputError(f"summary is {value!r}, but must be a local file that ends in .csv.")
        return value

    @field_validator("min_age")
    @classmethod
    def _as_seconds(cls, value: object) -> float:
        with suppress(KeyError, ValueError):
            if isinstance(value, str) and value[:1].isdigit() and value[-1].isalpha():
                return float(parse_timedelta(value))
        raise InputError(
            f"min_age is {value!r}, but must be a time with its unit, such as '30 minutes'."
        )


class _Storage(Table):
    """`configured` checks the values, and keeps any password in them out of its messages."""

    endpoint: Any = None
    anonymous: Any = None


def read_job_file(path: Path) -> JobFile:
    """Read a job file, or refuse it with a list of all its faults."""
    document = _read_toml(path)
    # Links are followed, so that the job is the same by whatever name it is called.
    folder = path.resolve().parent
    version = document.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"{path} is a job file of version {version}, and this sepdask reads version "
            f"{FORMAT_VERSION}. Upgrade sepdask."
        )
    faults = Faults()
    top = faults.validated(_Document, document)
    with faults.noted():
        cluster = parse_cluster(_table(document, "cluster"), folder)
    with ExitStack() as opened:
        with faults.noted(where := "[storage]: "):
            table = _table(document, "storage")
            faults.validated(_Storage, table, where)
            known = {key: table[key] for key in _Storage.model_fields if key in table}
            storage = partial(configured, **known)
            opened.enter_context(storage())
        steps = parse_steps(document.get("steps"), folder, faults)
    if faults or top is None:
        count = counted(len(faults), "fault")
        raise InputError("\n  ".join([f"{path} has {count}, so nothing was run:", *faults]))
    summary = top.summary and "".join(anchored(top.summary, folder))
    name = path.resolve().name
    return JobFile(folder, name, top.inputs, top.min_age, summary, cluster, storage, steps)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise MissingInputError(f"The job file {path} does not exist.") from None
    except OSError as error:
        raise InputError(f"The job file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The job file {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"The job file {path} is not valid TOML: {error}. Text goes in straight quotes, "
            "paths have forward slashes, and each step begins with [[steps]]."
        ) from None


def _table(document: dict[str, Any], key: str) -> dict[str, Any]:
    table = document.get(key, {})
    if not isinstance(table, dict):
        raise InputError(f"{key} must be a table: a line [{key}], with its keys below it.")
    return table
