import json
import os
import re
import ssl
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, rpc
from threadpoolctl import threadpool_info, threadpool_limits

import sepdask as sd
from sepdask.cluster.connect import capacity, connect, planned_capacity
from sepdask.cluster.executor import Partitions, map_unordered
from sepdask.cluster.monitor import worker_timeout
from sepdask.cluster.resources import Capacity
from sepdask.errors import InputError, JobError, MissingInputError


@pytest.fixture(scope="module")
def processes():
    with connect(workers=2, memory="1GiB") as client:
        yield client


def certificate_of(client):
    own = client.security
    texts = {
        "ca-file": own.tls_ca_file,
        "client.cert": own.tls_client_cert,
        "client.key": own.tls_client_key,
    }
    return dask.config.set({f"distributed.comm.tls.{name}": text for name, text in texts.items()})


def listening(*pids):
    sockets = (each for pid in pids for each in psutil.Process(pid).net_connections())
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_threads_open_no_port():
    before = listening(os.getpid())
    with connect():
        assert listening(os.getpid()) == before


def test_every_port_of_a_process_cluster_needs_its_certificate():
    async def ask(port, security):
        async with rpc(f"tls://127.0.0.1:{port}", connection_args=security, timeout=5) as server:
            return await server.identity()

    before = listening(os.getpid())
    with connect(workers=1) as client:
        ports = listening(os.getpid(), *client.run(os.getpid).values()) - before
        assert len(ports) == 3  # the scheduler, the nanny and the worker
        no_certificate = ssl.create_default_context(cadata=client.security.tls_ca_file)
        no_certificate.check_hostname = False
        for _, port in ports:
            assert client.sync(ask, port, client.security.get_connection_args("client"))["id"]
            with pytest.raises(OSError):
                client.sync(ask, port, {"ssl_context": no_certificate})
        folders = client.run(lambda dask_worker: dask_worker.local_directory).values()
        for folder in [*folders, client.cluster.scheduler.local_directory]:
            assert Path(folder).parents[1].stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("scheme", ["", "tcp://", "tls://"])
@pytest.mark.parametrize(
    "address", ["me:hunter2@127.0.0.1:1", "me:a/ b'hunter2@127.0.0.1:1", "127.0.0.1:1?key=hunter2"]
)
def test_a_password_in_a_schedulers_address_is_not_shown(scheme, address, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"address": scheme + address}))
    for given in (scheme + address, tmp_path / "s.json"):
        with pytest.raises(InputError, match="password") as refusal, connect(scheduler=given):
            pass
        assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


