import numpy as np
import pytest
from scipy import ndimage

import sepdask as sd
from sepdask.jobs.measure.selection import Selection
from sepdask.jobs.measure.tubes import thickness


def selection(mask, voxel_size=None):
    return Selection.open(mask, label=None, axes=None, level=None, voxel_size=voxel_size)


@pytest.mark.parametrize("voxels", [2**10, 2**22])
@pytest.mark.parametrize("spacing", [(1, 1), (0.5, 0.2)])
def test_the_radius_is_the_greatest_depth_whatever_the_blocks(voxels, spacing, monkeypatch):
    monkeypatch.setattr(thickness, "_BLOCK_VOXELS", voxels)
    mask = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(150, 170)), 20) > 0
    depth = ndimage.distance_transform_edt(mask, spacing).max()
    found = thickness.largest_radius(None, selection(mask, spacing), hollow=False, show=False)
    assert 11 * min(spacing) < depth <= found < depth + min(spacing)


@pytest.mark.parametrize("hollow", [False, True])
def test_a_thick_vessel_is_measured_by_default(hollow, tmp_path):
    distance = np.hypot(*(np.indices((40, 40)) - 20))[..., None] * np.ones(60)
    mask = (distance <= 14) & (distance >= 11 * hollow)
    for voxels in (mask.size, 0):
        report = sd.measure_tubes(mask, tmp_path / "out", hollow=hollow)
        assert (report.voxels, report.max_radius, report.total.too_thick) == (voxels, 15, 0)
        assert (report.total.length, report.total.mean_radius) == pytest.approx((60, 14), rel=0.05)


def test_a_solid_image_is_refused_unless_a_radius_is_given(tmp_path):
    with pytest.raises(sd.InputError, match="too thick to trace"):
        sd.measure_tubes(np.ones((30, 30), bool), tmp_path / "out")
    with pytest.warns(sd.SepdaskWarning, match="left out"):
        sd.measure_tubes(np.ones((30, 30), bool), tmp_path / "out", max_radius=5)
