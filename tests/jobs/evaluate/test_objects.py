import json
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import sepdask as sd
from sepdask.cli import main
from sepdask.jobs.evaluate import objects


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_a_row(text):
    """Each character is a column of 4 by 4 voxels."""
    return np.kron([[int(c) for c in text]], np.ones((4, 4), np.uint8)).astype(np.uint8)


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([0, 0.2, 0.5]))
def test_scores_are_those_of_an_optimal_assignment(client, seed, iou):
    rng = np.random.default_rng(seed)
    truth = np.kron(rng.permutation(24).reshape(2, 3, 4), np.ones((3, 4, 4), int))
    found = np.roll(truth * 7 % 20, rng.integers(0, 3, 3), (0, 1, 2))
    shared = np.histogram2d(truth.ravel(), found.ravel(), [range(25), range(21)])[0]
    ious = (shared / (shared.sum(0) + shared.sum(1)[:, None] - shared))[1:, 1:]
    fits = (ious >= iou) & (ious > 0)
    stored = zarr.create_array({}, data=found, chunks=(4, 5, 7))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "_BLOCK_VOXELS", 140)
        scores = sd.evaluate(stored, truth, objects=True, iou=iou, client=client)
    assert scores.matched == fits[linear_sum_assignment(fits, maximize=True)].sum()
    assert (scores.true_objects, scores.predicted_objects, scores.count_error) == (23, 19, -4)
    assert scores.f1 == pytest.approx(2 * scores.matched / 42)
    assert scores.seg == pytest.approx(ious[shared[1:, 1:] > 24].sum() / 23)


def test_splits_merges_masks_and_frames(client):
    truth, found = in_a_row("111102203304400"), in_a_row("556607777700009")
    scores = sd.evaluate(found, truth, objects=True, client=client)
    assert (scores.splits, scores.merges, scores.matched) == (1, 1, 1)
    assert scores.f1_by_iou[0] == 0.5
    masks = sd.evaluate(found > 0, 255 * (truth > 0), objects=True, client=client)
    assert (masks.true_objects, masks.predicted_objects, masks.splits) == (4, 3, 0)
    part = sd.evaluate(found, truth, objects=True, mask=in_a_row("111111111100000"), client=client)
    assert (part.true_objects, part.predicted_objects) == (3, 3)
    twice = [np.stack([each, each]) for each in (found, truth)]
    assert sd.evaluate(*twice, objects=True, axes="tyx", client=client).true_objects == 8


def test_points_match_by_physical_distance(client, capsys):
    np.save("found.npy", in_a_row("1020030"))
    Path("p.csv").write_text("index,axis-0,axis-1\n0,1.5,1.5\n1,1.5,2\n2,1.5,12.5\n")
    options = {"objects": True, "voxel_size": (1, 2), "client": client}
    near, far = (sd.evaluate("found.npy", "p.csv", distance=d, **options) for d in (5.9, 6.1))
    assert (near.matched, far.matched, far.true_objects, far.unit) == (1, 2, 3, "micrometer")
    assert sd.evaluate("found.npy", "p.csv", region=":,8:", distance=7, **options).recall == 1
    with pytest.raises(SystemExit, match=r"^0$"):
        main(
            ["evaluate", "found.npy", "--truth", "p.csv", "--objects", "--offset", "0,-3", "--json"]
        )
    assert json.loads(capsys.readouterr().out)["matched"] == 1
    for wrong, message in [({}, "Add --objects"), ({"objects": True, "iou": 0.5}, "iou is not")]:
        with pytest.raises(sd.InputError, match=message):
            sd.evaluate("found.npy", "p.csv", **wrong)
