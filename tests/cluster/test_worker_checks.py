"""Real workers with another sepdask, with none, and with other files."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from distributed import Client, LocalCluster

import sepdask as sd
from sepdask.cluster.connect import capacity, connect
from sepdask.cluster.executor import map_unordered
from sepdask.cluster.worker_checks import checking_workers
from sepdask.errors import InputError, JobError, MissingInputError, SepdaskWarning

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
WORKER = """
import asyncio, builtins, io, os, sys
address, hidden = sys.argv[1:]
if hidden == "sepdask":
    sys.modules["sepdask"] = None
elif hidden:  # as on a machine that has not mounted it
    def blind(function):
        def call(path, *arguments, **options):
            return function("/absent" if hidden in str(path) else path, *arguments, **options)
        return call
    os.stat, io.open, builtins.open = blind(os.stat), blind(io.open), blind(builtins.open)
from distributed import Worker
async def main():
    async with Worker(address, nthreads=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as w:
        await w.finished()
asyncio.run(main())
"""


def local_cluster(workers):
    # No limit: these workers share pytest's process, and would pause for what other tests left.
    sizes = {"n_workers": workers, "threads_per_worker": 1, "memory_limit": 0}
    return LocalCluster(processes=False, protocol="tcp://", scheduler_port=0, **sizes, **LOOPBACK)


@pytest.fixture
def client():
    with local_cluster(0) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@contextmanager
def worker(client, code=None, hidden=""):
    """A process that imports sepdask from the folder ``code``."""
    command = [sys.executable, "-c", WORKER, client.scheduler.address, hidden]
    folder = code or Path(sd.__file__).parents[1]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def edited(tmp_path):
    """A checkout of the same version, which differs by one line."""
    copy = tmp_path / "checkout/sepdask"
    shutil.copytree(Path(sd.__file__).parent, copy)
    with (copy / "geometry.py").open("a") as file:
        file.write("EDITED = True\n")
    return copy.parent


@pytest.fixture
def values():
    return np.random.default_rng(0).integers(0, 100, (32, 32), np.uint8)


def test_workers_with_other_code_or_none_are_named_and_nothing_is_made(
    client, edited, values, make_model, tmp_path
):
    with worker(client, edited), worker(client, hidden="sepdask"):
        client.wait_for_workers(2)
        with pytest.raises(InputError, match="2 of 2 workers") as caught:
            sd.segment(values, make_model("yx"), tmp_path / "new/out", client=client)
        assert len(client.nthreads()) == 2
        assert all(address in str(caught.value) for address in client.nthreads())
    assert re.search(f"has sepdask {sd.__version__} .code .* in {edited}", str(caught.value))
    assert re.search("cannot import sepdask.*Install the same", str(caught.value))
    assert list(tmp_path.iterdir()) == [edited]


def test_every_job_names_a_worker_that_cannot_see_its_storage(client, values, make_model, tmp_path):
    far, model, labels = tmp_path / "unmounted", make_model("yx"), (values > 50).astype("uint8")
    zarr.create_array(far / "image.zarr", data=values)
    zarr.create_array(far / "coarse.zarr", data=labels[::2, ::2], zarr_format=2)
    tifffile.imwrite(far / "labels.tif", labels)
    sd.segment(values, model, far / "done")
    image, out, on = far / "image.zarr", tmp_path / "out", {"client": client}
    jobs = [
        ("image.zarr", lambda: sd.segment(image, model, out, **on)),
        ("image.zarr", lambda: sd.segment(sd.open_image(image) + 1, model, out, **on)),
        ("coarse.zarr", lambda: sd.segment(values, model, out, mask=far / "coarse.zarr", **on)),
        ("out", lambda: sd.segment(values, model, far / "out", **on)),
        ("image.zarr", lambda: sd.denoise(image, out=out, sigma=5, **on)),
        ("labels.tif", lambda: sd.train(values, far / "labels.tif", **on)),
        ("labels.tif", lambda: sd.evaluate(labels, far / "labels.tif", **on)),
        ("image.zarr", lambda: sd.learn_filters(image, size=5, **on)),
        ("image.zarr", lambda: sd.learn_dictionary(image, sigma=5, **on)),
        ("done", lambda: sd.verify(far / "done", **on)),
    ]
    before = sorted(tmp_path.rglob("*"))
    with worker(client, hidden="unmounted"):
        client.wait_for_workers(1)
        [address] = client.nthreads()
        for name, job in jobs:
            with pytest.raises(InputError, match=f"{address} cannot see .*{far / name}.*Mount it"):
                job()
        assert sorted(tmp_path.rglob("*")) == before
        assert sd.segment(values, model, out, **on).complete


def test_a_late_joiner_with_other_code_is_closed_without_running_a_task(client, edited):
    def where(_):
        time.sleep(0.05)
        return os.getpid()

    client.cluster.scale(1)
    client.wait_for_workers(1)
    with connect(client), worker(client, edited) as late:
        direct = client.map(where, range(20), pure=False)  # as the learners submit theirs
        items = iter(lambda: late.poll() is None, False)
        with pytest.warns(SepdaskWarning, match=r"(?s)goes on without.*tcp://.* has sepdask"):
            pids = {pid for _, pid in map_unordered(client, where, items)}
            list(map_unordered(client, abs, [0]))
        assert pids | set(client.gather(direct)) == {os.getpid()}
    assert not any(name.startswith("sepdask") for name in client.cluster.scheduler.worker_plugins)


@pytest.mark.parametrize(
    ("hidden", "message"), [("sepdask", "cannot import"), ("unmounted", "cannot see the output")]
)
def test_a_job_fails_at_once_if_its_only_worker_comes_late_and_is_unfit(
    client, values, make_model, tmp_path, hidden, message
):
    out, over = tmp_path / "unmounted", threading.Event()

    def join_late():
        while len(client.cluster.scheduler.worker_plugins) < 4 and not over.wait(0.02):
            pass  # for Dask's own, two checks and the stage
        with worker(client, hidden=hidden):
            over.wait()

    joining = threading.Thread(target=join_late)
    joining.start()
    try:
        with pytest.raises(JobError, match=f"(?s)No worker that joined.*tcp://.* {message}"):
            sd.segment(values, make_model("yx"), out, client=client)
    finally:
        over.set()
        joining.join()
    assert not (out / "0/c").exists()


def test_the_check_of_a_driver_that_was_killed_closes_no_worker(client, edited):
    with Client(client.scheduler.address, set_as_default=False) as killed:
        abandoned = checking_workers(killed, [])
        abandoned.__enter__()
    with worker(client, edited) as late:
        assert client.submit(os.getpid).result(timeout=60) == late.pid


def test_a_scheduler_file_leads_to_all_of_many_workers(tmp_path):
    with local_cluster(7) as cluster:
        path = tmp_path / "scheduler"
        path.write_text(json.dumps({"address": cluster.scheduler_address}))
        for given in (path, str(path), cluster.scheduler_address.removeprefix("tcp://")):
            with connect(scheduler=given) as client:
                assert capacity(client).threads == 7


@pytest.mark.parametrize("text", [None, "", "[]", '{"address": 3}'])
def test_a_missing_or_other_scheduler_file_is_refused(tmp_path, text):
    path = tmp_path / "scheduler.json"
    if text is not None:
        path.write_text(text)
    kind, message = (InputError, "not a sch") if text is not None else (MissingInputError, "exist")
    with pytest.raises(kind, match=message), connect(scheduler=str(path)):
        pass
