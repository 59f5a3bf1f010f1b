"""Finding a Dask cluster, and mapping a function over it."""

import itertools
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import dask
from dask.utils import format_bytes, parse_bytes
from distributed import Client, Future, KilledWorker, WorkerPlugin, get_worker

from sepdask.engine.limits import Capacity, usable_cores, usable_memory
from sepdask.engine.local import SHORT_LOGS, process_cluster, thread_cluster
from sepdask.engine.threads import single_threaded
from sepdask.engine.waiting import Watch, wait_for_worker, worker_timeout
from sepdask.engine.workload import LARGEST_PLUGIN, pickled_size
from sepdask.errors import InputError, JobError, SepdaskError, whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")

# Python, Dask, zarr and numba take most of this before any data is read.
LEAST_MEMORY = 384 * 2**20
EXPECTED_THREADS = "sepdask-expected-threads"
"""The scheduler's metadata that counts the threads of workers still in a batch queue too."""
_TASKS_PER_THREAD = 2
_UNSEEN_WORKER_MEMORY = 2 * 2**30


@contextmanager
def connect(
    client: Client | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
) -> Iterator[Client]:
    """Yield a client for the cluster that the arguments name, and close only what was opened.

    ``workers`` or ``memory`` (each worker's) start processes on this machine. With nothing
    given, the current Dask client is used, or else threads on this machine's usable cores.
    """
    check_cluster(client, workers=workers, scheduler=scheduler, memory=memory)
    with ExitStack() as opened:
        if scheduler is not None:
            client = opened.enter_context(_reach(scheduler))
        elif workers is not None or memory is not None:
            cluster = opened.enter_context(process_cluster(*_process_sizes(workers, memory)))
            client = opened.enter_context(_new_client(cluster))
        elif client is None and (client := _current_client()) is None:
            cluster = opened.enter_context(thread_cluster(usable_cores()))
            client = opened.enter_context(_new_client(cluster))
        yield client


def check_cluster(
    client: Client | None, *, workers: int | None, scheduler: str | None, memory: str | int | None
) -> None:
    """Refuse arguments that `connect` cannot use, without starting anything."""
    local = workers is not None or memory is not None
    if (client is not None) + (scheduler is not None) + local > 1:
        named = {"client": client, "scheduler": scheduler, "workers": workers, "memory": memory}
        given = " and ".join(name for name, value in named.items() if value is not None)
        raise InputError(
            f"{given} were given together, but a job runs on one cluster. Give a client, or a "
            "scheduler's address, or workers and memory to start processes on this machine."
        )
    is_running = isinstance(client, Client) and client.status == "running"
    if not (client is None or is_running or isinstance(client, Capacity)):
        raise InputError(f"client is {client!r}, but must be a running distributed.Client.")
    if local:
        _process_sizes(workers, memory)
    worker_timeout()


