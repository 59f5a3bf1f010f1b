"""Reading a job file, and checking all of it."""

import tomllib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dask.utils import parse_timedelta

from sepdask.batch.faults import Faults, unknown_key
from sepdask.batch.steps import Step, parse_steps
from sepdask.cluster.launch import ClusterSpec, parse_cluster
from sepdask.errors import InputError, MissingInputError
from sepdask.storage.access import configured

FORMAT_VERSION = 1
_KEYS = ("version", "inputs", "min_age", "cluster", "storage", "steps")
_STORAGE = ("endpoint", "anonymous")


@dataclass(frozen=True)
class JobFile:
    """``min_age`` is in seconds. Object stores must be used inside ``storage()``."""

    folder: Path
    inputs: list[str]
    min_age: float
    cluster: ClusterSpec
    storage: Callable[[], AbstractContextManager[Any]]
    steps: list[Step]


def read_job_file(path: Path) -> JobFile:
    document = _read_toml(path)
    # Links are followed, so that the job is the same by whatever name it is called.
    folder = path.resolve().parent
    faults = Faults()
    version = document.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"{path} is a job file of version {version}, and this sepdask reads version "
            f"{FORMAT_VERSION}. Upgrade sepdask."
        )
    if type(version) is not int or version != FORMAT_VERSION:
        found = "missing" if version is None else repr(version)
        faults.append(f"version is {found}. Begin the file with: version = {FORMAT_VERSION}")
    _known_keys(document, _KEYS, faults)
    with faults.noted():
        inputs = _inputs(document.get("inputs"))
    with faults.noted():
        min_age = _seconds("min_age", document.get("min_age", "0s"))
    with faults.noted():
        cluster = parse_cluster(_table(document, "cluster"), folder)
    with ExitStack() as opened:
        with faults.noted("[storage]: "):
            settings = _known_keys(_table(document, "storage"), _STORAGE, faults, "[storage]: ")
            storage = partial(configured, **settings)
            opened.enter_context(storage())
        steps = parse_steps(document.get("steps"), folder, faults)
    if faults:
        count = "1 fault" if len(faults) == 1 else f"{len(faults)} faults"
        raise InputError("\n  ".join([f"{path} has {count}, so nothing was run:", *faults]))
    return JobFile(folder, inputs, min_age, cluster, storage, steps)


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


def _inputs(value: object) -> list[str]:
    if value is None:
        raise InputError('inputs is missing. Above any [table], write: inputs = ["raw/*.tif"]')
    listed: list[Any] = value if isinstance(value, list) and value else [value]
    for item in listed:
        if not isinstance(item, str) or not item or "\0" in item:
            raise InputError(f"inputs holds {item!r}, but must be paths, URLs or globs, in quotes.")
    return listed


def _seconds(key: str, value: object) -> float:
    try:
        if isinstance(value, str) and value[:1].isdigit() and value[-1].isalpha():
            return float(parse_timedelta(value))
    except (KeyError, ValueError):
        pass
    raise InputError(f"{key} is {value!r}, but must be a time with its unit, such as '30 minutes'.")


def _known_keys(
    table: dict[str, Any], known: Sequence[str], faults: Faults, where: str = ""
) -> dict[str, Any]:
    """The values of the others are never shown, since people try to put their secrets there."""
    faults.extend(f"{where}{unknown_key(key, known)}" for key in table if key not in known)
    return {key: value for key, value in table.items() if key in known}
