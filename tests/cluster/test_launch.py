import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import sepdask as sd
from sepdask.cluster.launch import batch_jobs, parse_cluster
from sepdask.cluster.launch.queues import SYSTEMS, Queue
from sepdask.cluster.local import start_cluster
from sepdask.errors import InputError, JobError


@pytest.fixture
def _hpc():
    if not find_spec("dask_jobqueue"):
        pytest.skip("needs the hpc extra")


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("slurm", "must be a table"),
        ({"kind": "slrum"}, "cluster.kind .* Did you mean 'slurm'"),
        ({"worker": 2}, "cluster.worker .* Did you mean 'workers'"),
        ({"jobs": 2}, "belongs to kind slurm, pbs, lsf, sge"),
        ({"workers": True}, "cluster.workers is True"),
        ({"memory": 4}, "cluster.memory is 4"),
        ({"kind": "scheduler"}, "cluster.scheduler is missing"),
        ({"kind": "scheduler", "scheduler": "s.json", "tls_key": "k"}, "cluster.tls_key .* none"),
        ({"kind": "scheduler", "scheduler": "tcp://a:1", "tls_key": __file__}, "tls:// address"),
        ({"kind": "scheduler", "scheduler": "a:1", "tls_key": __file__}, "tls:// address"),
        ({"kind": "slurm", "jobs": 0}, "cluster.jobs is 0"),
        *(
            ({"kind": "slurm", "walltime": value}, "cluster.walltime")
            for value in (90, "90", "1:30", "0h", "-1h", "01:75:00")
        ),
        *(
            ({"kind": "pbs", key: value}, f"cluster.{key}")
            for key in ("queue", "account", "interface")
            for value in ("a b", "a'", 'a"', "a\n", "$(a)", "-a", "", 3)
        ),
        ({"kind": "lsf", "setup": "module load x"}, "cluster.setup .* a list"),
        ({"kind": "lsf", "directives": ["-a\nb"]}, "cluster.directives .* one line"),
        ({"kind": "slurm", "directives": ["#SBATCH -x"]}, "list of options"),
        ({"kind": "sge", "workers_per_job": 4}, "-pe smp 4"),
        ({"kind": "mpi", "tls": "no"}, "cluster.tls is 'no'"),
    ],
)
def test_bad_tables_are_refused_by_key(table, message, tmp_path):
    with pytest.raises(InputError, match=message):
        parse_cluster(table, tmp_path)


@pytest.mark.parametrize(("kind", "module"), [("slurm", "dask_jobqueue"), ("mpi", "mpi4py")])
def test_a_missing_extra_names_its_command(kind, module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"pip install '\.\[hpc\]'"):
        parse_cluster({"kind": kind}, tmp_path)


def test_a_scheduler_file_is_relative_to_the_job_file(tmp_path):
    with start_cluster({"host": "127.0.0.1"}) as cluster:
        (tmp_path / "s.json").write_text(f'{{"address": "{cluster.scheduler_address}"}}')
        spec = parse_cluster({"kind": "scheduler", "scheduler": "s.json"}, tmp_path)
        with spec.started() as client:
            assert client.scheduler.address == cluster.scheduler_address


