"""Workers in the jobs of a batch system, with scripts written by dask-jobqueue."""

import math
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import dask
from distributed import Client, Security
from pydantic import Field, ValidationInfo, field_validator, model_validator

from sepdask.cluster.connect import EXPECTED_THREADS
from sepdask.cluster.dask_internals import WORKER_ENVIRONMENT
from sepdask.cluster.launch.batch_jobs import BatchJobs
from sepdask.cluster.launch.queues import SYSTEMS, Queue
from sepdask.cluster.launch.spec import ClusterSpec, interface_problem, require
from sepdask.cluster.launch.table import (
    Count,
    Flag,
    Lines,
    Memory,
    Name,
    RelativePath,
    Seconds,
    check_text,
    refusal,
    resolve_path,
)
from sepdask.cluster.local import NO_PROFILING, SHORT_LOGS, new_client, start_cluster
from sepdask.cluster.monitor import wait_for_worker
from sepdask.cluster.resources import Capacity
from sepdask.cluster.stopping import stoppable
from sepdask.errors import InputError, counted

_MAX_RETIRING_SECONDS = 600  # a worker retires this long before its walltime ends
_ENVIRONMENT = WORKER_ENVIRONMENT | {
    # Tasks leave nothing that Dask could spill, so a worker that paused would never resume.
    "DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__SPILL": "False",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}


class BatchSpec(ClusterSpec):
    """Workers in jobs of SLURM, PBS, LSF or SGE, with the scheduler in this process."""

    jobs: Count = 1
    workers_per_job: Count = 1
    memory: Memory = 2 * 2**30
    walltime: Seconds = Field(default="1h")  # type: ignore[assignment]
    queue: Name | None = None
    account: Name | None = None
    interface: Name | None = None
    setup: Lines = Field(default_factory=list)
    directives: Lines = Field(default_factory=list)
    python: str = sys.executable
    logs: RelativePath = Field(default="logs")  # type: ignore[assignment]
    tls: Flag = True

    @field_validator("python", mode="plain")
    @classmethod
    def _command_or_path(cls, value: Any, info: ValidationInfo) -> str:
        return str(resolve_path(value, info)) if "/" in check_text("python", value) else value

    @model_validator(mode="after")
    def _check_directives(self) -> Self:
        if not all(directive.startswith("-") for directive in self.directives):
            rule = 'a list of options, such as ["--qos=long"]'
            raise refusal("directives", self.directives, rule)
        has_slots = any(directive.startswith("-pe ") for directive in self.directives)
        if self.kind == "sge" and self.workers_per_job > 1 and not has_slots:
            rule = f'like ["-pe smp {self.workers_per_job}"], to get a core for each worker'
            raise refusal("directives", self.directives or None, rule)
        require(self.kind, "dask_jobqueue")
        return self

    @property
    def planning(self) -> dict[str, Any]:
        return {"client": Capacity.of(self.jobs * self.workers_per_job, 1, self.memory)}

    @contextmanager
    def started(self) -> Iterator[Client]:
        for command in SYSTEMS[self.kind].commands:
            if shutil.which(command) is None:
                raise InputError(
                    f"cluster.kind is {self.kind!r}, but {command} is not on the PATH. "
                    "Run this on a machine that can submit jobs."
                )
        if problem := interface_problem(self.interface):
            raise InputError(problem)
        # BatchJobs notices jobs that fail, so only the user can want a limit on the queue's wait.
        patience = {"sepdask.worker-timeout": dask.config.get("sepdask.worker-timeout", "3650d")}
        with ExitStack() as opened:
            opened.enter_context(stoppable("the job", lambda: False))
            opened.enter_context(_stop_on_sighup())
            opened.enter_context(dask.config.set(patience | NO_PROFILING | SHORT_LOGS))
            logs = self._new_logs()
            security = Security.temporary() if self.tls else None
            keys = opened.enter_context(_key_arguments(security, logs))
            network = {"protocol": "tls" if security else "tcp", "interface": self.interface}
            cluster = opened.enter_context(start_cluster(network | {"security": security}))
            client = opened.enter_context(new_client(cluster))
            client.set_metadata(EXPECTED_THREADS, self.jobs * self.workers_per_job)
            script = partial(self.script, cluster.scheduler_address, arguments=keys)
            queue = Queue(SYSTEMS[self.kind], logs)
            opened.enter_context(
                BatchJobs(client, queue, script, self.jobs, self.walltime).running()
            )
            print(
                f"Submitted {counted(self.jobs, f'{self.kind} job')}, and waiting for a worker. "
                f"The logs are in {logs}",
                file=sys.stderr,
            )
            wait_for_worker(client)
            yield client

    def script(self, scheduler: str, name: str, arguments: Sequence[str] = ()) -> str:
        """The script of a job whose workers' names start with ``name``."""
        # dask-jobqueue's classes quote nothing.
        job = _job_class(self.kind)(
            scheduler=shlex.quote(scheduler),
            name=name,
            job_name="sepdask-worker",
            cores=self.workers_per_job,
            processes=self.workers_per_job,
            memory=self.workers_per_job * self.memory,
            queue=self.queue,
            interface=self.interface,
            python=shlex.quote(self.python),
            shebang="#!/bin/bash -l" if self.setup else "#!/bin/bash",
            job_script_prologue=self._prologue(),
            worker_extra_args=[*map(shlex.quote, [*self._worker_arguments(), *arguments])],
            **self._resources(),
        )
        return job.job_script()

    def _resources(self) -> dict[str, Any]:
        system = SYSTEMS[self.kind]
        minutes = math.ceil(self.walltime / 60)
        clock = f"{minutes // 60:02}:{minutes % 60:02}"
        resources = {
            "walltime": clock if self.kind == "lsf" else f"{clock}:00",
            system.account_keyword: self.account,
            "job_extra_directives": [*system.directives, *self.directives],
        }
        if self.kind == "sge":
            resources["resource_spec"] = f"mem_free={math.ceil(self.memory / 2**20)}M"
        return resources

    def _prologue(self) -> list[str]:
        exports = " ".join(f"{name}={value}" for name, value in _ENVIRONMENT.items())
        # Dask imports code from its scratch folder, and the default one is shared by all users.
        scratch = 'DASK_TEMPORARY_DIRECTORY="${DASK_TEMPORARY_DIRECTORY:-$(mktemp -d)}"'
        start = ["set -e", f"cd {shlex.quote(str(Path.cwd()))}"]
        return [*start, *self.setup, f"export {exports} {scratch}"]

    def _worker_arguments(self) -> list[str]:
        notice = min(self.walltime / 5, _MAX_RETIRING_SECONDS)
        return [
            *("--lifetime", f"{self.walltime - notice:.1f}s"),
            *("--lifetime-stagger", f"{notice / 4:.2f}s"),
            *("--worker-class", "sepdask.cluster.dask_internals.BatchWorker"),
        ]

    def _new_logs(self) -> Path:
        """Make a folder that only its owner can read, as it also holds the workers' key."""
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self.logs))
        except OSError as error:
            raise InputError(
                f"cluster.logs is {self.logs}, which cannot be written ({error.strerror}). "
                "Name a folder that this machine and the workers share."
            ) from error


