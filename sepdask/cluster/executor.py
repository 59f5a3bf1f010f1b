"""Running functions on a Dask cluster, for the engine and for every learner.

`Executor` maps a function over items. `Partitions` keeps data on the workers, to map and sum over
it many times. Both survive the loss of a worker, because Dask runs its tasks again elsewhere, so
a function must give the same result when it is repeated, and must not modify a partition.
With no client, both run in the calling thread.
"""

from __future__ import annotations

import functools
import itertools
import logging
import operator
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import dask
from dask.sizeof import sizeof
from distributed import Client, Future, KilledWorker, WorkerPlugin, get_worker

from sepdask.cluster.local import in_process
from sepdask.cluster.monitor import ClusterMonitor, wait_for_worker
from sepdask.cluster.resources import LARGEST_PLUGIN, pickled_size
from sepdask.cluster.threads import single_threaded
from sepdask.cluster.worker_checks import registered
from sepdask.errors import JobError, SepdaskError

Item = TypeVar("Item")
Result = TypeVar("Result")

logger = logging.getLogger(__name__)

_TASKS_PER_THREAD = 2
_NO_SIZE_WARNING = {"distributed.admin.large-graph-warning-threshold": "1TiB"}
# A task is logged as slow if it takes this many seconds, and this many times the mean so far.
_SLOW_SECONDS, _SLOW_FACTOR = 5.0, 4.0


class Executor:
    """A context manager that calls ``function(item, *shared)`` on the workers of ``client``.

    ``shared`` reaches each worker once, even one that restarts or joins later, so large data
    belongs there and not in the function or the items.
    """

    def __init__(self, client: Client | None, *shared: Any) -> None:
        self._client, self._shared = client, _Shared(shared)
        self._handle: Future | str = f"sepdask-{uuid.uuid4().hex}"
        self._token, self._numbers = uuid.uuid4().hex, itertools.count()
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        if self._client is None:
            return self
        if in_process(self._client) or pickled_size(self._shared) > LARGEST_PLUGIN:
            self._handle = _broadcast(self._client, self._shared)
        else:
            self._opened.enter_context(registered(self._client, self._shared, str(self._handle)))
        return self

    def __exit__(self, *_: object) -> None:
        self._handle = ""  # releases a broadcast value
        self._opened.close()

    def map(self, function: Callable[..., Result], items: Iterable[Any]) -> list[Result]:
        """Return the results in the order of ``items``."""
        results = {number: result for number, _, result in self._run(function, items)}
        return [results[number] for number in range(len(results))]

    def map_unordered(
        self, function: Callable[..., Result], items: Iterable[Item]
    ) -> Generator[tuple[Item, Result], None, None]:
        """Yield ``(item, result)`` as results arrive. Items are taken lazily, a few at a time."""
        for _, item, result in self._run(function, items):
            yield item, result

    def _run(
        self, function: Callable[..., Result], items: Iterable[Item]
    ) -> Generator[tuple[int, Item, Result], None, None]:
        remaining = enumerate(items)
        if (client := self._client) is None:
            yield from ((n, item, function(item, *self._shared.values)) for n, item in remaining)
            return
        in_flight: dict[Future, tuple[int, Item]] = {}
        monitor, timings = ClusterMonitor(client), _Timings()
        try:
            while True:
                room = max(_TASKS_PER_THREAD * max(monitor.threads(), 1) + 1 - len(in_flight), 0)
                # Batches grow as the driver falls behind, and cost far less for each task.
                if batch := list(itertools.islice(remaining, room)):
                    futures = self._submit(client, function, [item for _, item in batch])
                    in_flight.update(zip(futures, batch, strict=True))
                    for future in futures:
                        monitor.add(future)
                if not in_flight:
                    return
                finished = monitor.finished()
                for future, outcome in zip(finished, _gather(monitor, finished), strict=True):
                    number, item = in_flight.pop(future)
                    timings.add(function, item, outcome)
                    yield number, item, outcome.value
        finally:
            if in_flight and client.status == "running":
                client.cancel(list(in_flight))

    def _submit(self, client: Client, function: Callable[..., Any], items: list) -> list[Future]:
        # One group of tasks, as the scheduler keeps a few kilobytes of each group for good.
        keys = [(f"{_name(function)}-{self._token}", next(self._numbers)) for _ in items]
        calls = [_Box((function, item)) for item in items]
        with dask.config.set(_NO_SIZE_WARNING):
            return client.map(_call_on_item, calls, [self._handle] * len(calls), key=keys)