@pytest.mark.usefixtures("_hpc")
def test_a_dry_run_plans_for_the_queue_and_not_for_this_machine(tmp_path, make_model):
    table = {"kind": "slurm", "jobs": 50, "workers_per_job": 8, "memory": "4TiB"}
    planning = parse_cluster(table, tmp_path).planning
    image = np.ones((8, 8), np.uint8)
    plan = sd.segment(image, make_model("yx"), tmp_path / "o.zarr", dry_run=True, **planning)
    assert plan.threads == 400
    assert planning["client"].task_memory > 3 * 2**40
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("_hpc")
@pytest.mark.parametrize(
    ("kind", "prefix", "expected"),
    [
        ("slurm", "#SBATCH", ["-p q", "-A lab", "--cpus-per-task=4", "--mem=12G", "-t 25:30:00"]),
        ("pbs", "#PBS", ["-q q", "-A lab", "-l select=1:ncpus=4:mem=12GB", "-l walltime=25:30:00"]),
        ("lsf", "#BSUB", ["-q q", '-P "lab"', "-n 4", '-R "span[hosts=1]"', "-W 25:30"]),
        ("sge", "#$", ["-q q", "-P lab", "-l mem_free=3072M", "-l h_rt=25:30:00", "-V"]),
    ],
)
def test_scripts_ask_for_the_resources_and_quote_paths(
    kind, prefix, expected, tmp_path, monkeypatch
):
    folder = tmp_path / 'it\'s a "$(b)" 100%'
    program(folder / "my python", 'printf "%s\\n" "$PWD" "$OMP_NUM_THREADS" "$GREETING" "$@"')
    monkeypatch.chdir(folder)
    table = {
        **{"kind": kind, "workers_per_job": 4, "memory": "3GiB", "walltime": "1-01:30:00"},
        **{"queue": "q", "account": "lab", "directives": ["-pe smp 4"], "python": "./my python"},
        "setup": ["export GREETING='a b' OMP_NUM_THREADS=9"],
    }
    handler = signal.getsignal(signal.SIGINT)
    script = parse_cluster(table, folder).script("tls://[::1]:1", "job0", [f"--tls-key={folder}"])
    assert signal.getsignal(signal.SIGINT) is handler
    header = script.partition("\nset -e\n")[0].splitlines()
    assert {f"{prefix} {line}" for line in [*expected, "-pe smp 4"]} <= set(header)

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    ran = subprocess.run(["bash"], input=script, cwd="/", capture_output=True, text=True)
    where, threads, greeting, *words = ran.stdout.splitlines()
    assert (Path(where), threads, greeting) == (folder, "1", "a b")
    assert {"tls://[::1]:1", f"--tls-key={folder}"} <= set(words)
    after = dict(pairwise(words))
    assert (after["--nworkers"], after["--nthreads"]) == ("4", "1")
    assert after["--worker-class"] == "sepdask.cluster.dask_internals.BatchWorker"
    assert after["--memory-limit"] == "3.00GiB"
    assert float(after["--lifetime"][:-1]) + float(after["--lifetime-stagger"][:-1]) < 25.5 * 3600


@pytest.mark.parametrize(
    ("kind", "accepted", "listing"),
    [
        ("slurm", "You have 9 hours left\nSubmitted batch job 417", "417 PENDING Priority"),
        ("pbs", "417.head01", "head01:\nJob ID  Username\n------\n417.head01 me  99 Q"),
        ("lsf", "Job <417> is submitted to queue <q2>.", "JOBID USER STAT\n417 me PEND q2"),
        ("sge", 'Your job 417 ("w") has been submitted', "job-ID prior\n---\n   417 0.55 w qw"),
    ],
)
def test_queues_read_each_systems_answers(kind, accepted, listing, tmp_path, monkeypatch):
    system = SYSTEMS[kind]
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    program(tmp_path / "bin" / system.submit, f"echo {shlex.quote(accepted)}")
    program(tmp_path / "bin" / system.listing[0], f"echo {shlex.quote(listing)}")
    queue = Queue(system, tmp_path)
    assert (queue.submit("script"), queue.listed()) == ("417", {"417": None})
    for command in system.commands:
        program(tmp_path / "bin" / command, "echo 'server 2 is down' >&2; exit 1")
    assert queue.listed() is None
    with pytest.raises(JobError, match="server 2 is down"):
        queue.submit("script")


SGE_LINE = "   417 0.55 sepdask-wo h  {}   12/29/2025 13:00:01    1"
PBS_LINE = "417.head01  me  H  sepdask-w*  --  1  4  12gb 01:00 {}   -- "


