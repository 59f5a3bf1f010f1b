"""The base class of cluster descriptions, and those of local and running clusters."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from socket import gethostname
from typing import Any, ClassVar, Self

import dask
from distributed import Client
from distributed.utils import get_ip_interface
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from sepdask.cluster.connect import check_cluster, connect, planned_capacity
from sepdask.cluster.launch.table import (
    Count,
    Memory,
    RelativePath,
    check_text,
    refusal,
    resolve_path,
)
from sepdask.cluster.scheduler import TLS_KEYS, refuse_credentials
from sepdask.errors import InputError


class ClusterSpec(BaseModel, ABC):
    """A cluster that is described, and not yet started. Its fields are the table's keys.

    A validator's message starts with the key, and `parse_cluster` puts "cluster." before it.
    """

    model_config = ConfigDict(frozen=True, validate_default=True, defer_build=True)
    is_mpi: ClassVar[bool] = False
    """Whether every rank must enter `started`. Only one gets past it, and the others exit."""

    kind: str

    @property
    @abstractmethod
    def planning(self) -> dict[str, Any]:
        """Keywords for a job's dry run, which start and submit nothing."""

    @abstractmethod
    def started(self) -> AbstractContextManager[Client]:
        """Start or reach the cluster, and afterwards stop whatever was started."""


class LocalSpec(ClusterSpec):
    """Threads or processes on this machine."""

    workers: Count | None = None
    memory: Memory | None = None

    @model_validator(mode="after")
    def _fit_this_machine(self) -> Self:
        try:
            check_cluster(None, scheduler=None, **self.planning)
        except InputError as error:
            raise InputError(f"workers and memory do not fit: {error}") from None
        return self

    @property
    def planning(self) -> dict[str, Any]:
        return {"workers": self.workers, "memory": self.memory}

    def started(self) -> AbstractContextManager[Client]:
        return connect(**self.planning)


class SchedulerSpec(ClusterSpec):
    """A scheduler that is already running."""

    scheduler: str = Field(default=None)  # type: ignore[assignment]
    tls_ca_file: RelativePath | None = None
    tls_cert: RelativePath | None = None
    tls_key: RelativePath | None = None

    @field_validator("scheduler", mode="plain")
    @classmethod
    def _address_or_path(cls, value: Any, info: ValidationInfo) -> str:
        if value is None:
            raise refusal("scheduler", None, "an address like 'tls://host:8786', or a file")
        refuse_credentials(value)
        text = check_text("scheduler", value)
        return text if _is_address(text) else str(resolve_path(text, info))

    @field_validator(*TLS_KEYS.values())
    @classmethod
    def _exists(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        if path is not None and not path.is_file():
            raise InputError(f"{info.field_name} must be a file, and there is none at {path}.")
        return path

    @model_validator(mode="after")
    def _use_the_certificates(self) -> Self:
        is_secure = self.scheduler.startswith(("tls://", "wss://"))
        if self._settings and _is_address(self.scheduler) and not is_secure:
            rule = "a tls:// address, or the certificates go unused"
            raise refusal("scheduler", self.scheduler, rule)
        return self

    @property
    def _settings(self) -> dict[str, Any]:
        paths = {setting: getattr(self, key) for setting, key in TLS_KEYS.items()}
        given = {f"distributed.comm.tls.{name}": str(path) for name, path in paths.items() if path}
        # Required, as a scheduler file may turn out to hold an address without TLS.
        return given and given | {"distributed.comm.require-encryption": True}

    @property
    def planning(self) -> dict[str, Any]:
        with dask.config.set(self._settings):
            return {"client": planned_capacity(scheduler=self.scheduler)}

    @contextmanager
    def started(self) -> Iterator[Client]:
        with dask.config.set(self._settings), connect(scheduler=self.scheduler) as client:
            yield client


def _is_address(scheduler: str) -> bool:
    return "://" in scheduler or scheduler.rpartition(":")[2].isdecimal()


def require(kind: str, module: str) -> None:
    """Refuse a kind of cluster whose package is not installed."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"kind is {kind!r}, which needs {module}. "
            "In a clone of sepdask, run: pip install '.[hpc]'"
        )


def interface_problem(interface: str | None) -> str | None:
    """Return why this machine cannot listen on ``interface``, or None if it can."""
    try:
        if interface is not None:
            get_ip_interface(interface)
    except ValueError as error:
        return f"cluster.interface is {interface!r}, which {gethostname()} cannot use: {error}"
    return None