def map_unordered(
    client: Client | None, function: Callable[..., Result], items: Iterable[Item], *shared: Any
) -> Generator[tuple[Item, Result], None, None]:
    """`Executor.map_unordered`, with an executor that lasts for this call."""
    with Executor(client, *shared) as executor:
        yield from executor.map_unordered(function, items)


class Partitions:
    """A list of values that stay on the workers. Dask computes a lost one again.

    Its methods call ``function(partition, *items, **common)`` for each partition. As with the
    built-in `map`, ``items`` are that partition's element of each of ``iterables``.
    """

    def __init__(self, client: Client | None, parts: Sequence[Any]) -> None:
        self._client, self._parts = client, list(parts)

    @classmethod
    def scatter(cls, client: Client | None, values: Sequence[Any]) -> Partitions:
        """Spread ``values`` over the workers, one partition each."""
        if client is None:
            return cls(None, values)
        places = _round_robin(client, len(values))
        return cls(client, [_send(client, v, **at) for v, at in zip(values, places, strict=True)])

    def __len__(self) -> int:
        return len(self._parts)

    def __add__(self, other: Partitions) -> Partitions:
        return Partitions(self._client, self._parts + other._parts)

    def take(self, indices: Iterable[int | Sequence[int]]) -> Partitions:
        """Return the partitions at ``indices``. A nested list gives one partition of those."""
        parts = self._parts
        chosen = [[parts[j] for j in i] if isinstance(i, Sequence) else parts[i] for i in indices]
        return Partitions(self._client, chosen)

    def apply(
        self,
        function: Callable[..., Any],
        *iterables: Iterable,
        spread: bool = False,
        **common: Any,
    ) -> Partitions:
        """Return the results as partitions, without waiting for them.

        Each is made where its input is, or with ``spread`` on each worker in turn.
        """
        rows = list(zip(self._parts, *iterables, strict=True))
        if (client := self._client) is None:
            return Partitions(None, [function(*row, **common) for row in rows])
        places = _round_robin(client, len(rows)) if spread else [{}] * len(rows)
        # Small arguments go with each task, which saves a round trip.
        is_small = in_process(client) or len(rows) * pickled_size(common) < 2**20
        keywords = _Box(common) if is_small else _send(client, common, pins=False)
        token = uuid.uuid4().hex
        with dask.config.set(_NO_SIZE_WARNING):
            futures = [
                client.submit(
                    _call_on_partition,
                    _Box((function, items)),
                    keywords,
                    part,
                    key=(f"{_name(function)}-{token}", number),
                    **place,
                )
                for number, ((part, *items), place) in enumerate(zip(rows, places, strict=True))
            ]
        return Partitions(client, futures)

    def map(
        self, function: Callable[..., Result], *iterables: Iterable, **common: Any
    ) -> list[Result]:
        """Return the results here, in the order of the partitions."""
        return self.apply(function, *iterables, **common).gather()

    def sum(self, function: Callable[..., Any], *iterables: Iterable, **common: Any) -> Any:
        """Add the results in order, so that workers do not affect the bits. Tuples add by field."""
        return functools.reduce(_add, self.map(function, *iterables, **common))

    def gather(self) -> list[Any]:
        """Copy the partitions here."""
        if self._client is None:
            return list(self._parts)
        return [_unbox(part) for part in _gather(ClusterMonitor(self._client), self._parts)]


class _Box:
    """Hides a value from Dask, which looks for tasks inside tuples, lists and dataclasses.

    Dask runs a task where most ``nbytes`` of its inputs are.
    """

    def __init__(self, value: Any, nbytes: int = 0, seconds: float = 0, worker: str = "") -> None:
        self.value, self.nbytes, self.seconds, self.worker = value, nbytes, seconds, worker

    def __sizeof__(self) -> int:
        return self.nbytes


