"""Wait for a cluster's tasks, with a time-out while it has no workers."""

import asyncio
import concurrent.futures
import logging
import queue
import time
from collections.abc import Sequence
from typing import Any

import dask
from dask.utils import format_time, parse_timedelta
from distributed import Client, Future

from sepdask.cluster.worker_checks import report_dismissed
from sepdask.errors import InputError, JobError

_SETTING, _VARIABLE = "sepdask.worker-timeout", "DASK_SEPDASK__WORKER_TIMEOUT"
# Workers from a batch queue can take this long to start, or to be replaced.
_DEFAULT_TIMEOUT = "4h"
_RECOUNT_SECONDS = 2.0
_POLL_SECONDS = 0.1
_QUIET_SECONDS = 300.0

logger = logging.getLogger(__name__)


def worker_timeout() -> float:
    """Return the seconds for which a cluster may have no worker."""
    value = dask.config.get(_SETTING, _DEFAULT_TIMEOUT)
    try:
        if (seconds := float(parse_timedelta(value))) > 0:
            return seconds
    except (ValueError, TypeError, KeyError, IndexError):
        pass
    raise InputError(
        f"{_VARIABLE} (or {_SETTING} in Dask's configuration) is {value!r}, "
        "but must be a time such as '30m' or '12h'."
    )


class ClusterMonitor:
    """Counts a cluster's threads now and then, and gives up if there are none for too long."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._timeout = worker_timeout()
        self._finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._empty_since: float | None = None
        self._count()

    def threads(self) -> int:
        interval = min(_RECOUNT_SECONDS, self._timeout / 4) if self._threads else _POLL_SECONDS
        if time.monotonic() - self._counted > interval:
            self._count()
        return self._threads

    def add(self, future: Future) -> None:
        future.add_done_callback(self._finished.put)

    def finished(self) -> list[Future]:
        """Return the futures that have finished since the last call, waiting for at least one."""
        started, reports = time.monotonic(), 0
        while True:
            try:
                first = self._finished.get(timeout=_POLL_SECONDS)
                return [first, *(self._finished.get() for _ in range(self._finished.qsize()))]
            except queue.Empty:
                threads, waited = self.threads(), time.monotonic() - started
                if waited > _QUIET_SECONDS * 2**reports:
                    logger.info("No task has finished for %.0f s, on %d threads", waited, threads)
                    reports += 1

    def gather(self, futures: Sequence[Future]) -> list[Any]:
        """Return the results. If a worker dies with one, wait until it is computed again."""
        gathering = self._client.gather(list(futures), asynchronous=True)
        loop: Any = self._client.loop
        results = asyncio.run_coroutine_threadsafe(gathering, loop.asyncio_loop)
        try:
            while concurrent.futures.wait([results], _POLL_SECONDS).not_done:
                self.threads()
            return results.result()
        finally:
            # Not results.cancel(), after which Dask would log an error for each future.
            if not results.done() and self._client.status == "running":
                self._client.cancel(futures)

    def _count(self) -> None:
        workers = self._ask()
        report_dismissed(self._client, workers)
        self._threads = sum(workers.values())
        self._counted = time.monotonic()
        if self._threads:
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = self._counted
        elif self._counted - self._empty_since > self._timeout:
            raise JobError(
                f"The cluster has had no workers for {format_time(self._timeout)}. Check why they "
                "stopped or did not start, and run the job again. To wait longer, set "
                f"{_VARIABLE} to a time such as '12h'."
            )

    def _ask(self) -> dict[str, Any]:
        try:
            return self._client.nthreads()
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError):
                raise
            raise JobError(
                "The connection to the Dask scheduler was lost. Check that it is running, "
                "and run the job again."
            ) from error


def wait_for_worker(client: Client) -> None:
    monitor = ClusterMonitor(client)
    while not monitor.threads():
        time.sleep(_POLL_SECONDS)
