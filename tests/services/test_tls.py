"""A scheduler and its workers on machines of their own, played by network namespaces.

The driver runs beside the scheduler, so the namespace of the other tests is left as it is.
"""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import trustme
import yaml
import zarr

import sepdask as sd

SCHEDULER, WORKERS = "10.77.0.1", ["10.77.0.2", "10.77.0.3"]
TLS = "DASK_DISTRIBUTED__COMM__TLS__"
SETTINGS = {
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s",  # the least that Dask allows
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "OMP_NUM_THREADS": "1",
}
# Tasks dawdle, so that the job is midway for long enough, and each leaves a line in the log.
PRELOAD = """
import time
from distributed import WorkerPlugin

class Witness(WorkerPlugin):
    def transition(self, key, start, finish, **_):
        if finish == "memory":
            print("finished a task", flush=True)
            time.sleep(0.02)

async def dask_setup(worker):
    await worker.plugin_add(Witness())
"""


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


class Machine:
    """A network namespace, which goes with its processes when ``stack`` closes."""

    def __init__(self, stack, log):
        self._stack, self.log = stack, log
        self.pid = self._spawn(["unshare", "-n", "sleep", "infinity"]).pid
        here = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{self.pid}/ns/net").readlink() != here)
        self._enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *commands):
        for command in commands:
            subprocess.run([*self._enter, "ip", *command.split()], check=True)

    def start(self, *arguments, settings, log=None):
        command = [*self._enter, sys.executable, *map(str, arguments)]
        with (log or self.log).open("w") as file:
            environment = os.environ | SETTINGS | settings
            return self._spawn(command, env=environment, stdout=file, stderr=file)

    def _spawn(self, command, **options):
        process = self._stack.enter_context(subprocess.Popen(command, **options))
        self._stack.callback(process.kill)
        return process


class Site:
    def __init__(self, stack, folder):
        self.authority = trustme.CA()
        self.file = folder / "scheduler.json"
        self.head = Machine(stack, folder / "scheduler.log")
        self.head.ip("link add hub type bridge", f"addr add {SCHEDULER}/24 dev hub")
        self.head.ip("link set hub up")
        dask = ("--protocol", "tls", "--scheduler-file", self.file, "--no-dashboard")
        self.head.start(
            "-m",
            "dask",
            "scheduler",
            "--host",
            SCHEDULER,
            *dask,
            settings=self.credentials("scheduler", folder),
        )
        worker_tls = self.credentials("worker", folder)
        self.nodes = [Machine(stack, folder / f"{address}.log") for address in WORKERS]
        for n, (node, address) in enumerate(zip(self.nodes, WORKERS, strict=True)):
            self.head.ip(f"link add port{n} type veth peer name eth0 netns {node.pid}")
            self.head.ip(f"link set port{n} master hub up")
            node.ip(f"addr add {address}/24 dev eth0", "link set eth0 up")
            own = ("--host", address, "--nthreads", 1, "--no-nanny", "--preload", PRELOAD)
            node.start("-m", "dask", "worker", *own, *dask, settings=worker_tls)
        wait_until(lambda: all("Registered to" in node.log.read_text() for node in self.nodes))

    def credentials(self, role, folder, signer=None, trusted=None):
        issued = (signer or self.authority).issue_cert(role)
        files = {
            "CA_FILE": (trusted or self.authority).cert_pem,
            f"{role.upper()}__CERT": issued.cert_chain_pems[0],
            f"{role.upper()}__KEY": issued.private_key_pem,
        }
        paths = {name: folder / f"{role}-{name}.pem" for name in files}
        for name, pem in files.items():
            pem.write_to_path(paths[name])
        return {TLS + name: str(path) for name, path in paths.items()}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        yield Site(stack, tmp_path_factory.mktemp("site"))


