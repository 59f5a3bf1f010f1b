"""A cluster of the ranks of an MPI job: a scheduler, the driver, and workers."""

import asyncio
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import dask
from distributed import Client, Security
from pydantic import model_validator

from sepdask.cluster.dask_internals import ProcessWorker, Scheduler
from sepdask.cluster.launch.spec import ClusterSpec, interface_problem, require
from sepdask.cluster.launch.table import Flag, Memory, Name
from sepdask.cluster.local import NEVER_PAUSE, NO_PROFILING, SHORT_LOGS, new_client
from sepdask.cluster.resources import Capacity
from sepdask.errors import InputError, JobError, counted

_SCHEDULER, _DRIVER, _OTHER_RANKS = 0, 1, 2
_JOIN_SECONDS = 300


class MpiSpec(ClusterSpec):
    """Rank 0 is the scheduler, rank 1 is the driver, and each other rank is a worker."""

    is_mpi = True

    memory: Memory = 2 * 2**30
    interface: Name | None = None
    tls: Flag = True

    @model_validator(mode="after")
    def _check_installed(self) -> Self:
        require(self.kind, "mpi4py")
        return self

    @property
    def planning(self) -> dict[str, Any]:
        return {"client": Capacity.of(1, 1, self.memory)}

    @contextmanager
    def started(self) -> Iterator[Client]:
        world = _world()
        self._check(world)
        security = world.bcast(Security.temporary() if self.tls and not world.rank else None)
        logging.getLogger("distributed").setLevel(logging.ERROR)
        with dask.config.set(NO_PROFILING | SHORT_LOGS):
            if world.rank != _DRIVER:
                self._serve(world, security)
                sys.exit(0)
            with new_client(world.bcast(None, root=_SCHEDULER), security) as client:
                try:
                    # Blocks are planned for those present, and a latecomer would miss the end.
                    _wait_for_ranks(client, world.size - _OTHER_RANKS)
                    yield client
                finally:
                    with suppress(OSError):
                        client.shutdown()

    def _check(self, world: Any) -> None:
        """All ranks refuse together, since one that left alone would leave the others waiting."""
        problems = [problem for problem in world.allgather(self._problem(world)) if problem]
        if problems and world.rank:
            sys.exit(0)
        if problems:
            raise InputError(problems[0])

    def _problem(self, world: Any) -> str | None:
        if world.size <= _OTHER_RANKS:
            return (
                f"cluster.kind is 'mpi', but the job has {counted(world.size, 'rank')}, and it "
                "needs at least 3: a scheduler, the driver and a worker. Start it like: "
                "mpirun -n 8 sepdask run JOB.toml. If you did, check that mpi4py was built for "
                "this mpirun's MPI."
            )
        return interface_problem(self.interface)

    def _serve(self, world: Any, security: Security | None) -> None:
        """Run this rank's scheduler or worker until the driver has finished."""
        protocol = "tls" if security else "tcp"
        network = {"interface": self.interface, "protocol": protocol, "security": security}

        async def run_scheduler() -> None:
            async with Scheduler(port=0, **network) as scheduler:
                world.bcast(scheduler.address, root=_SCHEDULER)
                await scheduler.finished()

        async def run_worker() -> None:
            address = world.bcast(None, root=_SCHEDULER)
            limits = {"nthreads": 1, "memory_limit": self.memory, "death_timeout": _JOIN_SECONDS}
            async with ProcessWorker(address, name=world.rank, **network, **limits) as worker:
                await worker.finished()

        # A heartbeat that is under way when the job ends fails. The driver reports a real loss.
        logging.getLogger("distributed.worker").addFilter(
            lambda record: "scheduler during heartbeat" not in str(record.msg)
        )
        dask.config.update(dask.config.config, NEVER_PAUSE)
        try:
            asyncio.run(run_scheduler() if world.rank == _SCHEDULER else run_worker())
        except Exception as error:
            # An ordinary exit would wait in MPI_Finalize for ranks that are waiting for this one.
            print(f"Error: MPI rank {world.rank} failed: {error!r}", file=sys.stderr, flush=True)
            world.Abort(1)
            raise


def _world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"cluster.kind is 'mpi', but mpi4py found no MPI library ({error}). "
            "Load your site's MPI module, or install Open MPI or MPICH."
        ) from error
    return MPI.COMM_WORLD


def _wait_for_ranks(client: Client, workers: int) -> None:
    try:
        client.wait_for_workers(workers, timeout=_JOIN_SECONDS)
    except TimeoutError as error:
        raise JobError(
            f"Not every MPI rank reached the scheduler ({error}). "
            "Set cluster.interface to a network that joins all nodes."
        ) from error
