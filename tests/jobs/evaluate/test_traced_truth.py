import json
import os
from pathlib import Path

import numpy as np
import pytest

import sepdask as sd
from benchmarks.phantoms import tube
from sepdask.cli import main

SHAPE, SIZE = (16, 40, 90), (1.0, 0.5, 0.5)
MASK = tube(SHAPE, (8, 10, 5), (6, 12, 40), 2.2, SIZE)


@pytest.fixture(autouse=True)
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.swc").write_text("1 0 5 10 8 2.2 -1\n2 0 40 12 6 2.2 1\n")


def test_a_trace_scores_the_tube_of_its_radii_and_an_offset_moves_it(capsys):
    options = {"voxel_size": SIZE, "trace_units": "micrometres"}
    scores = sd.evaluate(MASK, "t.swc", cl_dice=True, **options)
    assert (scores.f1, scores.cl_dice) == pytest.approx((1, 1), abs=0.01)
    np.save("moved.npy", np.roll(MASK, 9, axis=1))
    flags = "--voxel-size 1,0.5,0.5 --trace-units micrometres --offset 0,9,0 --json"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["evaluate", "moved.npy", "--truth", "t.swc", *flags.split()])
    assert json.loads(capsys.readouterr().out)["f1"] == scores.f1


def test_the_graph_that_tubes_writes_lies_on_its_mask_and_on_a_preview_of_that():
    sd.convert(MASK.view("u1"), "mask", voxel_size=SIZE)
    sd.measure_tubes("mask", "lines", graph="g.swc")
    sd.apply("mask", np.abs, "preview", halo=0, region=":,10:,30:")
    for prediction in ("mask", "preview"):
        assert sd.evaluate(prediction, "g.swc", trace_units="micrometres").f1 > 0.9


@pytest.mark.parametrize(
    ("truth", "options", "message"),
    [
        ("t.swc", {"voxel_size": SIZE}, "whether it is in voxels or micrometres"),
        ("t.swc", {"trace_units": "micrometres"}, "declares no voxel size"),
        ("t.swc", {"offset": (0, 500, 0)}, "lie outside"),
        ("t.swc", {"objects": True}, "trace"),
        (MASK, {"offset": (0, 1, 0)}, "are for an SWC trace or points"),
    ],
)
def test_a_trace_that_cannot_be_placed_is_refused(truth, options, message):
    with pytest.raises(sd.InputError, match=message):
        sd.evaluate(MASK, truth, **options)


@pytest.mark.skipif("SEPDASK_DATA" not in os.environ, reason="needs SEPDASK_DATA")
def test_a_real_trace_gives_the_mask_that_was_computed_from_it():
    stem = Path(os.environ["SEPDASK_DATA"], "diadem_op/OP_4")
    options = {"voxel_size": (3.03, 1, 1), "trace_units": "voxels"}
    assert sd.evaluate(f"{stem}_mask.tif", f"{stem}.swc", **options).f1 > 0.97
