import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage as ndi
import skimage
import xarray as xr
import zarr

import sepdask as sd
from sepdask.jobs.measure.objects import totals


def table(image, **options):
    sd.label_objects(image, "out", table="t.csv", overwrite=True, **options)
    return pd.read_csv("t.csv")


@pytest.mark.parametrize("spacing", [(2, 0.5, 0.25), (0.5, 0.3)])
def test_axes_and_intensities_are_scikit_images(spacing):
    rng, shape, axes = (
        np.random.default_rng(0),
        (14, 30, 30)[-len(spacing) :],
        "zyx"[-len(spacing) :],
    )
    mask = ndi.gaussian_filter(rng.random(shape), 1.2) > 0.54
    light = rng.integers(0, 60_000, (2, *shape), np.uint16)
    named = xr.DataArray(light, {"c": ["DAPI", "c-Fos"]}, ("c", *axes))
    rows = table(mask, block=8, min_size=12, voxel_size=spacing, intensity=named)
    known = skimage.measure.regionprops(zarr.open("out/0")[...], light[1], spacing=spacing)
    assert len(known) > 3
    expected = {
        "axis_major_length": [r.axis_major_length for r in known],
        "axis_minor_length": [r.axis_minor_length for r in known],
        "mean_intensity_1": [r.intensity_mean for r in known],
        "mean_intensity_c-Fos": [r.intensity_mean for r in known],
        "sum_intensity_c-Fos": [r.image_intensity.sum() for r in known],
        "max_intensity_c-Fos": [r.intensity_max for r in known],
        "std_intensity_c-Fos": [r.intensity_std for r in known],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(rows[name], values, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (2, 1, 1), (1, 1)])
def test_a_balls_surface_and_a_spheroids_are_those_of_geometry(spacing):
    z, *plane = np.meshgrid(*(np.arange(-32.3, 32, step) for step in spacing), indexing="ij")
    name, across = "surface_area" if len(spacing) == 3 else "perimeter", sum(x**2 for x in plane)
    # With radii of 10, and then with one of 30.
    known = [(1256.6, 1), (3089.4, 0.846)] if len(spacing) == 3 else [(62.83, 1), (133.65, 0.814)]
    for stretch, expected in zip((1, 3), known, strict=True):
        row = table((z / stretch) ** 2 + across < 100, voxel_size=spacing, block=32).iloc[0]
        np.testing.assert_allclose([row[name], row.sphericity], expected, rtol=0.03)


def test_instance_labels_keep_their_ids_even_in_parts(monkeypatch):
    monkeypatch.setattr(totals, "_ROWS_AT_ONCE", 2)
    labels = np.zeros((6, 20, 20), np.uint64)
    labels[:3, :9, :9], labels[:3, 9:, :9], labels[4:, 3:, 12:] = 2**64 - 1, 40, 7
    labels[0, 0, 19] = 40
    rows = table(labels, shard=(4, 8, 8))
    np.testing.assert_array_equal(zarr.open("out/0")[...], labels)
    assert dict(zip(rows.id, rows.voxels, strict=True)) == {7: 272, 40: 298, 2**64 - 1: 243}
    pd.testing.assert_frame_equal(table(labels), rows)
    report = sd.label_objects(labels, "out")
    assert (report.objects, report.split, report.voxels) == (3, None, 0)
    assert table(labels, keep_ids=False).id.tolist() == [1, 2, 3, 4]
    assert table(labels * (labels == 40), keep_ids=True).id.tolist() == [40]
    with pytest.raises(sd.InputError, match="takes no min_size"):
        table(labels, keep_ids=True, min_size=2)


def test_classes_of_large_objects_are_not_taken_for_ids():
    classes = np.zeros((9, 8000), np.uint8)
    classes[::3, np.arange(8000) % 1024 < 500] = [[1], [2], [3]]
    assert sd.label_objects(classes, "out").objects == 24


def test_counts_by_region_of_a_coarser_atlas_add_up_to_the_parents():
    rng = np.random.default_rng(0)
    mask, atlas = rng.random((8, 24, 36)) < 0.08, rng.choice([0, 5, 6, 614454277], (2, 3, 3))
    atlas = atlas.repeat(2, 1).repeat(3, 2).astype(np.uint32)
    paths = {1: [1], 2: [1, 2], 5: [1, 2, 5], 6: [1, 2, 6], 614454277: [1, 614454277], 9: [1, 9]}
    listed = [{"id": n, "name": f"area {n}", "structure_id_path": p} for n, p in paths.items()]
    Path("structures.json").write_text(json.dumps(listed))
    options = {"regions": atlas, "region_names": "structures.json", "voxel_size": (10, 2, 2)}
    rows = table(mask, counts="c.csv", region=":,2:,5:30", block=10, **options)
    fine, box = np.kron(atlas, np.ones((4, 4, 4), int)), np.s_[:, 2:, 5:30]
    labels, n = ndi.label(mask[box])
    centres = np.add(ndi.center_of_mass(labels > 0, labels, range(1, n + 1)), 0.5).astype(int)
    assert rows.region.tolist() == fine[box][*centres.T].tolist()
    assert set(rows.region_name[rows.region == 5]) == {"area 5"}
    counts = pd.read_csv("c.csv", index_col="region")
    assert counts.index.tolist() == [0, 1, 2, 5, 6, 614454277]
    for region, members in {5: [5], 2: [5, 6], 1: [5, 6, 614454277]}.items():
        count, volume = rows.region.isin(members).sum(), 40 * np.isin(fine[box], members).sum()
        found = counts.loc[region, ["total_count", "total_volume", "total_density_per_mm3"]]
        np.testing.assert_allclose(found.to_numpy(float), [count, volume, 1e9 * count / volume])
    again = sd.label_objects(mask, "out", region=":,2:,5:30", **options)
    assert (
        again.regions
        == rows.region.value_counts().to_dict()
        == dict(counts["count"].loc[lambda c: c > 0])
    )


def test_the_plan_allows_for_the_objects():
    few, many = np.zeros((2, 64, 128, 128), bool)
    few[::16, ::16, ::16] = many[::2, ::2, ::2] = True
    plans = [sd.label_objects(m, "out", dry_run=True, shard=m.shape) for m in (few, many)]
    assert plans[1].worker_memory - plans[0].worker_memory > 300 * many.sum()
