import errno
import logging
import os
import re
import time

import numpy as np
import pytest
import tifffile

from sepdask.cluster.connect import connect
from sepdask.cluster.executor import Executor
from sepdask.errors import InputError
from sepdask.logs import logging_to
from sepdask.storage.retries import with_retries


def test_a_command_logs_its_stages_and_its_error_with_times(run, tmp_path):
    tifffile.imwrite(image := tmp_path / "a.tif", np.ones((8, 8), "u1"))
    log = tmp_path / "logs/job.log"
    status, _, quiet = run("convert", image, "--out", tmp_path / "o", "--log", log)
    assert (status, "INFO" in quiet) == (0, False)
    status, _, shown = run("info", tmp_path / "absent", "--log", log, "--verbose")
    assert (status, shown.count("INFO"), shown.count("absent")) == (2, 1, 1)
    lines = log.read_text().splitlines()
    assert all(
        re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\S+ [A-Z]+ sepdask", each) for each in lines
    )
    assert re.search(r"started.*finished after [\d.]+ s.*convert: done.*ERROR.*absent", str(lines))
    assert not logging.getLogger("sepdask").isEnabledFor(logging.INFO)


def test_retries_lost_workers_and_slow_tasks_reach_the_log(tmp_path, monkeypatch, caplog):
    def task(kind, marker):
        failures = [OSError(errno.EIO, "broken pipe to s3://me:hunter2@lab/a?key=hunter2")]

        def read():
            if failures:
                raise failures.pop()

        if kind == "retried":
            with_retries(read)
        elif kind == "slow":
            time.sleep(0.5)
        elif kind == "dies" and not marker.exists():
            marker.touch()
            os._exit(1)

    monkeypatch.setattr("sepdask.cluster.executor._SLOW_SECONDS", 0.3)
    with (
        logging_to(log := tmp_path / "log"),
        connect(workers=1) as client,
        connect(client),
        Executor(client, tmp_path / "died") as executor,
    ):
        executor.map(task, ["dies"])
        executor.map(task, ["retried", *["quick"] * 20, "slow"])
    text = log.read_text()
    assert len(re.findall(r"Retrying .* broken pipe to s3://lab/a.* \(on tls://", text)) == 1
    assert text.count("WARNING sepdask.cluster.worker_logs: Lost worker tls://") == 1
    assert re.search(r"Slow task: task took [\d.]+ s .* for slow", text)
    assert "hunter2" not in text + caplog.text


@pytest.mark.parametrize("name", ["job.toml", "image", "folder", "job.toml/log", "s3://lab/log"])
def test_a_log_is_never_written_into_another_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"job.toml": b"inputs = []\n", "image": b"II*\0"}
    for file, content in files.items():
        (tmp_path / file).write_bytes(content)
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match=f"The log {name}"), logging_to(name):
        pass
    assert {file: (tmp_path / file).read_bytes() for file in files} == files
