"""Dask's servers as sepdask runs them, and every other use of Dask's private parts.

Dask's own scheduler and workers serve HTTP to anybody, even with TLS and no dashboard, and import
code from a scratch folder that all users share. These do neither.
"""

import atexit
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from typing import Any

import dask
import distributed
from distributed import Status
from distributed.comm import inproc
from distributed.deploy import Cluster

LOOPBACK = "127.0.0.1"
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


def name_in_process_addresses() -> None:
    """Use the loopback IP in Dask's in-process addresses.

    Dask would otherwise find an IP by opening a socket towards a public host.
    """
    inproc.global_manager._ip = inproc.global_manager._ip or LOOPBACK


def stop_if_cancelled() -> None:
    """End the calling task if it was cancelled, as Dask cannot interrupt a thread."""
    try:
        worker = distributed.get_worker()
    except ValueError:  # not in a task
        return
    task = worker.state.tasks.get(worker.get_current_task())
    closed = worker.status in (Status.closing, Status.closed)
    if closed or task is None or task.state == "cancelled":
        # Not an error: a worker that retires leaves its task to another.
        raise distributed.Reschedule


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="sepdask-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return folder


class _Private:
    """A mixin for Dask servers: no HTTP port, and a scratch folder private to this user."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        chosen = options.get("local_directory") or dask.config.get("temporary-directory", None)
        with dask.config.set({"temporary-directory": chosen or _scratch_folder().name}):
            super().__init__(*arguments, **options | {"dashboard": False})

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        pass


class Scheduler(_Private, distributed.Scheduler):
    """A scheduler with no HTTP port."""


class Worker(_Private, distributed.Worker):
    """A worker with no HTTP port, which closes without waiting for its running tasks."""

    async def close(self, *arguments: Any, **options: Any) -> Any:
        # A task that still runs was cancelled, and a job that is told to stop cannot wait for it.
        options["executor_wait"] = False
        return await super().close(*arguments, **options)


class BatchWorker(_Private, distributed.Worker):
    """A worker with no HTTP port, which lets its running tasks end when it retires."""


class ProcessWorker(Worker):
    """A worker that ignores Ctrl-C, so that only the driver decides when to stop."""

    async def start_unsafe(self) -> distributed.Worker:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return await super().start_unsafe()


class Nanny(_Private, distributed.Nanny):
    """Starts a worker process with `WORKER_ENVIRONMENT`, and without the caller's script."""

    async def instantiate(self) -> Status:
        self.pre_spawn_env |= WORKER_ENVIRONMENT
        self.env |= WORKER_ENVIRONMENT
        with _SPAWNING.guard(list(self.pre_spawn_env)):
            return await super().instantiate()


class LocalCluster(distributed.SpecCluster):
    """A cluster whose workers were started here, and are waited for when they restart.

    Dask's closes a nanny whose new worker takes 15 s to join, as it may on a busy machine.
    """

    _update_worker_status = Cluster._update_worker_status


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
