import numpy as np
import pandas as pd
import pytest
import scipy.ndimage as ndi
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import sepdask as sd


def ids(image, **options):
    report = sd.label_objects(image, "out", overwrite=True, **options)
    found = zarr.open_array("out/0", mode="r")[...]
    assert report.objects == found.max()
    return found


def balls(shape, centres, radius):
    """Each voxel within the radius has the number of its nearest centre."""
    away = np.linalg.norm(np.indices(shape).T[..., None, :] - centres, axis=-1).T
    return ((away.argmin(axis=0) + 1) * (away.min(axis=0) <= radius)).astype(np.uint16)


@settings(max_examples=6)
@given(st.lists(st.integers(6, 30), min_size=2, max_size=3), st.integers(0, 999), st.data())
def test_ids_and_tables_are_the_same_for_any_shards(shape, seed, data):
    field = ndi.gaussian_filter(np.random.default_rng(seed).random(shape), 1.5)
    options = {
        "split": "shape",
        "axes": "zyx"[-len(shape) :],
        "connectivity": data.draw(st.integers(1, len(shape))),
        "min_size": data.draw(st.sampled_from([0, 9])),
        "fill_holes": data.draw(st.booleans()) and len(shape) == 2,
    }
    mask, shard = field > np.median(field), [data.draw(st.integers(n // 3, n)) for n in shape]
    whole, rows = ids(mask, table="t.csv", **options), pd.read_csv("t.csv")
    np.testing.assert_array_equal(ids(mask, shard=shard, table="t.csv", **options), whole)
    pd.testing.assert_frame_equal(pd.read_csv("t.csv"), rows, check_exact=True)
    numbers, firsts = np.unique(whole, return_index=True)
    assert (np.diff(firsts[numbers > 0]) > 0).all()
    assert options["min_size"] or (whole[mask] > 0).all()


def test_equal_balls_that_touch_at_the_corners_of_blocks_come_apart():
    centres = [(11.5, 11.5, 11.5), (11.5, 11.5, 23.5), (11.5, 23.5, 23.5), (23.5, 23.5, 23.5)]
    truth = balls((32, 32, 32), centres, 7.5)
    assert ids(truth > 0).max() == 1
    assert np.mean(ids(truth > 0, split="shape", block=12)[truth > 0] == truth[truth > 0]) > 0.97


@pytest.mark.parametrize("turn", [0, 0.1, 0.5, np.pi / 4])
def test_an_ellipse_stays_whole(turn):
    y, x = np.indices((90, 90)) - 44.3
    along, across = x * np.cos(turn) + y * np.sin(turn), y * np.cos(turn) - x * np.sin(turn)
    assert ids(np.hypot(along / 36, across / 9) < 1, split="shape").max() == 1


def test_sizes_that_suggest_merged_objects_are_pointed_out():
    centres = [(8, 8 + 16 * i) for i in range(5)] + [(30, 8 + 9 * i) for i in range(8)]
    mask = balls((40, 90), centres, 6) > 0
    assert "--split shape" in sd.label_objects(mask, "whole").advice
    report = sd.label_objects(mask, "split", split="shape")
    assert (report.objects, report.advice) == (13, None)


def nuclei(seed):
    rng = np.random.default_rng(seed)
    centres = np.array([(y, x) for y in range(10, 90, 20) for x in range(10, 90, 10)])
    centres = (centres + rng.uniform(-1, 1, centres.shape))[rng.random(len(centres)) < 0.8]
    truth = balls((96, 96), centres, 6)
    return (
        ndi.gaussian_filter(100.0 * (truth > 0), 1) + rng.normal(20, 5, truth.shape),
        truth,
        centres,
    )


def test_from_labelled_nuclei_to_one_object_each():
    sd.train(*nuclei(0)[:2], zero="instances", steps=100, out="m.model")
    image, truth, _ = nuclei(1)
    sd.segment(image, "m.model", "seg")
    found = ids("seg")
    assert sd.evaluate("out", truth, objects=True).f1 > 0.95
    assert ids("seg", split="none").max() < truth.max() / 2
    sd.segment(image, "m.model", "parts", shard=32, probabilities="none")
    np.testing.assert_array_equal(ids("parts", shard=(23, 48)), found)
    sd.convert("seg", "copy")
    for wrong, message in [("copy", "without what separates"), ("seg/separation", "intensities")]:
        with pytest.raises(sd.InputError, match=message):
            sd.label_objects(wrong, "other")
    with pytest.raises(sd.InputError, match="Add --objects"):
        sd.evaluate("out", truth)
    sd.threshold("seg", sd.load("m.model").threshold, "again")
    assert ids("again").max() == found.max()
    assert ids("seg", region="0:40,:").max() == len(np.unique(truth[:40])) - 1


def test_from_clicks_to_one_object_each():
    image, _, centres = nuclei(0)
    pd.DataFrame(centres, columns=["axis-0", "axis-1"]).to_csv("a.csv", index_label="index")
    model = sd.train(image, "a.csv", steps=100)
    image, _, centres = nuclei(1)
    pd.DataFrame(centres, columns=["axis-0", "axis-1"]).to_csv("b.csv", index_label="index")
    sd.segment(image, model, "seg")
    ids("seg")
    assert sd.evaluate("out", "b.csv", objects=True).f1 > 0.9


def test_a_classifier_that_is_no_network_splits_by_shape_and_drops_specks():
    image, truth, _ = nuclei(0)
    bank = sd.SeparableBank([np.ones((1, 1))] * 2)
    model = sd.train(image, truth, zero="instances", classifier="logistic", bank=bank)
    image[0, 0] = 120
    sd.segment(image, model, "seg")
    assert (ids("seg")[0, 0], ids("seg", min_size=0)[0, 0]) == (0, 1)
    assert sd.label_objects("seg", "other").split == "shape"