# One process tries them all, as starting Python takes longer than being refused.
KNOCK = """
import json, os, socket, ssl, sys, dask
from sepdask.cluster.connect import connect
from sepdask.errors import InputError

for scheduler, settings in json.loads(sys.argv[1]):
    try:
        dask.config.refresh(env=os.environ | settings)
        with connect(scheduler=scheduler):
            print("answer: admitted")
    except InputError as error:
        print("answer:", error)

# sepdask does not even connect without a certificate, so see what the scheduler does then.
context = ssl.create_default_context(cafile=sys.argv[2])
context.check_hostname = False
try:
    with context.wrap_socket(socket.create_connection((sys.argv[3], 8786), 20)) as plain:
        print("answer:", "admitted" if plain.recv(1) else "hung up")
except (ssl.SSLError, ConnectionError):
    print("answer: hung up")
"""


def test_only_a_client_with_a_certificate_from_the_same_authority_is_admitted(site, tmp_path):
    def credentials(name, **authorities):
        (tmp_path / name).mkdir()
        return site.credentials("client", tmp_path / name, **authorities)

    good, file, other = credentials("good"), str(site.file), trustme.CA()
    stranger, wary = credentials("stranger", signer=other), credentials("wary", trusted=other)
    key = f"{TLS}CLIENT__KEY"
    cases = [
        (file, good, "admitted"),
        (file, {}, f"{TLS}CA_FILE .* is not set"),
        (file, {f"{TLS}CA_FILE": good[f"{TLS}CA_FILE"]}, f"{TLS}CLIENT__CERT .* is not set"),
        (file, good | {key: str(tmp_path / "lost.pem")}, "lost.pem, which does not exist"),
        (file, good | {key: stranger[key]}, "cannot be loaded"),
        (file, stranger, "refused this client"),
        (file, wary, "is not trusted"),
        (f"tcp://{SCHEDULER}:8786", good, "must begin with tls://"),
    ]
    log = tmp_path / "knock.log"
    arguments = json.dumps([case[:2] for case in cases]), good[f"{TLS}CA_FILE"], SCHEDULER
    assert site.head.start("-c", KNOCK, *arguments, settings={}, log=log).wait() == 0
    answers = re.findall("^answer: (.*)", log.read_text(), re.MULTILINE)
    for answer, expected in zip(answers, [*(case[2] for case in cases), "hung up"], strict=True):
        assert re.search(expected, answer)


def test_a_worker_that_is_cut_off_midway_changes_nothing(site, make_model, tmp_path):
    values = np.random.default_rng(0).integers(0, 100, (160, 160), np.uint8)
    image, model, out = tmp_path / "image.zarr", tmp_path / "a.model", tmp_path / "out"
    zarr.create_array(image, data=values, dimension_names=["y", "x"])
    make_model("yx").save(model)
    sd.segment(image, model, tmp_path / "local")
    tls = site.credentials("client", tmp_path)
    names = {"ca-file": "CA_FILE", "cert": "CLIENT__CERT", "key": "CLIENT__KEY"}
    client = {name: tls[TLS + variable] for name, variable in names.items()}
    settings = {"tls": {"ca-file": client.pop("ca-file"), "client": client}}
    (tmp_path / "dask.yaml").write_text(yaml.safe_dump({"distributed": {"comm": settings}}))

    def finished():
        return [node.log.read_text().count("finished a task") for node in site.nodes]

    log = tmp_path / "driver.log"
    driver = site.head.start(
        *("-m", "sepdask", "segment", image, "--model", model, "--out", out, "--block", 16),
        *("--scheduler", site.file),
        settings={"DASK_CONFIG": str(tmp_path / "dask.yaml")},
        log=log,
    )
    wait_until(lambda: min(finished()) >= 3 or driver.poll() is not None)
    site.head.ip("link set port0 down")
    assert 6 <= sum(finished()) < 100, log.read_text()
    assert driver.wait() == 0, log.read_text()
    assert re.search(f"Remove worker .*tls://{WORKERS[0]}:", site.head.log.read_text())
    for path in ("0", "labels/segmentation/0"):
        ours, local = (zarr.open_array(o / path)[...] for o in (out, tmp_path / "local"))
        assert len(np.unique(local)) > 1
        np.testing.assert_array_equal(ours, local)
    assert sd.verify(out)
