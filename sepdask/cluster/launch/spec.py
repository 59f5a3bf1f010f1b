"""What every kind of cluster offers, and the two kinds that need no other software."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from socket import gethostname
from typing import Any, ClassVar

import dask
from distributed import Client
from distributed.utils import get_ip_interface

from sepdask.cluster.connect import check_cluster, connect, planned_capacity
from sepdask.cluster.launch.table import Table
from sepdask.cluster.scheduler import TLS_KEYS, refuse_credentials
from sepdask.errors import InputError


class ClusterSpec(ABC):
    """A cluster that is described, and not yet started."""

    KEYS: ClassVar[tuple[str, ...]]
    is_mpi: ClassVar[bool] = False
    """Whether every rank must enter `started`. Only one gets past it, and the others exit."""

    planning: dict[str, Any]
    """Keywords for a job's dry run, which start and submit nothing."""

    @abstractmethod
    def __init__(self, table: Table) -> None: ...

    @abstractmethod
    def started(self) -> AbstractContextManager[Client]:
        """Start or reach the cluster, and afterwards stop whatever was started."""


class LocalSpec(ClusterSpec):
    """Threads or processes on this machine."""

    KEYS = ("workers", "memory")

    def __init__(self, table: Table) -> None:
        workers = table.count("workers") if "workers" in table.values else None
        memory = table.memory() if "memory" in table.values else None
        check_cluster(None, workers=workers, scheduler=None, memory=memory)
        self.planning = {"workers": workers, "memory": memory}

    def started(self) -> AbstractContextManager[Client]:
        return connect(**self.planning)


class SchedulerSpec(ClusterSpec):
    """A scheduler that is already running."""

    KEYS = ("scheduler", *TLS_KEYS.values())

    def __init__(self, table: Table) -> None:
        refuse_credentials(table.values.get("scheduler"))
        if (scheduler := table.text("scheduler")) is None:
            raise table.refusal("scheduler", "an address like 'tls://host:8786', or a file")
        is_address = "://" in scheduler or scheduler.rpartition(":")[2].isdecimal()
        self._scheduler = scheduler if is_address else str(table.path("scheduler"))
        self._settings: dict[str, Any] = {}
        for setting, key in TLS_KEYS.items():
            if (path := table.path(key)) is not None:
                if not path.is_file():
                    raise table.refusal(key, f"a file, and there is none at {path}")
                self._settings[f"distributed.comm.tls.{setting}"] = str(path)
        if self._settings:
            if is_address and not scheduler.startswith(("tls://", "wss://")):
                raise table.refusal("scheduler", "a tls:// address, or the certificates go unused")
            self._settings["distributed.comm.require-encryption"] = True  # for a file's address

    @property
    def planning(self) -> dict[str, Any]:  # type: ignore[override]
        with dask.config.set(self._settings):
            return {"client": planned_capacity(scheduler=self._scheduler)}

    @contextmanager
    def started(self) -> Iterator[Client]:
        with dask.config.set(self._settings), connect(scheduler=self._scheduler) as client:
            yield client


def require(kind: str, module: str) -> None:
    """Refuse a kind of cluster whose package is not installed."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"cluster.kind is {kind!r}, which needs {module}. "
            "In a clone of sepdask, run: pip install '.[hpc]'"
        )


def interface_problem(interface: str | None) -> str | None:
    """Why this machine cannot listen on ``interface``, if it cannot."""
    try:
        if interface is not None:
            get_ip_interface(interface)
    except ValueError as error:
        return f"cluster.interface is {interface!r}, which {gethostname()} cannot use: {error}"
    return None
