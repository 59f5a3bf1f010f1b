"""deploy/slurm on a SLURM cluster of one node."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from sepdask.cluster.launch import batch_jobs, parse_cluster
from sepdask.errors import JobError

from .study import SHARDS, Study, until

# The node claims to be large, so that the scripts' requests fit as they are.
_CONFIGURATION = """
ClusterName=local
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=128000
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=closed Nodes=ALL State=DOWN
"""


def call(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def queued(*selection):
    return call("squeue", "--noheader", "--array", "--format=%i", *selection).split()


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", call("scontrol", "show", "job", job))[1]


@pytest.fixture(scope="module")
def slurm():
    # Not under pytest's folder, where a socket's path would be too long.
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder, daemons = Path(name), []
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(host=host, folder=folder))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        # SLURM's resolver finds no IPv4 address on a machine that has only 127.0.0.1.
        call("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")
        call("mungekey", "--create", f"--keyfile={folder}/key")
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        try:
            for command in (
                ["munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files],
                ["slurmctld", "-D"],
                ["slurmd", "-D"],
            ):
                with (folder / f"{command[0]}.log").open("w") as log:
                    daemons.append(subprocess.Popen(command, stdout=log, stderr=log))
                until((folder / "munge.sock").exists)
            until(lambda: "idle\n" in call("sinfo", "--noheader", "--format=%T"))
            yield
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def study(slurm, tmp_path, make_model):
    study = Study(tmp_path, make_model())
    yield study
    if left := queued():
        call("scancel", *left)
        until(lambda: not queued())
    for log in sorted(study.folder.rglob("slurm-*.out")):
        print(f"--- {log.name}\n{log.read_text()[-3000:]}", file=sys.stderr)


def submit(study, *command):
    return re.findall(r"\d+", call(*command, cwd=study.folder, env=study.environment))


def small_fleet(study, **cluster):
    small = {"jobs": 1, "workers_per_job": 1, "interface": "lo"}
    return study.job_file("slurm/jobqueue.toml", **small | cluster)


def test_jobqueue_replaces_a_retired_worker_and_resumes_after_scancel(study):
    job = small_fleet(study, walltime="10s")
    study.brake.touch()
    [driver] = submit(study, "sbatch", "deploy/slurm/jobqueue.sbatch", job)
    [first] = until(lambda: queued("--name=sepdask-worker"))
    until(lambda: set(queued("--name=sepdask-worker")) - {first})
    assert field(first, "JobState") == "COMPLETED"
    before = study.shards_done()
    until(lambda: study.shards_done() > before)
    call("scancel", "--batch", "--signal=TERM", driver)
    until(lambda: not queued())
    assert field(driver, "ExitCode") == "75:0"
    assert field(str(int(first) + 1), "JobState") == "CANCELLED"
    assert 0 < study.shards_done() < SHARDS
    assert "tls://" in next(study.folder.glob("logs/*/worker.sh")).read_text()

    study.brake.unlink()
    job = small_fleet(study, workers_per_job=2)
    [driver] = submit(study, "sbatch", "deploy/slurm/jobqueue.sbatch", job)
    until(lambda: not queued())
    assert field(driver, "JobState") == "COMPLETED"
    assert not list(study.folder.rglob("*.pem"))
    study.assert_equal_to_local()


def test_array_with_one_part_cancelled_and_one_requeued(study):
    job = study.job_file("slurm/node.toml")
    study.brake.touch()
    array, last = submit(study, "deploy/slurm/array.sh", job, "2", "--cpus-per-task=1")
    cancelled, requeued = f"{array}_0", f"{array}_1"
    until((study.out / f"sepdask/segment/c.{SHARDS // 2}.0.0").exists)
    call("scancel", cancelled)
    assert field(requeued, "Restarts") == "0"
    call("scancel", "--batch", "--signal=USR1", requeued)
    until(lambda: requeued in queued("--states=PENDING"))
    assert study.shards_done() < SHARDS // 2
    assert field(last, "JobState") == "PENDING"

    study.brake.unlink()
    until(lambda: not queued())
    assert (field(requeued, "Restarts"), field(requeued, "JobState")) == ("1", "COMPLETED")
    assert field(cancelled, "JobState") == "CANCELLED"
    assert field(last, "JobState") == "COMPLETED"
    study.assert_equal_to_local()


def test_a_plain_scancel_of_the_driver_takes_waiting_jobs_out_of_the_queue(study):
    job = small_fleet(study, jobs=3, queue="closed")
    [driver] = submit(study, "sbatch", "deploy/slurm/jobqueue.sbatch", job)
    until(lambda: len(queued("--partition=closed")) == 3)
    call("scancel", driver)
    until(lambda: not queued(), seconds=20)


def test_jobs_that_are_stuck_in_the_queue_end_the_run(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_jobs, "_STUCK_SECONDS", 0)
    spec = parse_cluster({"kind": "slurm", "interface": "lo", "directives": ["--hold"]}, tmp_path)
    with pytest.raises(JobError, match="stuck in the queue as JobHeldUser"), spec.started():
        pass
    until(lambda: not queued())


def test_workers_listen_only_on_the_clusters_own_ports(slurm, tmp_path):
    def ports(dask_worker):
        sockets = psutil.Process().net_connections()
        listening = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
        return dask_worker.address[:4], listening - {dask_worker.port}

    with parse_cluster({"kind": "slurm", "interface": "lo"}, tmp_path).started() as client:
        assert list(client.run(ports).values()) == [("tls:", set())]
        assert not client.cluster.scheduler.services
    until(lambda: not queued())


def test_jobs_that_die_at_once_end_the_run_with_their_log(study):
    job = small_fleet(study, python="/no such/python")
    run = subprocess.run(
        ["sepdask", "run", job],
        cwd=study.folder,
        env=study.environment,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert run.returncode == 1
    assert "3 worker jobs in a row" in run.stderr
    assert "/no such/python: No such file" in run.stderr
    assert not queued()