def _process_sizes(workers: int | None, memory: str | int | None) -> tuple[int, int]:
    """The number of worker processes, and the bytes of each, which together fit the machine."""
    total = usable_memory()
    limit = None if memory is None else _parse_memory(memory)
    if workers is None:
        count = max(1, min(usable_cores(), total // (limit or LEAST_MEMORY)))
    else:
        count = whole_number("workers", workers)
    if total // count < LEAST_MEMORY:
        raise InputError(
            f"{count} worker(s) need at least {format_bytes(LEAST_MEMORY)} each, but this process "
            f"may use {format_bytes(total)} in all. Use fewer workers, or get more memory."
        )
    return count, min(limit or total, total // count)


def _parse_memory(memory: str | int) -> int:
    try:
        limit = parse_bytes(memory)
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise InputError(f"memory is {memory!r}, but must be a size such as '2GiB'.") from None
    if limit < LEAST_MEMORY:
        raise InputError(
            f"memory is {memory!r}, but a worker needs at least {format_bytes(LEAST_MEMORY)}. "
            "Give a size with its unit, such as '2GiB'."
        )
    return limit


def _current_client() -> Client | None:
    try:
        return Client.current()
    except ValueError:
        return None


def _new_client(cluster: Any) -> Client:
    with dask.config.set(SHORT_LOGS):
        return Client(cluster, set_as_default=False)


def _reach(scheduler: str) -> Client:
    if not isinstance(scheduler, str) or not scheduler:
        raise InputError(f"scheduler is {scheduler!r}, but must be like 'tcp://host:8786'.")
    try:
        return _new_client(scheduler)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler!r} ({error}). "
            "Check that it is running, and that the address is like 'tcp://host:8786'."
        ) from error


def capacity(client: Client) -> Capacity:
    """Measure the cluster by its smallest worker. One with no workers yet counts as one core."""
    workers = list(client.scheduler_info()["workers"].values())
    hosts = Counter(worker["host"] for worker in workers)
    each = [
        Capacity.of(
            1,
            worker["nthreads"],
            worker["memory_limit"] or usable_memory() // hosts[worker["host"]],
            in_process=_in_process(client),
        )
        for worker in workers
    ]
    unseen = Capacity.of(1, 1, _UNSEEN_WORKER_MEMORY)
    smallest = min(each, key=lambda worker: worker.task_memory, default=unseen)
    expected = client.get_metadata(EXPECTED_THREADS, 1)
    return replace(smallest, threads=max(sum(worker.threads for worker in each), expected))


def planned_capacity(
    client: Client | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
) -> Capacity:
    """The capacity of the cluster that `connect` would give, without starting one.

    For a dry run, a `Capacity` may stand in for the client of a cluster that does not exist yet.
    """
    check_cluster(client, workers=workers, scheduler=scheduler, memory=memory)
    if isinstance(client, Capacity):
        return client
    if scheduler is not None:
        with _reach(scheduler) as reached:
            return capacity(reached)
    if workers is not None or memory is not None:
        count, limit = _process_sizes(workers, memory)
        return Capacity.of(count, 1, limit)
    if client := client or _current_client():
        return capacity(client)
    return Capacity.of(1, usable_cores(), usable_memory(), in_process=True)


def _in_process(client: Client) -> bool:
    return client.scheduler.address.startswith("inproc")


def map_unordered(
    client: Client, function: Callable[..., Result], items: Iterable[Item], *shared: Any
) -> Generator[tuple[Item, Result], None, None]:
    """Yield ``(item, function(item, *shared))`` for each item, as the results arrive.

    Items are taken lazily and few are in flight. ``shared`` reaches each worker once.
    """
    name = getattr(function, "__name__", "task").strip("_<>")
    # One group of tasks, as the scheduler keeps a few kilobytes of each group for good.
    group, numbers = f"{name}-{uuid.uuid4().hex}", itertools.count()
    remaining = iter(items)
    in_flight: dict[Future, Item] = {}
    watch = Watch(client)
    with _sharing(client, _Shared(function, shared)) as handle:
        try:
            while True:
                room = max(_TASKS_PER_THREAD * max(watch.threads(), 1) + 1 - len(in_flight), 0)
                # In batches, which grow as the driver falls behind, and cost far less for each.
                if batch := list(itertools.islice(remaining, room)):
                    keys = [(group, next(numbers)) for _ in batch]
                    hidden = list(map(_Opaque, batch))
                    futures = client.map(_call, [handle] * len(batch), hidden, key=keys)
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
    return _results(Watch(client), futures)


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
    if _in_process(client) or pickled_size(shared) > LARGEST_PLUGIN:
        wait_for_worker(client)
        yield client.scatter(shared, broadcast=True, hash=False)
        return
    name = f"sepdask-{uuid.uuid4().hex}"
    try:
        client.register_plugin(shared, name=name)
        yield name
    finally:
        if client.status == "running":
            # A worker may be dying, or never have loaded it: neither may hide the real outcome.
            with suppress(KeyError, OSError):
                client.unregister_worker_plugin(name)


def _call(handle: _Shared | str, item: _Opaque, *held: Any) -> _Opaque | _Failure:
    shared: Any = get_worker().plugins[handle] if isinstance(handle, str) else handle
    try:
        with single_threaded():
            return _Opaque(shared.function(item.value, *held, *shared.arguments))
    except SepdaskError as error:
        return _Failure(type(error), error.args)


def _results(watch: Watch, futures: list[Future]) -> list[Any]:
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
