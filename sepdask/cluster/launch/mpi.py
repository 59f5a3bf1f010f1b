"""A cluster of the ranks of an MPI job, by dask-mpi: a scheduler, the driver, and workers."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dask
from distributed import Client, Security

from sepdask.cluster.launch.spec import ClusterSpec, interface_problem, require
from sepdask.cluster.launch.table import Table
from sepdask.cluster.local import NEVER_PAUSE, NO_DASHBOARD, SHORT_LOGS, UNWATCHED
from sepdask.cluster.resources import Capacity
from sepdask.errors import InputError, JobError, counted

_OTHER_RANKS = 2
_JOIN_SECONDS = 300


class MpiSpec(ClusterSpec):
    KEYS = ("memory", "interface", "tls")
    is_mpi = True

    def __init__(self, table: Table) -> None:
        self._memory = table.memory()
        self._interface = table.name("interface")
        self._tls = table.flag("tls", True)
        require("mpi", "dask_mpi", "mpi4py", *["cryptography"] * self._tls)
        self.planning = {"client": Capacity.of(1, 1, self._memory)}

    @contextmanager
    def started(self) -> Iterator[Client]:
        world = _world()
        self._check(world)
        with dask.config.set(UNWATCHED | SHORT_LOGS | self._shared_certificate(world)):
            if not self._take_role(world):
                sys.exit(0)
            with Client(dask.config.get("scheduler-address"), set_as_default=False) as client:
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
        return interface_problem(self._interface)

    def _shared_certificate(self, world: Any) -> dict[str, Any]:
        if not self._tls:
            return {}
        made = None if world.rank else Security.temporary()
        certificate, key = world.bcast(made and (made.tls_ca_file, made.tls_worker_key))
        settings = {"require-encryption": True, "tls.ca-file": certificate}
        for role in ("scheduler", "worker", "client"):
            settings |= {f"tls.{role}.cert": certificate, f"tls.{role}.key": key}
        return {f"distributed.comm.{name}": value for name, value in settings.items()}

    def _take_role(self, world: Any) -> bool:
        """True at once in the driver. The other ranks serve until it has finished."""
        from dask_mpi import initialize

        logging.getLogger("distributed").setLevel(logging.ERROR)
        # One that is under way when the job ends fails. The driver reports a real loss.
        logging.getLogger("distributed.worker").addFilter(
            lambda record: "scheduler during heartbeat" not in str(record.msg)
        )
        dask.config.update(dask.config.config, NEVER_PAUSE)
        try:
            return initialize(
                interface=self._interface,
                protocol="tls" if self._tls else "tcp",
                memory_limit=self._memory,
                worker_class="sepdask.cluster.local.ProcessWorker",
                worker_options=NO_DASHBOARD | {"death_timeout": _JOIN_SECONDS},
                exit=False,
                **NO_DASHBOARD,
            )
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
