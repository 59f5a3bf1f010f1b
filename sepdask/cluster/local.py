"""Dask clusters on this machine, which only the process that starts them can use."""

import asyncio
import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
from distributed import Client, Security, SpecCluster
from threadpoolctl import threadpool_limits

from sepdask.cluster.dask_internals import (
    LOOPBACK,
    LocalCluster,
    Nanny,
    ProcessWorker,
    Scheduler,
    Worker,
    name_in_process_addresses,
)

# Tasks leave nothing that Dask could spill, so a worker that paused would never resume.
NEVER_PAUSE = {"distributed": {"worker": {"memory": {"pause": False, "spill": False}}}}
# For debugging, Dask keeps the last 1,000 messages of each connection, and ours are batches.
SHORT_LOGS = {"distributed.admin.low-level-log-length": 10}
# Nobody sees Dask's profiles without a dashboard, and taking them costs a share of a core.
NO_PROFILING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
}


@contextmanager
def thread_cluster(threads: int) -> Iterator[SpecCluster]:
    """Start one worker inside this process. It shares the caller's arrays, and opens no port."""
    name_in_process_addresses()
    # No memory limit: the process also holds the caller's data, for which Dask would pause.
    options = {"nthreads": threads, "memory_limit": 0}
    with threadpool_limits(1):
        # This worker is silent only while the process is suspended, and nothing would replace it.
        with dask.config.set({"distributed.scheduler.worker-ttl": None}):
            cluster = start_cluster({"protocol": "inproc://"}, 1, Worker, options)
        with cluster:
            yield cluster


def process_cluster(workers: int, memory: int) -> SpecCluster:
    """Start single-threaded processes, each restarted if it dies or passes ``memory`` bytes.

    Other users can reach loopback too, so every port asks for a certificate that is made here.
    """
    network = {"protocol": "tls://", "host": LOOPBACK, "security": Security.temporary()}
    with dask.config.set(NO_PROFILING | SHORT_LOGS):
        config = copy.deepcopy(dask.config.merge(dask.config.config, NEVER_PAUSE))
    options = {
        "nthreads": 1,
        "memory_limit": memory,
        "worker_class": ProcessWorker,
        "config": config,
    }
    return start_cluster(network, workers, Nanny, options)


def start_cluster(
    network: dict[str, Any],
    workers: int = 0,
    worker_class: type = Worker,
    options: dict[str, Any] | None = None,
) -> SpecCluster:
    """Start a quiet scheduler, and ``workers`` with these ``options``. All take ``network``."""
    quiet = {"silence_logs": logging.CRITICAL}
    worker = {"cls": worker_class, "options": network | (options or {}) | quiet}
    # With no workers here, they come from other machines, and have to be checked.
    kind = LocalCluster if workers else SpecCluster
    with dask.config.set(NO_PROFILING | SHORT_LOGS):
        cluster = kind(
            scheduler={"cls": Scheduler, "options": network | {"port": 0}},
            workers=dict.fromkeys(range(workers), worker),
            security=network.get("security"),
            silence_logs=logging.CRITICAL,
        )
    loop: Any = cluster.loop
    loop.asyncio_loop.set_exception_handler(_log_loop_error)
    return cluster


def new_client(cluster: SpecCluster | str, security: Security | None = None) -> Client:
    with dask.config.set(SHORT_LOGS):
        return Client(cluster, set_as_default=False, security=security)


def in_process(client: Client) -> bool:
    """Whether the client's workers are threads of this process."""
    return client.scheduler.address.startswith("inproc")


def is_own(client: Client) -> bool:
    """Whether its workers are in this process or were started here, and so see the same files."""
    return in_process(client) or isinstance(client.cluster, LocalCluster)


def _log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log an event loop's error, except Dask's time-outs during shutdown."""
    is_late = "never retrieved" in context["message"]
    if not (is_late and isinstance(context.get("exception"), TimeoutError)):
        loop.default_exception_handler(context)