@pytest.mark.parametrize(
    ("kind", "line", "stuck", "healthy"),
    [
        (
            "slurm",
            "417 PENDING {}",
            ["JobHeldAdmin", "launch failed requeued held", "PartitionTimeLimit", "InvalidQOS"],
            ["None", "Resources", "QOSMaxJobsPerUserLimit", "ReqNodeNotAvail, Reserved"],
        ),
        ("slurm", "417 {} None", ["COMPLETING"], ["RUNNING", "CONFIGURING"]),
        ("pbs", PBS_LINE, ["H", "E"], ["Q", "R", "W"]),
        ("lsf", "417  me  {}  long  head01  worker  Dec 29 13:00", ["PSUSP"], ["PEND", "RUN"]),
        ("sge", SGE_LINE, ["Eqw", "hqw", "EhRqw", "dr"], ["qw", "r", "Rq"]),
    ],
)
def test_queues_tell_stuck_jobs_from_waiting_ones(
    kind, line, stuck, healthy, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    for state in stuck + healthy:
        program(tmp_path / "bin" / SYSTEMS[kind].listing[0], f"echo '{line.format(state)}'")
        assert Queue(SYSTEMS[kind], tmp_path).listed() == {"417": state if state in stuck else None}


def test_the_driver_waits_out_the_queue_and_outages_but_not_dying_jobs(monkeypatch):
    for name in ("_TICK_SECONDS", "_SHORTEST_PAUSE", "_LONGEST_PAUSE"):
        monkeypatch.setattr(batch_jobs, name, 0.001)
    answers = iter([{"0": None, "1": None}] * 20 + [None] * 20)
    submitted, closed = [], []

    def submit(_):
        assert not submitted[1:] or next(answers, "used up") == "used up"
        submitted.append(str(len(submitted)))
        return submitted[-1]

    queue = SimpleNamespace(
        submit=submit,
        listed=lambda: next(answers, {}),
        cancel=lambda _: None,
        log_tail=lambda number: f"log {number}",
    )
    cluster = SimpleNamespace(scheduler=SimpleNamespace(aliases={}))
    client = SimpleNamespace(cluster=cluster, close=lambda: closed.append(True))
    kept = batch_jobs.BatchJobs(client, queue, str, 2, 3600).running()
    with pytest.raises(JobError, match=r"(?s)6 worker jobs in a row.*log 5"), kept:
        while not closed:
            time.sleep(0.01)
    assert len(submitted) == 6


def test_the_driver_gives_up_on_a_batch_system_that_never_answers(monkeypatch):
    for name in ("_TICK_SECONDS", "_SHORTEST_PAUSE", "_UNLISTED_SECONDS"):
        monkeypatch.setattr(batch_jobs, name, 0.001)
    cancelled, closed = [], threading.Event()
    queue = SimpleNamespace(submit=lambda _: "7", listed=lambda: None, cancel=cancelled.extend)
    cluster = SimpleNamespace(scheduler=SimpleNamespace(aliases={}))
    client = SimpleNamespace(cluster=cluster, close=closed.set)
    running = batch_jobs.BatchJobs(client, queue, str, 1, 3600).running()
    with pytest.raises(JobError, match="has not listed its jobs"), running:
        closed.wait(30)
    assert cancelled == ["7"]


@pytest.mark.parametrize(
    ("scheme", "message"), [("tcp", "does not use TLS"), ("tls", "cluster.tls_ca_file .* not set")]
)
def test_certificates_are_never_left_unused_by_a_scheduler_file(scheme, message, tmp_path):
    with start_cluster({"host": "127.0.0.1"}) as cluster:
        address = cluster.scheduler_address.replace("tcp", scheme)
        (tmp_path / "s.json").write_text(f'{{"address": "{address}"}}')
        table = {"kind": "scheduler", "scheduler": "s.json", "tls_cert": __file__}
        with pytest.raises(InputError, match=message), parse_cluster(table, tmp_path).started():
            pass
