"""Finding or starting a Dask cluster, and measuring it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from dask.utils import format_bytes, parse_bytes
from distributed import Client

from sepdask.cluster.local import in_process, is_own, new_client, process_cluster, thread_cluster
from sepdask.cluster.monitor import worker_timeout
from sepdask.cluster.probes import input_probes, output_probe
from sepdask.cluster.resources import Capacity, usable_cores, usable_memory
from sepdask.cluster.scheduler import reach, refuse_credentials
from sepdask.cluster.worker_checks import check_scheduler, checking_workers
from sepdask.cluster.worker_logs import forwarding_logs
from sepdask.errors import InputError, counted, whole_number
from sepdask.io.image.image import Image
from sepdask.io.output.folder import OutputFolder

# Python, Dask, zarr and numba take most of this before any data is read.
MIN_MEMORY = 384 * 2**20
EXPECTED_THREADS = "sepdask-expected-threads"
_IS_MEMORY_GIVEN = "sepdask-is-memory-given"
"""The scheduler's metadata that counts the threads of workers still in a batch queue too."""
_DEFAULT_WORKER_MEMORY = 2 * 2**30


@contextmanager
def connect(
    client: Client | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    inputs: Iterable[Image | None] = (),
) -> Iterator[Any]:
    """Yield a client for the cluster that the arguments name, and close only what was opened.

    ``workers`` or ``memory`` (each worker's) start processes on this machine. With nothing
    given, the current Dask client is used, or else threads on this machine's usable cores.
    Its workers must have this sepdask, and see ``inputs``.

    A `Capacity` as the client yields None, for which the executor works in the calling thread.
    That is how a whole small job runs inside one task.
    """
    check_cluster(client, workers=workers, scheduler=scheduler, memory=memory)
    if isinstance(client, Capacity):
        yield None
        return
    with ExitStack() as opened:
        if scheduler is not None:
            client = opened.enter_context(reach(scheduler))
        elif workers is not None or memory is not None:
            cluster = opened.enter_context(process_cluster(*_process_sizes(workers, memory)))
            client = opened.enter_context(new_client(cluster))
            client.set_metadata(_IS_MEMORY_GIVEN, memory is not None)
            # Local workers import the code afresh, and it may have changed since we did.
            opened.enter_context(checking_workers(client, []))
        elif client is None and (client := _current_client()) is None:
            cluster = opened.enter_context(thread_cluster(usable_cores()))
            client = opened.enter_context(new_client(cluster))
        if not is_own(client):
            check_scheduler(client)
            opened.enter_context(checking_workers(client, input_probes(inputs)))
        opened.enter_context(forwarding_logs(client))
        yield client


def is_elsewhere(
    client: Client | None, *, workers: int | None, scheduler: str | None, memory: str | int | None
) -> bool:
    """Whether the workers that `connect` would give might see other files than this process."""
    if workers is not None or memory is not None or isinstance(client, Capacity):
        return False
    client = client or _current_client()
    return scheduler is not None or (client is not None and not is_own(client))


@contextmanager
def seeing_output(client: Client | None, folder: OutputFolder) -> Iterator[None]:
    """Admit only workers that see the output in ``folder``."""
    if client is None or is_own(client):
        yield
    else:
        with checking_workers(client, [output_probe(folder)]):
            yield


def check_cluster(
    client: object, *, workers: int | None, scheduler: str | None, memory: str | int | None
) -> None:
    """Refuse arguments that `connect` cannot use, without starting anything."""
    refuse_credentials(scheduler)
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
    """Return the number of worker processes and the bytes of each, which fit the machine."""
    total = usable_memory()
    limit = None if memory is None else parse_memory(memory)
    if workers is None:
        count = max(1, min(usable_cores(), total // (limit or MIN_MEMORY)))
    else:
        count = whole_number("workers", workers)
    if total // count < MIN_MEMORY:
        raise InputError(
            f"A worker needs at least {format_bytes(MIN_MEMORY)}, but this process may use "
            f"{format_bytes(total)} in all, for {counted(count, 'worker')}. "
            "Use fewer workers, or get more memory."
        )
    return count, min(limit or total, total // count)


def parse_memory(memory: str | int) -> int:
    """Return a worker's memory limit in bytes, or refuse it."""
    try:
        limit = parse_bytes(memory)
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise InputError(f"memory is {memory!r}, but must be a size such as '2GiB'.") from None
    if limit < MIN_MEMORY:
        raise InputError(
            f"memory is {memory!r}, but a worker needs at least {format_bytes(MIN_MEMORY)}. "
            "Give a size with its unit, such as '2GiB'."
        )
    return limit


def _current_client() -> Client | None:
    try:
        return Client.current()
    except ValueError:
        return None


def capacity(client: Client) -> Capacity:
    """Measure the cluster by its smallest worker. One with no workers yet counts as one core."""
    # Not scheduler_info(), which in some versions of Dask lists only five workers.
    workers = list(client.sync(client.scheduler.identity)["workers"].values())
    hosts = Counter(worker["host"] for worker in workers)
    each = [
        Capacity.of(
            1,
            worker["nthreads"],
            worker["memory_limit"] or usable_memory() // hosts[worker["host"]],
            in_process=in_process(client),
        )
        for worker in workers
    ]
    assumed = Capacity.of(1, 1, _DEFAULT_WORKER_MEMORY)
    smallest = min(each, key=lambda worker: worker.task_memory, default=assumed)
    expected = client.get_metadata(EXPECTED_THREADS, 1)
    is_limited = all(worker["memory_limit"] for worker in workers)
    return replace(
        smallest,
        threads=max(sum(worker.threads for worker in each), expected),
        is_memory_given=is_limited and client.get_metadata(_IS_MEMORY_GIVEN, True),
    )


def planned_capacity(
    client: Client | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
) -> Capacity:
    """Return the capacity of the cluster that `connect` would give, without starting one.

    For a dry run, a `Capacity` may stand in for the client of a cluster that does not exist yet.
    """
    check_cluster(client, workers=workers, scheduler=scheduler, memory=memory)
    if isinstance(client, Capacity):
        return client
    if scheduler is not None:
        with reach(scheduler) as reached:
            return capacity(reached)
    if workers is not None or memory is not None:
        count, limit = _process_sizes(workers, memory)
        return replace(Capacity.of(count, 1, limit), is_memory_given=memory is not None)
    if client := client or _current_client():
        return capacity(client)
    threads = Capacity.of(1, usable_cores(), usable_memory(), in_process=True)
    return replace(threads, is_memory_given=False)