@dataclass(frozen=True)
class _Failure:
    """An expected error as a result. If it were raised, the worker would log a traceback."""

    kind: type[SepdaskError]
    arguments: tuple[Any, ...]


class _Shared(WorkerPlugin):
    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values


class _Timings:
    """Logs the tasks that take much longer than the others."""

    def __init__(self) -> None:
        self._count, self._total = 0, 0.0

    def add(self, function: Callable[..., Any], item: Any, outcome: _Box) -> None:
        mean = self._total / self._count if self._count else float("inf")
        if outcome.seconds > max(_SLOW_SECONDS, _SLOW_FACTOR * mean):
            message = "Slow task: %s took %.1f s on %s, where the mean is %.2f s, for %.300s"
            logger.info(message, _name(function), outcome.seconds, outcome.worker, mean, item)
        self._count, self._total = self._count + 1, self._total + outcome.seconds


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "task").strip("_<>")


def _add(a: Any, b: Any) -> Any:
    return tuple(map(operator.add, a, b)) if type(a) is tuple else a + b


def _round_robin(client: Client, count: int) -> list[dict[str, Any]]:
    """Return keywords for ``count`` calls of `Client.submit`, one worker after another."""
    wait_for_worker(client)
    places = [{"workers": [w], "allow_other_workers": True} for w in sorted(client.nthreads())]
    return list(itertools.islice(itertools.cycle(places or [{}]), count))


def _broadcast(client: Client, value: Any) -> Future:
    """Copy ``value`` to every worker. Within one process, nothing is copied."""
    wait_for_worker(client)
    return client.scatter(value, broadcast=True, hash=False)


def _send(client: Client, value: Any, *, pins: bool = True, **place: Any) -> Future:
    """Put ``value`` on a worker. With ``pins``, tasks that need it run on that worker.

    It goes as a task's argument, which the scheduler keeps, as scattered data dies with its
    worker. A value that is too large for the scheduler goes to every worker instead.
    """
    if in_process(client) or (size := pickled_size(value)) > LARGEST_PLUGIN:
        return _broadcast(client, _Box(value))
    with dask.config.set(_NO_SIZE_WARNING):
        return client.submit(_partition, _Box(value, size * pins), pure=False, **place)


def _partition(box: _Box) -> _Box:
    return box


def _call_on_item(call: _Box, handle: _Shared | str) -> _Box | _Failure:
    function, item = call.value
    shared: Any = get_worker().plugins[handle] if isinstance(handle, str) else handle
    return _call(lambda: function(item, *shared.values))


def _call_on_partition(call: _Box, keywords: _Box, part: Any) -> _Box | _Failure:
    function, items = call.value
    outcome = _call(lambda: function(_unbox(part), *items, **keywords.value))
    if isinstance(outcome, _Box):
        outcome.nbytes = sizeof(outcome.value)
    return outcome


def _call(action: Callable[[], Any]) -> _Box | _Failure:
    started = time.perf_counter()
    try:
        with single_threaded():
            value = action()
    except SepdaskError as error:
        return _Failure(type(error), error.args)
    return _Box(value, seconds=time.perf_counter() - started, worker=get_worker().address)


def _unbox(outcome: Any) -> Any:
    """Return the value of a box, or the values of a list of them. Raises a failure's error."""
    if isinstance(outcome, _Failure):
        raise outcome.kind(*outcome.arguments)
    return outcome.value if isinstance(outcome, _Box) else list(map(_unbox, outcome))


def _gather(monitor: ClusterMonitor, futures: list[Future]) -> list[_Box]:
    try:
        outcomes = monitor.gather(futures)
    except KilledWorker as error:
        raise JobError(
            "Workers died repeatedly on one task, most likely for lack of memory. "
            "Give each worker more memory, or use smaller blocks."
        ) from error
    except CancelledError as error:
        raise JobError(f"The cluster dropped a task ({error}). Run the job again.") from error
    _unbox(outcomes)  # raises the first failure
    return outcomes
