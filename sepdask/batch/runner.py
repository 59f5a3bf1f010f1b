"""Taking all the inputs of a job file through its steps, on one cluster."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from distributed import Client, Reschedule

from sepdask.batch import arrival
from sepdask.batch.inputs import find_inputs
from sepdask.batch.pipeline import Mode, Pipeline, StaleError
from sepdask.batch.reading import JobFile
from sepdask.batch.summary import SummaryFile
from sepdask.cluster.connect import capacity
from sepdask.cluster.executor import map_unordered
from sepdask.cluster.progress import progress
from sepdask.cluster.resources import Capacity
from sepdask.display import say
from sepdask.engine.prepared import output_state
from sepdask.errors import (
    InputError,
    JobError,
    SepdaskError,
    StoppedError,
    counted,
    without_credentials,
)
from sepdask.io.readers.locations import read_location
from sepdask.storage.access import store_of

logger = logging.getLogger(__name__)

# An input this small is one task, if there are enough such to keep a cluster busy.
_SMALL_VOXELS, _MIN_SMALL_INPUTS = 2**25, 8


class _ClusterError(Exception):
    """No input is to blame, so the run ends. Its cause is the real error."""


@dataclass
class Batch:
    """``signals`` are those received so far. The cluster is left for ``opened`` to close."""

    job: JobFile
    mode: Mode
    opened: ExitStack
    signals: Sequence[signal.Signals]
    client: Client | None = None
    is_cluster_lost: bool = False

    def run(self) -> list[Pipeline]:
        """Do what is not finished, write the summary, and return every input's state."""
        job, mode = self.job, self.mode
        summary = job.summary and SummaryFile.at(job.summary, job.name)
        if job.cluster.is_mpi and not mode.dry_run:
            self.client = self.opened.enter_context(job.cluster.started())
        listing = find_inputs(job)
        pipelines = {item: Pipeline.of(item, job.steps, mode) for item in listing.inputs}
        for item, problem in listing.inputs.items():
            with self._isolated(pipeline := pipelines[item]):
                if problem:
                    raise InputError(problem)
                self._survey(pipeline)
        todo = [each for each in pipelines.values() if each.error is None and each.pending]
        for finished in self._take_when_quiet(todo):
            pipelines[finished.input] = finished
        if summary and not (mode.dry_run or mode.part):
            summary.write(list(pipelines.values()), listing.archived())
        return list(pipelines.values())

    def _survey(self, pipeline: Pipeline) -> None:
        pipeline.survey()
        if pipeline.state == "finished" and not (self.mode.dry_run or self.mode.part):
            pipeline.tidy()

    def _take_when_quiet(self, todo: list[Pipeline]) -> Iterator[Pipeline]:
        """Without min_age, wait once for the inputs that were written a moment ago."""
        young: list[tuple[Pipeline, float]] = []

        def is_quiet(pipeline: Pipeline) -> bool:
            changed, min_age = self._last_change(pipeline), self.job.min_age
            if min_age is None:
                min_age = 0 if self.mode.dry_run else arrival.QUIET_SECONDS
            if min_age and time.time() - changed < min_age:
                pipeline.state = "waiting"
                young.append((pipeline, changed))
            return pipeline.state != "waiting"

        yield from self._take(todo, is_quiet)
        if not young or self.job.min_age is not None:
            return
        # By the files' own times, as a file server's clock may be ahead of ours.
        age = max(time.time() - max(changed for _, changed in young), 0)
        if (left := arrival.QUIET_SECONDS - age) > 0:
            say(f"Waiting {left:.0f} s for {counted(len(young), 'input')} that may be arriving")
            time.sleep(left)
        before = {pipeline.input: changed for pipeline, changed in young}
        waited = [pipeline for pipeline, _ in young]
        yield from self._take(waited, lambda each: self._last_change(each) == before[each.input])

    def _last_change(self, pipeline: Pipeline) -> float:
        if self.job.min_age == 0:
            return 0.0
        locations = pipeline.outside_images
        if self.job.min_age and store_of(pipeline.input.location) == "http":
            raise InputError("min_age cannot be used for it, as its files cannot be listed.")
        return max(map(arrival.last_change, locations), default=0.0)

    def _take(
        self, todo: list[Pipeline], is_quiet: Callable[[Pipeline], bool]
    ) -> Iterator[Pipeline]:
        """Run large inputs one at a time on the whole cluster, and small ones side by side."""
        may_share = len(todo) >= _MIN_SMALL_INPUTS and not (self.mode.dry_run or self.mode.part)
        small = []
        for pipeline in todo:
            with self._isolated(pipeline):
                if not is_quiet(pipeline):
                    continue
                if self.is_cluster_lost:
                    raise JobError("It was not tried, as the cluster has no workers. Run again.")
                if self.client is None:  # a cluster is started only for work that can succeed
                    pipeline.plan(self._planning)
                if self.mode.dry_run:
                    continue
                client = self._client()
                if may_share and _is_small(pipeline):
                    small.append(pipeline)
                else:
                    pipeline.run(client, progress=True)
        if small:
            yield from self._side_by_side(small)

    def _side_by_side(self, pipelines: list[Pipeline]) -> Iterator[Pipeline]:
        client = self._client()
        one_thread = replace(capacity(client), threads=1, worker_threads=1, in_process=True)
        for task in (task for pipeline in pipelines for task in pipeline.tasks):
            task.prepared = None  # it holds what this process opened
        results = map_unordered(client, _run_alone, pipelines, one_thread, self.job.storage)
        shown = progress("small inputs", len(pipelines), show=True, unit="inputs")
        with closing(results), shown as advance:
            for _, pipeline in results:
                with self._isolated(pipeline):
                    _check_visible(pipeline)
                advance(1)
                yield pipeline

    @contextmanager
    def _isolated(self, pipeline: Pipeline) -> Iterator[None]:
        """Note a failure of one input, so that the others go on."""
        try:
            with _noting_failure(pipeline):
                yield
        except _ClusterError as error:
            raise error.__cause__ or error from None
        if self.signals:  # compiled code may turn a stop into another error, or into none
            raise KeyboardInterrupt
        if pipeline.state == "failed":
            logger.error("%s failed: %s", pipeline.input.location, pipeline.error)
            self.is_cluster_lost = self._has_no_workers()

    @cached_property
    def _planning(self) -> dict[str, Any]:
        try:
            return self.job.cluster.planning  # which may have to ask a scheduler
        except Exception as error:
            raise _ClusterError from error

    def _client(self) -> Client:
        if self.client is None:
            try:
                self.client = self.opened.enter_context(self.job.cluster.started())
            except Exception as error:
                raise _ClusterError from error
        return self.client

    def _has_no_workers(self) -> bool:
        """If so, each remaining input would only wait for workers in its turn."""
        try:
            return self.client is not None and not self.client.nthreads()
        except (OSError, RuntimeError, AttributeError):  # a closed client has no scheduler
            return True