def _job_class(kind: str) -> Any:
    # Importing dask-jobqueue installs a handler of Ctrl-C that exits at once.
    with _keep_signal_handler(signal.SIGINT):
        from dask_jobqueue import lsf, pbs, sge, slurm

    return {"slurm": slurm.SLURMJob, "pbs": pbs.PBSJob, "lsf": lsf.LSFJob, "sge": sge.SGEJob}[kind]


@contextmanager
def _key_arguments(security: Security | None, folder: Path) -> Iterator[list[str]]:
    if security is None:
        yield []
        return
    texts = security.get_tls_config_for_role("worker")
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    try:
        certificate.write_text(texts["cert"])
        key.touch(0o600)
        key.write_text(texts["key"])
        yield [f"--tls-ca-file={certificate}", f"--tls-cert={certificate}", f"--tls-key={key}"]
    finally:
        certificate.unlink(missing_ok=True)
        key.unlink(missing_ok=True)


@contextmanager
def _keep_signal_handler(number: signal.Signals) -> Iterator[None]:
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        if signal.getsignal(number) is not handler:
            signal.signal(number, handler)


@contextmanager
def _stop_on_sighup() -> Iterator[None]:
    """Treat SIGHUP as SIGTERM, or a dropped SSH session would leave the jobs in the queue."""
    if sys.platform == "win32":  # which has no such signal
        yield
        return
    with _keep_signal_handler(signal.SIGHUP):
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
        yield
