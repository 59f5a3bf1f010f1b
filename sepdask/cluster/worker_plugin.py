"""The checks that run on a worker. They are sent as source, as it may have any sepdask or none."""

import asyncio
import logging
import pickle
from contextlib import suppress
from importlib import import_module
from typing import Any

from distributed import Status, WorkerPlugin
from distributed.protocol.pickle import dumps

_REINSTALL = "Install the same sepdask there, and restart it."


def code_problem(identity: str) -> str | None:
    """Say how this process's sepdask differs from ``identity``, if it does."""
    try:
        sepdask = import_module("sepdask")
    except Exception as error:
        return f"cannot import sepdask ({error}). {_REINSTALL}"
    try:
        from sepdask.cluster.code_version import IDENTITY as own
    except ImportError:
        own = f"{getattr(sepdask, '__version__', 'of no version')} (other code)"
    if own == identity:
        return None
    folder = next(iter(sepdask.__path__))
    return f"has sepdask {own} in {folder}, but this job runs {identity}. {_REINSTALL}"


async def answer(identity: str, probes: bytes, dask_worker: Any) -> tuple[str, str | None]:
    """Return the worker's id and its problem. One that restarts may keep its address."""
    return dask_worker.id, await _problem(identity, probes)


async def _problem(identity: str, probes: bytes) -> str | None:
    """Return why this worker cannot run the job, or None.

    The code is checked first, as only the same sepdask can unpickle ``probes``.
    """
    return code_problem(identity) or await asyncio.to_thread(_storage_problem, probes)


def _storage_problem(probes: bytes) -> str | None:
    return next(filter(None, (probe.problem() for probe in pickle.loads(probes))), None)


class WorkerCheck(WorkerPlugin):
    """Closes a worker that joins and is unfit. Dask gives it no task until `setup` returns."""

    def __init__(
        self, identity: str, probes: bytes, passed: set[str], client: str, topic: str
    ) -> None:
        self.identity, self.probes, self.passed = identity, probes, passed
        self.client, self.topic = client, topic

    async def setup(self, worker: Any) -> None:
        if worker.id in self.passed:
            return
        try:
            found = await _problem(self.identity, self.probes)
        except Exception as error:  # Dask would only log it, and let the worker in
            found = f"could not be checked ({error!r})."
        if found is None:
            return
        worker.log_event(self.topic, {"address": worker.address, "problem": found})
        if await self._job_is_running(worker):
            logging.getLogger("distributed.worker").error("Closing, as this worker %s", found)
            worker.status = Status.closing_gracefully  # in which no task starts
            worker.loop.add_callback(_leave, worker)

    async def _job_is_running(self, worker: Any) -> bool:
        """Whether the driver is still connected. One that is killed leaves this plugin behind."""
        client = self.client
        question = dumps(lambda dask_scheduler: client in dask_scheduler.clients)
        with suppress(Exception):
            return (await worker.scheduler.run_function(function=question))["result"] is not False
        return True


async def _leave(worker: Any) -> None:
    try:
        # Retiring hands back its tasks without counting a death against them.
        await worker.scheduler.retire_workers(workers=[worker.address], remove=True)
        await asyncio.sleep(1)  # a nanny that has not seen it start would start it again
    finally:
        await worker.close(reason="unfit-for-sepdask")
