"""Keeping a number of worker jobs in a batch queue."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from distributed import Client

from sepdask.cluster.launch.queues import Queue
from sepdask.errors import JobError, StoppedError

_TICK_SECONDS = 0.5
# A batch system is shared, so it is asked less and less often while nothing changes.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_USEFUL_SECONDS = 60.0
_ROUNDS = 3
_REFUSAL_SECONDS = 1800.0
# Some sites hold every new job for a moment, and an administrator may release one.
_STUCK_SECONDS = 300.0
_UNLISTED_SECONDS = 4 * 3600.0

logger = logging.getLogger(__name__)


@dataclass
class _Job:
    number: str
    joined: float | None = None
    seen: float = 0.0
    stuck_since: float | None = None

    def served(self) -> float:
        return 0.0 if self.joined is None else self.seen - self.joined


class BatchJobs:
    """Replaces each job that ends or is stuck, and gives up if too many do so without working."""

    def __init__(
        self, client: Client, queue: Queue, script: Callable[[str], str], size: int, walltime: int
    ) -> None:
        self._client, self._queue, self._script, self._size = client, queue, script, size
        self._useful = min(_USEFUL_SECONDS, walltime / 4)
        self._names = (f"job{number}" for number in itertools.count())
        self._jobs: dict[str, _Job] = {}
        self._ending = threading.Event()
        self._failures = 0
        self._informed = time.monotonic()  # when any job's state was last known
        self._refused_since: float | None = None
        self._error: Exception | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Submit the jobs, keep up their number meanwhile, and cancel them afterwards."""
        self._script("job")  # whatever this imports or refuses, it does so in the main thread
        try:
            # Signals interrupt only the main thread, so no job's number is lost on the way.
            with ThreadPoolExecutor(1) as thread:
                try:
                    thread.submit(self._fill).result()
                    thread.submit(self._keep)
                    yield
                finally:
                    self._ending.set()
        except Exception as error:
            if self._error is None or isinstance(error, StoppedError):
                raise
        finally:
            self._queue.cancel([job.number for job in self._jobs.values()])
        if self._error is not None:
            raise self._error

    def _fill(self) -> None:
        while len(self._jobs) < self._size and not self._ending.is_set():
            name = next(self._names)
            self._jobs[name] = _Job(self._queue.submit(self._script(name)))
            logger.info("Submitted batch job %s", self._jobs[name].number)

    def _keep(self) -> None:
        pause, asked, before = _SHORTEST_PAUSE, time.monotonic(), set[str]()
        try:
            while not self._ending.wait(_TICK_SECONDS):
                if (serving := self._serving()) != before:
                    pause, before = _SHORTEST_PAUSE, serving
                if len(serving) < self._size and time.monotonic() - asked > pause:
                    self._replace_ended(serving)
                    pause, asked = min(1.3 * pause, _LONGEST_PAUSE), time.monotonic()
        except Exception as error:
            # With no client, whatever the main thread waits for fails, and `running` says why.
            self._error = error
            self._client.close()

    def _serving(self) -> set[str]:
        """Return the names of the jobs that have a worker in the cluster."""
        workers = list(self._client.cluster.scheduler.aliases)
        names = {str(worker).partition("-")[0] for worker in workers} & self._jobs.keys()
        for job in map(self._jobs.__getitem__, names):
            job.seen = self._informed = time.monotonic()
            job.joined = job.joined or job.seen
        return names

    def _replace_ended(self, serving: set[str]) -> None:
        if (listed := self._queue.listed()) is None:
            if time.monotonic() - self._informed > _UNLISTED_SECONDS:
                raise JobError(
                    f"For {_UNLISTED_SECONDS / 3600:.0f} hours no worker has been running, and the "
                    "batch system has not listed its jobs. Check that it works, and run the job "
                    "again."
                )
            return
        self._informed = time.monotonic()
        for name, job in list(self._jobs.items()):
            state = None if name in serving else listed.get(job.number)
            job.stuck_since = (job.stuck_since or time.monotonic()) if state else None
            if job.stuck_since and time.monotonic() - job.stuck_since >= _STUCK_SECONDS:
                self._queue.cancel([job.number])
            elif name in serving or job.number in listed:
                continue
            logger.info("Batch job %s %s", job.number, f"is stuck ({state})" if state else "ended")
            del self._jobs[name]
            self._failures = 0 if job.served() >= self._useful else self._failures + 1
            if self._is_failing() and not serving and not self._jobs:
                raise JobError(self._why_failing(job, state))
        if not self._is_failing():
            self._refill()

    def _why_failing(self, last: _Job, state: str | None) -> str:
        if state:
            return (
                f"{self._failures} worker jobs in a row failed. The last, {last.number}, was stuck "
                f"in the queue as {state}, and was cancelled. Check cluster.queue, account, "
                "walltime, memory and directives against the site's limits, and that the nodes "
                "can write to cluster.logs. Then run the job again."
            )
        return (
            f"{self._failures} worker jobs in a row ended as soon as they started. Check "
            "cluster.setup, cluster.python and cluster.interface, and run the job again.\n"
            + self._queue.log_tail(last.number)
        )

    def _is_failing(self) -> bool:
        return self._failures >= _ROUNDS * self._size

    def _refill(self) -> None:
        """Submit the missing jobs. The script was accepted before, so a refusal is retried."""
        try:
            self._fill()
            self._refused_since = None
        except JobError:
            self._refused_since = self._refused_since or time.monotonic()
            if not self._jobs and time.monotonic() - self._refused_since > _REFUSAL_SECONDS:
                raise
