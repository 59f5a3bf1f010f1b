import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import ndimage

import sepdask as sd
from benchmarks.phantoms import tube
from sepdask.jobs.measure.tubes import tracing

SHAPE = (11, 50, 96)
TRUNK = tube(SHAPE, (5, 10, 4), (5, 14, 92), 2.5)
TWIG = tube(SHAPE, (5, 11, 24), (5, 45, 20), 2)
BROKEN = TRUNK & (abs(np.arange(96) - 64) > 3)  # by a gap of 7, across a seam


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setitem(tracing.TILE_SIDE, 3, 32)


def measure(mask, **options):
    return sd.measure_tubes(mask, "out", overwrite=True, branches="b.csv", **options)


def test_a_short_gap_between_facing_ends_becomes_part_of_one_branch():
    assert measure(BROKEN, bridge=5).counts["pieces"] == 2
    report = measure(BROKEN, bridge=9)
    assert report.counts == {"nodes": 2, "branches": 1, "pieces": 1, "loops": 0}
    assert (report.total.length, report.total.mean_radius) == pytest.approx((88, 2.5), rel=0.04)
    assert 7 < pd.read_csv("b.csv").bridged_length[0] < 15
    assert ndimage.label(zarr.open("out/0")[...], np.ones((3, 3, 3)))[1] == 1


def test_ends_that_lie_side_by_side_are_not_bridged():
    mask = np.zeros((30, 60), bool)
    mask[10:13, :40] = mask[16:19, :40] = True
    assert measure(mask, bridge=10).counts["pieces"] == 2


def test_probabilities_forbid_a_bridge_through_nothing_and_allow_one_to_a_side():
    apart = TWIG & (np.arange(50) > 18)[:, None]
    mask = BROKEN | apart
    assert measure(mask, bridge=9).counts["pieces"] == 2  # by shape, only the trunk is mended
    odds = np.where(mask, 0.9, 0.2 * ndimage.binary_dilation(TWIG))
    report = measure(mask, bridge=9, probabilities=odds)
    assert (report.counts["pieces"], report.total.branch_points) == (2, 1)


def test_stored_probabilities_are_found_or_named():
    odds = np.where(BROKEN, 0.9, 0).astype("f4")
    for gap, pieces in ((0, 2), (0.2, 1)):
        sd.apply(odds + gap * (TRUNK & ~BROKEN), np.abs, "odds", halo=0, overwrite=True)
        sd.threshold("odds", 0.5, "labels", overwrite=True)
        sd.label_objects("labels", "objects", overwrite=True)
        assert measure("labels", bridge=9).counts["pieces"] == pieces
        assert measure("objects", bridge=9, probabilities="labels").counts["pieces"] == pieces