def test_workers_are_single_threaded_processes_that_listen_on_loopback_only(processes):
    pids = set(processes.run(os.getpid).values())
    assert len(pids - {os.getpid()}) == 2
    assert set(processes.run(os.getenv, "OPENBLAS_NUM_THREADS").values()) == {"1"}
    assert "MALLOC_MMAP_THRESHOLD_" not in os.environ
    sockets = [c for pid in {*pids, os.getpid()} for c in psutil.Process(pid).net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert capacity(processes).threads == 2
    assert 2**28 < capacity(processes).task_memory < 2**30


def test_workers_never_pause_for_memory(processes):
    pauses = processes.run(lambda dask_worker: dask_worker.memory_manager.memory_pause_fraction)
    assert list(pauses.values()) == [False, False]


def test_items_are_taken_lazily(processes):
    taken = []

    def items():
        for number in range(40):
            taken.append(number)
            yield number

    results = {}
    for item, result in map_unordered(processes, lambda n, k: n * k, items(), 3):
        assert len(taken) - len(results) <= 5
        results[item] = result
    assert results == {n: 3 * n for n in range(40)}


@pytest.mark.parametrize("size", [10, 500_000])
def test_shared_values_reach_each_worker_once(processes, size, monkeypatch):
    monkeypatch.setattr("sepdask.cluster.executor.LARGEST_PLUGIN", 2**20)

    def count_uses(_, uses, array):
        uses.append(None)
        return os.getpid(), len(uses), array[-1]

    results = [r for _, r in map_unordered(processes, count_uses, range(12), [], np.ones(size))]
    assert len(set(results)) == 12  # a fresh copy would count from one again
    assert {last for *_, last in results} == {1}


def test_items_that_look_like_tasks_are_left_alone(processes):
    assert list(map_unordered(processes, lambda x: x, [(len, "ab")])) == [((len, "ab"),) * 2]


@pytest.mark.parametrize("error", [MissingInputError, ZeroDivisionError])
def test_an_error_comes_back_as_itself(processes, error):
    def fail(_):
        raise error("the cause")

    with pytest.raises(error, match=r"^the cause$"):
        list(map_unordered(processes, fail, range(9)))
    plugins = processes.run(lambda dask_worker: list(dask_worker.plugins)).values()
    assert not any(re.match("sepdask-(?!check)", name) for names in plugins for name in names)


def test_a_restarted_worker_gets_the_shared_values(tmp_path):
    def die_once(number, marker):
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return number

    slow_restart = {"distributed.deploy.lost-worker-timeout": "1ms", "sepdask.worker-timeout": "1m"}
    with dask.config.set(slow_restart), connect(workers=1) as client:
        results = dict(map_unordered(client, die_once, range(3), tmp_path / "died"))
        assert results == {0: 0, 1: 1, 2: 2}
        client.cluster.scheduler.allowed_failures = 0
        with pytest.raises(JobError, match="Workers died"):
            list(map_unordered(client, die_once, [0], tmp_path / "died again"))


def test_a_late_joiner_gets_a_large_model_once_and_shares_the_work(tmp_path):
    def count_uses(_, uses, model):
        uses.append(None)
        time.sleep(0.02)
        return os.getpid(), len(uses), model[-1]

    with connect(workers=1) as client:
        results, counts = map_unordered(client, count_uses, range(5000), [], np.ones(1_500_000)), {}
        for number, (_, (pid, count, last)) in enumerate(results):
            if number == 0:
                client.cluster.worker_spec[1] = client.cluster.worker_spec[0]
                client.cluster.scale(2)
            assert last == 1
            counts.setdefault(pid, []).append(count)
            if len(counts) == 2 and min(map(len, counts.values())) >= 5:
                break
        results.close()
    assert len(counts) == 2
    assert all(len(set(seen)) == len(seen) for seen in counts.values())


def test_losing_every_worker_ends_in_a_time_out():
    with connect(workers=1) as client, dask.config.set({"sepdask.worker-timeout": "300ms"}):
        held = Partitions.scatter(client, [1])
        results = map_unordered(client, time.sleep, [0.02] * 5000)
        next(results)
        client.cluster.scale(0)
        with pytest.raises(JobError, match=r"no workers for 300.*DASK_SEPDASK__WORKER_TIMEOUT"):
            list(results)
        with pytest.raises(JobError, match="no workers"):
            list(map_unordered(client, abs, [1]))
        with pytest.raises(JobError, match="no workers"):
            Partitions.scatter(client, [1])
        with pytest.raises(JobError, match=r"no workers|dropped"):
            held.map(abs)


def test_losing_the_scheduler_is_an_error():
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        connect(workers=1) as own,
        Client(own.scheduler.address, security=own.security) as client,
    ):
        results = map_unordered(client, time.sleep, [0.02] * 5000)
        next(results)
        own.sync(own.cluster.scheduler.close)
        with pytest.raises(JobError, match=r"scheduler was lost|dropped"):
            list(results)


def test_the_time_out_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("DASK_SEPDASK__WORKER_TIMEOUT", "90m")
    with dask.config.set(dask.config.collect_env()):
        assert worker_timeout() == 5400
    with (
        dask.config.set({"sepdask.worker-timeout": "soon"}),
        pytest.raises(InputError, match="30m"),
    ):
        worker_timeout()


def test_library_threads_are_capped_on_a_users_cluster_and_then_restored():
    def counts(_=None):
        import numba
        from numcodecs import blosc

        blas = {i["num_threads"] for i in threadpool_info() if i["user_api"] == "blas"}
        return blas, numba.get_num_threads(), blosc.use_threads

    def as_the_user_likes():
        from numcodecs import blosc

        counts()
        threadpool_limits(2)
        blosc.use_threads = True

    quiet = {"dashboard_address": "127.0.0.1:0", "host": "127.0.0.1", "scheduler_port": 0}
    sizes = {"n_workers": 1, "threads_per_worker": 2, "env": {"NUMBA_NUM_THREADS": "2"}}
    with LocalCluster(**sizes, **quiet) as cluster, Client(cluster) as client:
        list(map_unordered(client, counts, [0]))  # imports all that a job does
        client.run(as_the_user_likes)
        assert [r for _, r in map_unordered(client, counts, range(6))] == [({1}, 1, False)] * 6
        assert client.submit(counts).result() == ({2}, 2, True)


