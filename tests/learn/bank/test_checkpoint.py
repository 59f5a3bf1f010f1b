import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.filters.archive import open_archive
from sepdask.learn.bank import learning as filter_learning

FIXTURE = Path(__file__).parents[2] / "fixtures" / "checkpoint_v1"
IMAGE = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((24, 40)), 1)
SETTINGS = {"n_filters": 4, "size": 5}


@pytest.fixture(scope="module")
def client():
    with connect() as client:
        yield client


@pytest.fixture(scope="module")
def finished(client, tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "run.checkpoint"
    return path, sd.learn_filters(IMAGE, checkpoint=path, client=client, **SETTINGS)


def saved_state(path):
    with open_archive(path) as archive:
        return archive.meta["state"]


def assert_same(first, second):
    assert first.history == second.history
    full = (b.reconstruct() if isinstance(b, sd.SeparableBank) else b for b in (first, second))
    np.testing.assert_array_equal(*(bank.filters for bank in full))


def test_a_killed_run_resumes_to_the_same_bank(client, tmp_path, monkeypatch):
    path, image = tmp_path / "run.checkpoint", tmp_path / "image.npy"
    np.save(image, IMAGE)
    script = (
        "import sys, numpy, sepdask; sepdask.learn_filters("
        f"numpy.load(sys.argv[1]), checkpoint=sys.argv[2], separable=True, **{SETTINGS})"
    )
    with subprocess.Popen([sys.executable, "-c", script, image, path]) as process:
        while process.poll() is None and not (path.exists() and saved_state(path)["history"]):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not saved_state(path)["finished"]

    whole = sd.learn_filters(IMAGE, separable=True, client=client, **SETTINGS)
    monkeypatch.delattr(filter_learning, "sample_patches")
    resumed = sd.learn_filters(IMAGE, separable=True, checkpoint=path, client=client, **SETTINGS)
    assert_same(resumed, whole)


def test_a_run_that_replaces_filters_resumes_after_every_stop(client, tmp_path, monkeypatch):
    def interrupted(state, coders, **options):
        if len(state.history) % 9 == 1 and len(state.history) not in stops:
            stops.add(len(state.history))
            raise KeyboardInterrupt
        iterate(state, coders, **options)

    # Half of the filters are replaced each time, which draws on the saved random state.
    monkeypatch.setattr(filter_learning, "_DEAD_USAGE", 1)
    whole = sd.learn_filters(IMAGE, client=client, **SETTINGS)
    stops, iterate = set(), filter_learning.iterate
    monkeypatch.setattr(filter_learning, "iterate", interrupted)
    arguments = {"checkpoint": tmp_path / "run", "client": client, **SETTINGS}
    for _ in range(len(whole.history) // 9):
        with pytest.raises(KeyboardInterrupt):
            sd.learn_filters(IMAGE, **arguments)
    assert_same(sd.learn_filters(IMAGE, **arguments), whole)


def test_a_finished_run_is_not_repeated(client, finished, monkeypatch):
    path, bank = finished
    monkeypatch.delattr(filter_learning, "iterate")
    assert_same(sd.learn_filters(IMAGE, checkpoint=path, client=client, **SETTINGS), bank)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_filters": 5, "seed": 1}, "n_filters was 4 and is now 5; seed was 0 and is now 1"),
        ({"size": 7}, r"size was \[5, 5\]"),
        ({"separable": True}, "separable was False"),
        ({"images": IMAGE[::-1]}, r"images\[0\] differs in its pixels"),
        ({"images": [IMAGE, IMAGE]}, "number of images was 1"),
        ({"masks": IMAGE > 0}, r"masks\[0\] was added"),
    ],
)
def test_another_runs_checkpoint_is_refused(client, finished, changes, message):
    path, _ = finished
    before = path.read_bytes()
    with pytest.raises(sd.InputError, match=message):
        sd.learn_filters(**{"images": IMAGE, **SETTINGS, **changes}, checkpoint=path, client=client)
    assert path.read_bytes() == before


def test_other_files_are_refused_and_kept(client, finished, tmp_path):
    path, bank = finished
    bank.save(tmp_path / "bank")
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-100])
    (tmp_path / "notes").write_text("mine")
    for name, message in {
        "bank": "not a checkpoint",
        "cut": "damaged",
        "notes": "another name",
    }.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(sd.InputError, match=message):
            sd.learn_filters(IMAGE, checkpoint=tmp_path / name, client=client, **SETTINGS)
        assert (tmp_path / name).read_bytes() == before


def test_a_checkpoint_of_version_1_resumes(client, tmp_path):
    path = shutil.copy(FIXTURE / "unfinished.checkpoint", tmp_path)
    earlier = saved_state(path)["history"]
    image = np.load(FIXTURE / "image.npy")
    bank = sd.learn_filters(image, n_filters=2, size=3, checkpoint=path, client=client)
    assert list(bank.history[:9]) == earlier
    assert bank.history[9] == pytest.approx(earlier[-1], rel=0.02)
    assert bank.history[-1] < earlier[-1]
