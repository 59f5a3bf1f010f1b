"""Mapping a function over a cluster."""

import itertools
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker, WorkerPlugin, get_worker

from sepdask.cluster.local import in_process
from sepdask.cluster.monitor import ClusterMonitor, wait_for_worker
from sepdask.cluster.resources import LARGEST_PLUGIN, pickled_size
from sepdask.cluster.threads import single_threaded
from sepdask.cluster.worker_checks import registered
from sepdask.errors import JobError, SepdaskError

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASKS_PER_THREAD = 2


def map_unordered(
    client: Client, function: Callable[..., Result], items: Iterable[Item], *shared: Any
) -> Generator[tuple[Item, Result], None, None]:
    """Yield ``(item, function(item, *shared))`` for each item, as the results arrive.

    Items are taken lazily and few are in flight. ``shared`` reaches each worker once.
    """
    with mapper(client, function, *shared) as map_over:
        yield from map_over(items)


@contextmanager
def mapper(
    client: Client, function: Callable[..., Result], *shared: Any
) -> Iterator[Callable[[Iterable[Any]], Generator[tuple[Any, Result], None, None]]]:
    """Yield `map_unordered` as a function of the items, for many calls with one ``shared``."""
    name = getattr(function, "__name__", "task").strip("_<>")
    # One group of tasks, as the scheduler keeps a few kilobytes of each group for good.
    keys = zip(itertools.repeat(f"{name}-{uuid.uuid4().hex}"), itertools.count())
    with _sharing(client, _Shared(function, shared)) as handle:
        yield partial(_map, client, handle, keys)


def _map(
    client: Client, handle: Future | str, keys: Iterator[tuple[str, int]], items: Iterable[Item]
) -> Generator[tuple[Item, Any], None, None]:
    remaining = iter(items)
    in_flight: dict[Future, Item] = {}
    watch = ClusterMonitor(client)
    try:
        while True:
            room = max(_TASKS_PER_THREAD * max(watch.threads(), 1) + 1 - len(in_flight), 0)
            # In batches, which grow as the driver falls behind, and cost far less for each.
            if batch := list(itertools.islice(remaining, room)):
                hidden, names = list(map(_Opaque, batch)), [next(keys) for _ in batch]
                futures = client.map(_call, [handle] * len(batch), hidden, key=names)
                in_flight.update(zip(futures, batch, strict=True))
                for future in futures:
                    watch.add(future)
            if not in_flight:
                return
            finished = watch.finished()
            for future, result in zip(finished, _results(watch, finished), strict=True):
                yield in_flight.pop(future), result
    finally:
        if in_flight and client.status == "running":
            client.cancel(list(in_flight))


def hold(client: Client, values: Sequence[Any]) -> list[Future]:
    """Spread ``values`` over the workers, to stay there for many calls of `map_held`."""
    wait_for_worker(client)
    return client.scatter(list(values), hash=False)


def map_held(
    client: Client, function: Callable[..., Result], items: Sequence[Any], held: Sequence[Future]
) -> list[Result]:
    """``function(item, value)`` for each item and its held value, where that value is."""
    task = _Shared(function, ())
    pairs = zip(items, held, strict=True)
    futures = [client.submit(_call, task, _Opaque(i), value, pure=False) for i, value in pairs]
    return _results(ClusterMonitor(client), futures)


class _Opaque:
    """Hides a value from Dask, which looks inside tuples, lists and dataclasses for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(frozen=True)
class _Failure:
    """An expected error as a result. If raised, the worker would log it with a traceback."""

    kind: type[SepdaskError]
    arguments: tuple[Any, ...]


class _Shared(WorkerPlugin):
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.arguments = arguments


@contextmanager
def _sharing(client: Client, shared: _Shared) -> Iterator[Future | str]:
    """Put ``shared`` on every worker, and yield the handle by which `_call` finds it.

    A plugin also reaches workers that restart or join later. Scattering suits large arrays,
    which the scheduler should not keep, and copies nothing within one process.
    """
    if in_process(client) or pickled_size(shared) > LARGEST_PLUGIN:
        wait_for_worker(client)
        yield client.scatter(shared, broadcast=True, hash=False)
        return
    name = f"sepdask-{uuid.uuid4().hex}"
    with registered(client, shared, name):
        yield name


def _call(handle: _Shared | str, item: _Opaque, *held: Any) -> _Opaque | _Failure:
    shared: Any = get_worker().plugins[handle] if isinstance(handle, str) else handle
    try:
        with single_threaded():
            return _Opaque(shared.function(item.value, *held, *shared.arguments))
    except SepdaskError as error:
        return _Failure(type(error), error.args)


def _results(watch: ClusterMonitor, futures: list[Future]) -> list[Any]:
    try:
        outcomes = watch.gather(futures)
    except KilledWorker as error:
        raise JobError(
            "Workers died repeatedly on one task, most likely for lack of memory. "
            "Give each worker more memory, or use smaller blocks."
        ) from error
    except CancelledError as error:
        raise JobError(f"The cluster dropped a task ({error}). Run the job again.") from error
    for outcome in outcomes:
        if isinstance(outcome, _Failure):
            raise outcome.kind(*outcome.arguments)
    return [outcome.value for outcome in outcomes]
