"""Finding a Dask cluster, and mapping a function over it."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import cloudpickle
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes
from distributed import Client, Future, KilledWorker, WorkerPlugin, as_completed, get_worker
from distributed.system import MEMORY_LIMIT

from sepdask.engine.local import process_cluster, thread_cluster
from sepdask.errors import InputError, JobError, SepdaskError, whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")

# Python, Dask, zarr and numba take most of this before any data is read.
LEAST_MEMORY = 384 * 2**20
_TASKS_PER_THREAD = 2
_LARGEST_PLUGIN = 32 * 2**20
_RECOUNT_SECONDS = 2.0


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
            client = opened.enter_context(Client(cluster, set_as_default=False))
        elif client is None and (client := _current_client()) is None:
            cluster = opened.enter_context(thread_cluster(CPU_COUNT))
            client = opened.enter_context(Client(cluster, set_as_default=False))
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
    if client is not None and not (isinstance(client, Client) and client.status == "running"):
        raise InputError(f"client is {client!r}, but must be a running distributed.Client.")
    if local:
        _process_sizes(workers, memory)


def _process_sizes(workers: int | None, memory: str | int | None) -> tuple[int, int]:
    """The number of worker processes, and the bytes of each."""
    count = CPU_COUNT if workers is None else whole_number("workers", workers)
    if memory is None:
        return count, max(MEMORY_LIMIT // count, LEAST_MEMORY)
    try:
        limit = parse_bytes(memory)
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise InputError(f"memory is {memory!r}, but must be a size such as '2GiB'.") from None
    if limit < LEAST_MEMORY:
        raise InputError(
            f"memory is {memory!r}, but a worker needs at least {format_bytes(LEAST_MEMORY)}. "
            "Give a size with its unit, such as '2GiB'."
        )
    if workers is None:
        count = max(1, min(count, MEMORY_LIMIT // limit))
    return count, limit


def _current_client() -> Client | None:
    try:
        return Client.current()
    except ValueError:
        return None


def _reach(scheduler: str) -> Client:
    if not isinstance(scheduler, str) or not scheduler:
        raise InputError(f"scheduler is {scheduler!r}, but must be like 'tcp://host:8786'.")
    try:
        return Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler!r} ({error}). "
            "Check that it is running, and that the address is like 'tcp://host:8786'."
        ) from error


@dataclass(frozen=True)
class Capacity:
    """How many tasks a cluster runs at once, and the bytes that each may hold."""

    threads: int
    task_memory: int


def capacity(client: Client) -> Capacity:
    """Measure the cluster by its smallest worker. One with no workers yet counts as one core."""
    shares = []
    for worker in client.scheduler_info()["workers"].values():
        # By default Dask pauses a worker at 80% of its limit, and the libraries come first.
        usable = 0.75 * (worker["memory_limit"] or MEMORY_LIMIT // 2) - 0.7 * LEAST_MEMORY
        shares.append(max(int(usable / worker["nthreads"]), 0))
    return Capacity(_count_threads(client), min(shares, default=2**29))


def _count_threads(client: Client) -> int:
    return max(sum(client.nthreads().values()), 1)


def map_unordered(
    client: Client, function: Callable[..., Result], items: Iterable[Item], *shared: Any
) -> Iterator[tuple[Item, Result]]:
    """Yield ``(item, function(item, *shared))`` for each item, as the results arrive.

    Items are taken lazily and few are in flight. ``shared`` reaches each worker once.
    """
    name = getattr(function, "__name__", "task").strip("_<>")
    remaining = iter(items)
    in_flight: dict[Future, Item] = {}
    finished = as_completed(loop=client.loop)
    threads, counted = _count_threads(client), time.monotonic()
    with _sharing(client, _Shared(function, shared)) as handle:
        try:
            while True:
                if time.monotonic() - counted > _RECOUNT_SECONDS:
                    threads, counted = _count_threads(client), time.monotonic()
                room = max(_TASKS_PER_THREAD * threads + 1 - len(in_flight), 0)
                for item in islice(remaining, room):
                    key = f"{name}-{uuid.uuid4().hex}"
                    future = client.submit(_call, handle, _Opaque(item), key=key)
                    in_flight[future] = item
                    finished.add(future)
                if not in_flight:
                    return
                future = next(finished)
                yield in_flight.pop(future), _result(future)
        finally:
            if in_flight and client.status == "running":
                client.cancel(list(in_flight))


def hold(client: Client, values: Sequence[Any]) -> list[Future]:
    """Spread ``values`` over the workers, to stay there for many calls of `map_held`."""
    client.wait_for_workers(1)
    return client.scatter(list(values), hash=False)


def map_held(
    client: Client, function: Callable[..., Result], items: Sequence[Any], held: Sequence[Future]
) -> list[Result]:
    """``function(item, value)`` for each item and its held value, where that value is."""
    task = _Shared(function, ())
    pairs = zip(items, held, strict=True)
    futures = [client.submit(_call, task, _Opaque(i), value, pure=False) for i, value in pairs]
    return [_result(future) for future in futures]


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

    def is_large(self) -> bool:
        buffers: list[Any] = []
        header = cloudpickle.dumps(self, protocol=5, buffer_callback=buffers.append)
        return len(header) + sum(memoryview(b).nbytes for b in buffers) > _LARGEST_PLUGIN


@contextmanager
def _sharing(client: Client, shared: _Shared) -> Iterator[Future | str]:
    """Put ``shared`` on every worker, and yield the handle by which `_call` finds it.

    A plugin also reaches workers that restart or join later. Scattering suits large arrays,
    which the scheduler should not keep, and copies nothing within one process.
    """
    if client.scheduler.address.startswith("inproc") or shared.is_large():
        client.wait_for_workers(1)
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
        return _Opaque(shared.function(item.value, *held, *shared.arguments))
    except SepdaskError as error:
        return _Failure(type(error), error.args)


def _result(future: Future) -> Any:
    try:
        outcome = future.result()
    except KilledWorker as error:
        raise JobError(
            "Workers died repeatedly on one task, most likely for lack of memory. "
            "Give each worker more memory, or use smaller blocks."
        ) from error
    except CancelledError as error:
        raise JobError(f"The cluster dropped a task ({error}). Run the job again.") from error
    if isinstance(outcome, _Failure):
        raise outcome.kind(*outcome.arguments)
    return outcome.value