def test_a_planned_capacity_is_that_of_the_real_cluster(processes):
    assert planned_capacity(workers=2, memory="1GiB") == capacity(processes)
    with certificate_of(processes):
        assert planned_capacity(scheduler=processes.scheduler.address) == capacity(processes)
    with connect() as threads:
        assert planned_capacity() == capacity(threads)
    with connect(workers=1) as unlimited:  # as a job file starts it
        assert planned_capacity(workers=1) == capacity(unlimited)


def test_local_clusters_keep_to_slurms_limits(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    with connect() as client:
        assert capacity(client).threads == 1
        assert 0 < capacity(client).task_memory < 700 * 2**20
    assert planned_capacity(workers=2, memory="9GiB") == planned_capacity(
        workers=2, memory="500MiB"
    )
    with pytest.raises(InputError, match="Use fewer workers"):
        planned_capacity(workers=3)


def test_only_what_was_opened_is_closed(processes):
    with connect(processes) as given:
        assert given is processes
    with certificate_of(processes), connect(scheduler=processes.scheduler.address) as reached:
        assert reached.nthreads() == processes.nthreads()
    assert reached.status == "closed"
    with Client(processes.scheduler.address, security=processes.security) as current:
        with connect() as found:
            assert found is current
        assert current.submit(abs, -1).result() == 1


def test_with_a_capacity_a_job_runs_in_the_calling_thread(tmp_path, make_model, monkeypatch):
    monkeypatch.delattr("sepdask.cluster.connect.thread_cluster")
    image, model = np.random.default_rng(0).integers(0, 100, (40, 50), "u1"), make_model("yx")
    here = Capacity.of(1, 1, 2**30)
    out = sd.segment(image, model, tmp_path / "o", chunk=16, shard=16, client=here).output
    assert sd.verify(out, client=here)
    expected = model.predict_proba(image)[1] >= model.threshold
    np.testing.assert_array_equal(sd.open_image(out / "labels/segmentation"), expected)


def test_by_default_threads_share_the_callers_arrays():
    array = np.ones(1000)
    with connect() as client:
        [(_, address)] = map_unordered(client, lambda _, a: a.ctypes.data, [0], array)
    assert address == array.ctypes.data


def test_defaults_are_quiet_and_aim_at_nothing_but_loopback():
    # The hook runs before the call that it reports, and ends the process instead.
    script = """
        import os, sys
        def allow_loopback(event, arguments):
            if event in ("socket.connect", "socket.bind", "socket.sendto"):
                if isinstance(arguments[1], tuple) and arguments[1][0] != "127.0.0.1":
                    print(event, arguments[1], flush=True)
                    os._exit(9)
        sys.addaudithook(allow_loopback)
        from sepdask.cluster.connect import connect
        from sepdask.cluster.executor import map_unordered
        for workers in (None, 1):
            with connect(workers=workers) as client:
                print(*map_unordered(client, abs, [-1]))
    """
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "(-1, 1)\n(-1, 1)\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": 0}, "workers is 0"),
        ({"memory": "plenty"}, "such as '2GiB'"),
        ({"memory": 2}, "needs at least"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "scheduler and workers"),
        ({"client": "tcp://127.0.0.1:1"}, "must be a running"),
        ({"scheduler": ""}, "scheduler is ''"),
    ],
)
def test_unusable_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message), connect(**arguments):
        pass


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_a_job_on_threads_goes_on_after_it_was_suspended():
    """For longer than Dask waits for a worker's heartbeat, which is at least 5 seconds."""
    script = """
import os, subprocess, time
from sepdask.cluster.connect import connect
from sepdask.cluster.executor import Executor
with connect() as client, Executor(client, 5) as executor:
    executor.map(max, [1])
    pid = os.getpid()
    subprocess.run(f"kill -STOP {pid}; sleep 6; kill -CONT {pid}", shell=True)
    time.sleep(0.5)
    assert executor.map(max, [1, 7]) == [5, 7]
"""
    limits = {
        "DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "0.1s",
        "DASK_SEPDASK__WORKER_TIMEOUT": "2s",
    }
    subprocess.run([sys.executable, "-c", script], env=os.environ | limits, check=True, timeout=120)
