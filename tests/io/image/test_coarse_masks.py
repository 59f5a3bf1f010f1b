import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import sepdask as sd
from sepdask.errors import OutputExistsError
from sepdask.geometry import Grid, Region
from sepdask.io.image.image import read_mask
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.models.denoising.dictionaries import KroneckerDictionary

RNG = np.random.default_rng(0)
PLANE = RNG.normal(50, 60, (45, 64)).astype(np.float32)
COARSE = RNG.random((13, 18)) > 0.5


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def enlarged(mask, shape):
    pairs = zip(mask.shape, shape, strict=True)
    places = [[math.floor(Fraction(2 * i + 1, 2 * n) * m) for i in range(n)] for m, n in pairs]
    return mask[np.ix_(*places)]


def as_read(mask, image, frame=0, **options):
    source = as_image(image, **options)
    opened = open_aligned(mask, source, "mask", **options)
    return read_mask(opened, Region.whole(source.spatial_shape), frame)


def placed(values, step, origin, units="um"):
    lengths = zip("yx", values.shape, strict=True)
    coords = {a: (a, origin + step * np.arange(n), {"units": units}) for a, n in lengths}
    return xr.DataArray(values, coords, ["y", "x"])


def read(path):
    return zarr.open_array(path, mode="r")[...]


@given(st.floats(1.25, 9), st.integers(1, 7), st.tuples(*[st.integers(2, 30)] * 3))
def test_any_region_has_the_voxels_under_its_centres(ratio, depth, cell):
    shape = (9, 45, 64)
    mask = np.random.default_rng(0).random((depth, int(45 / ratio), int(64 / ratio))) > 0.5
    opened = open_aligned(mask, as_image(np.zeros(shape)), "mask")
    expected, grid = enlarged(mask, shape), Grid(shape, cell)
    for region in (grid[0], grid[len(grid) // 2], grid[len(grid) - 1]):
        np.testing.assert_array_equal(read_mask(opened, region, 0), expected[region.slices])


def test_each_frame_has_its_own_mask_or_all_have_one():
    frames, masks = np.stack([PLANE] * 2), np.stack([COARSE, ~COARSE])
    expected = enlarged(COARSE, PLANE.shape)
    np.testing.assert_array_equal(as_read(masks, frames, 1, axes="tyx"), ~expected)
    np.testing.assert_array_equal(as_read(COARSE, frames, 1, axes="tyx"), expected)


def test_coordinates_are_used_where_both_have_them():
    mask, image = COARSE[:12, :16], placed(PLANE, 0.1, 3)
    binned = as_read(placed(mask, 400, 3150, "nm"), image)
    np.testing.assert_array_equal(binned, mask.repeat(4, 0).repeat(4, 1)[:45])
    sampled = as_read(placed(mask, 0.4, 3), image)
    np.testing.assert_array_equal(sampled[::4, ::4], mask)
    np.testing.assert_array_equal(sampled[2::4, 2:-2:4], mask[1:, 1:])
    for step, origin in ((0.4, 4), (0.1, 3), (0.5, 3.2)):
        with pytest.raises(sd.InputError, match="voxel sizes and origins"):
            as_read(placed(mask, step, origin), image)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ((45, 63), "cropped"),
        ((44, 32), "cropped"),
        ((45, 40), "cropped"),
        ((32, 23), "transposed"),
        ((64, 45), "larger"),
        ((90, 128), "larger"),
        ((2, 9, 13), "other axes"),
    ],
)
def test_a_shape_of_another_field_is_refused(shape, reason):
    with pytest.raises(sd.InputError, match=reason):
        as_read(np.ones(shape, bool), PLANE)


def test_a_coarse_mask_must_say_its_order_beside_an_image_stored_as_xy():
    image = xr.DataArray(PLANE[:, :45], dims=["x", "y"])
    with pytest.raises(sd.InputError, match="could be xy or yx"):
        as_read(COARSE[:, :13], image)


def test_a_level_of_an_output_is_a_mask(make_model):
    wide = np.resize(PLANE, (9, 1031))
    sd.segment(wide, make_model("yx"), "out")
    labels = [read(f"out/labels/segmentation/{level}") != 0 for level in range(3)]
    expected = labels[2].repeat(4, 0).repeat(4, 1)[:9, :1031]
    assert 0 < expected.mean() < 1
    for mask in ("out/2", "out/labels/segmentation/2", sd.open_image("out", level=2)):
        np.testing.assert_array_equal(as_read(mask, wide), expected)
    np.testing.assert_array_equal(as_read("out", "out", level=1), labels[1])
    np.testing.assert_array_equal(as_read("out", wide[::2, ::2]), labels[1])
    with pytest.raises(sd.InputError, match="larger"):
        as_read("out", wide[:, :-1])


def test_jobs_treat_it_as_the_enlarged_mask(make_model):
    full, model = enlarged(COARSE, PLANE.shape), make_model("yx")
    haar = KroneckerDictionary([[[1, 1], [1, -1]]] * 2)
    for name, mask, shard in (("coarse", COARSE, 16), ("full", full, 64)):
        sd.segment(PLANE, model, name, mask=mask, shard=shard)
        sd.denoise(PLANE, out=f"{name}2", mask=mask, shard=shard, sigma=50, dictionary=haar)
    for path in ("/0", "/labels/segmentation/0", "2/0"):
        np.testing.assert_array_equal(read(f"coarse{path}"), read(f"full{path}"))
    assert sd.evaluate("full", PLANE > 50, mask=COARSE) == sd.evaluate(
        "full", PLANE > 50, mask=full
    )
    with pytest.raises(OutputExistsError, match="mask"):
        sd.segment(PLANE, model, "coarse", mask=~COARSE)


@pytest.mark.parametrize("block", [16, 64])
def test_shards_outside_are_not_read(make_model, block):
    zarr.create_array("in.zarr", data=PLANE, chunks=(8, 8))
    for chunk in Path("in.zarr/c").glob("*/[3-7]"):
        chunk.write_bytes(b"damaged")
    mask = np.zeros((11, 16), bool)
    mask[:, :4] = True
    sd.segment("in.zarr", make_model("yx"), "out", mask=mask, shard=16, block=block)
    sd.segment(PLANE, make_model("yx"), "clean", mask=enlarged(mask, PLANE.shape))
    np.testing.assert_array_equal(read("out/0"), read("clean/0"))
    assert [path.name for path in Path("out/0/c/0").glob("*/*")] == ["0"] * 3
