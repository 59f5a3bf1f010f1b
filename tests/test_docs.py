"""The code in the README and the tutorial runs as it is written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import sepdask as sd
from sepdask.cli import main
from sepdask.jobs import training_inputs

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"^```([^\n]+)\n(.*?)^```$", (ROOT / page).read_text("utf-8"), re.M | re.S)


def run(kind, code, session):
    if kind == "python":
        return exec(code, session)
    assert kind == "sh"
    for line in code.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "sepdask"
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        assert not stopped.value.code, line


def test_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = {}
    for kind, code in blocks("docs/tutorial.md"):
        if kind not in ("sh unverified", "text"):
            run(kind, code, session)
    assert np.count_nonzero(session["strokes"]) < 0.01 * session["strokes"].size
    assert session["scores"].f1 > 0.75
    model_page = Path("model.html").read_text("utf-8")
    assert "F1 on held-out labels" in model_page and "vessel (2)" in model_page
    assert 'alt="overlay"' in Path("result.html").read_text("utf-8")
    classes = sd.open_image("result.ome.zarr/labels/segmentation").to_numpy()
    np.testing.assert_array_equal(tifffile.imread("crop.ome.tif"), classes[:, :96, :96])


@pytest.mark.parametrize("language", ["python", "sh"])
def test_readme(language, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The default bank takes a minute to learn.
    monkeypatch.setitem(training_inputs._DEFAULT_COUNT, 2, 4)
    monkeypatch.setitem(training_inputs._DEFAULT_SIZE, 2, 5)
    rng = np.random.default_rng(0)
    truth = (ndimage.gaussian_filter(rng.normal(size=(2, 128, 128)), (0, 9, 9)) > 0).astype("u1")
    images = rng.poisson(np.linspace(10, 60, 128) + 150 * truth).astype(np.uint16)
    tifffile.imwrite("stack.tif", images[0, ::2, ::2])
    tifffile.imwrite("stack_labels.tif", truth[0, ::2, ::2])
    sd.convert(images[1], "brain.ome.zarr")
    zarr.create_array("truth.zarr", data=truth[1])
    # The block that installs and tests is what CI itself runs.
    (code,) = (c for kind, c in blocks("README.md") if kind == language and "make test" not in c)
    run(language, code, {})
    assert sd.evaluate("axons.ome.zarr", "truth.zarr").f1 > 0.9