@contextmanager
def _noting_failure(pipeline: Pipeline) -> Iterator[None]:
    try:
        yield
    except StoppedError:
        raise KeyboardInterrupt from None
    except (_ClusterError, Reschedule):  # the second ends a task that was cancelled
        raise
    except StaleError as error:
        pipeline.state, pipeline.error = "stale", without_credentials(str(error))
    except Exception as error:  # whatever a file does to its reader
        pipeline.state, pipeline.error = "failed", _explained(error)


def _run_alone(
    pipeline: Pipeline, one_thread: Capacity, storage: Callable[[], AbstractContextManager[Any]]
) -> Pipeline:
    """On a worker, do all of an input's steps in this thread."""
    with storage(), _noting_failure(pipeline):
        pipeline.run(one_thread, progress=False)
    for task in pipeline.tasks:
        task.prepared = None
    return pipeline


def _is_small(pipeline: Pipeline) -> bool:
    with suppress(InputError):
        return math.prod(read_location(pipeline.input.location, None).pixels.shape) <= _SMALL_VOXELS
    return False


def _check_visible(pipeline: Pipeline) -> None:
    for task in pipeline.tasks:
        if (
            task.is_done
            and task.is_stored
            and task.step.keep
            and output_state(task.folder) == "new"
        ):
            raise JobError(
                f"A worker wrote {task.label}, but this machine cannot see it. "
                "Put the outputs on a file system that every worker shares."
            )


def _explained(error: Exception) -> str:
    text = without_credentials(str(error)).replace("--overwrite (overwrite=True)", "--redo")
    return text if isinstance(error, SepdaskError | OSError) else f"{type(error).__name__}: {text}"
