"""Dask clusters on this machine: loopback only, quiet, and with no dashboard."""

import asyncio
import copy
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, SpecCluster, Status, Worker
from distributed.comm import inproc
from threadpoolctl import threadpool_limits

_LOOPBACK = "127.0.0.1"
# Dask serves HTTP even with no dashboard, and on every interface unless given an address.
NO_DASHBOARD = {"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
# Tasks leave nothing that Dask could spill, so a worker that paused would never resume.
NEVER_PAUSE = {"distributed": {"worker": {"memory": {"pause": False, "spill": False}}}}
# Nobody sees Dask's profiles without a dashboard, and taking them costs a share of a core.
UNWATCHED = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "1s"}
# For debugging, Dask keeps the last 1,000 messages of each connection, and ours are batches.
SHORT_LOGS = {"distributed.admin.low-level-log-length": 10}
WORKER_ENVIRONMENT = {
    "BLOSC_NTHREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # With Dask's own setting, glibc maps and faults in fresh pages for every decoded chunk.
    "MALLOC_MMAP_THRESHOLD_": str(4 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(16 * 2**20),
}


@contextmanager
def thread_cluster(threads: int) -> Iterator[SpecCluster]:
    """One worker inside this process, which starts at once and shares its arrays."""
    # Left unset, Dask names in-process addresses by opening a socket towards a public host.
    inproc.global_manager._ip = inproc.global_manager._ip or _LOOPBACK
    # No memory limit: the process also holds the caller's data, for which Dask would pause.
    options = {"nthreads": threads, "memory_limit": 0}
    network = {"protocol": "inproc://"}
    with threadpool_limits(1), _cluster(_HastyWorker, 1, network, options) as cluster:
        yield cluster


def process_cluster(workers: int, memory: int) -> SpecCluster:
    """Single-threaded processes, each restarted if it dies or passes ``memory`` bytes."""
    network = {"protocol": "tcp://", "host": _LOOPBACK}
    with dask.config.set(UNWATCHED | SHORT_LOGS):
        config = copy.deepcopy(dask.config.merge(dask.config.config, NEVER_PAUSE))
    options = {
        "nthreads": 1,
        "memory_limit": memory,
        "worker_class": ProcessWorker,
        "config": config,
    }
    return _cluster(_Nanny, workers, network, options)


def new_client(cluster: SpecCluster | str) -> Client:
    with dask.config.set(SHORT_LOGS):
        return Client(cluster, set_as_default=False)


def in_process(client: Client) -> bool:
    return client.scheduler.address.startswith("inproc")


def is_own(client: Client) -> bool:
    """Whether its workers are in this process or were started here, and so see the same files."""
    return in_process(client) or isinstance(client.cluster, _OwnCluster)


def _cluster(
    worker_class: type, count: int, network: dict[str, Any], options: dict[str, Any]
) -> SpecCluster:
    common = network | NO_DASHBOARD
    quiet = {"silence_logs": logging.CRITICAL}
    worker = {"cls": worker_class, "options": common | options | quiet}
    with dask.config.set(UNWATCHED | SHORT_LOGS):
        cluster = _OwnCluster(
            scheduler={"cls": Scheduler, "options": common | {"port": 0}},
            workers=dict.fromkeys(range(count), worker),
            silence_logs=logging.CRITICAL,
        )
    loop: Any = cluster.loop
    loop.asyncio_loop.set_exception_handler(_report_unless_late)
    return cluster


def _report_unless_late(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Dask's batches wait with a time-out, which nobody collects if it falls as they close."""
    is_late = "never retrieved" in context["message"]
    if not (is_late and isinstance(context.get("exception"), TimeoutError)):
        loop.default_exception_handler(context)


class _OwnCluster(SpecCluster):
    """One that this module started."""


class _HastyWorker(Worker):
    async def close(self, *arguments: Any, **options: Any) -> Any:
        # A task that still runs was cancelled, and a job that is told to stop cannot wait for it.
        options["executor_wait"] = False
        return await super().close(*arguments, **options)


class ProcessWorker(_HastyWorker):
    async def start_unsafe(self) -> Worker:
        # Ctrl-C reaches the whole process group, but stopping is the driver's decision.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return await super().start_unsafe()


class _Nanny(Nanny):
    async def instantiate(self) -> Status:
        self.pre_spawn_env |= WORKER_ENVIRONMENT
        self.env |= WORKER_ENVIRONMENT
        with _SPAWNING.guard(list(self.pre_spawn_env)):
            return await super().instantiate()


class _Spawning:
    """Keeps the caller's script out of new processes, and their environment out of the caller.

    A spawned process imports the main script again, unless its module is named ``__main__``.
    Workers start together, so the first to begin saves the state and the last restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._starting = 0
        self._spec: ModuleSpec | None = None
        self._environment: dict[str, str | None] = {}

    @contextmanager
    def guard(self, variables: list[str]) -> Iterator[None]:
        main = sys.modules["__main__"]
        with self._lock:
            if not self._starting:
                self._spec = getattr(main, "__spec__", None)
                self._environment = {name: os.environ.get(name) for name in variables}
                main.__spec__ = ModuleSpec("__main__", None)
            self._starting += 1
        try:
            yield
        finally:
            with self._lock:
                self._starting -= 1
                if not self._starting:
                    main.__spec__ = self._spec
                    self._restore_environment()

    def _restore_environment(self) -> None:
        for name, value in self._environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


_SPAWNING = _Spawning()
