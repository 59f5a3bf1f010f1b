"""Labels, masks and truths that could be taken for something else."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
import zarr

import sepdask as sd
from sepdask.io.image.opening import as_image
from sepdask.io.image.sampling import is_empty_mask

IMAGE = np.random.default_rng(0).uniform(0, 100, (40, 40)).astype(np.float32)


@pytest.mark.parametrize("classes", [(0, 1), (1, 2)])
def test_an_output_stands_for_its_classes(tmp_path, make_model, classes):
    out = tmp_path / "out.zarr"
    sd.segment(IMAGE, make_model("yx", classes=classes), out)
    found = zarr.open(out / "labels/segmentation/0")[...] == classes[1]
    assert 0 < found.sum() < found.size
    for path in (out, out / "labels/segmentation", out / "labels/segmentation/0"):
        assert sd.evaluate(path, found).f1 == 1
        assert sd.evaluate(out, path).f1 == 1
        assert sd.evaluate(found, found, mask=path).voxels == found.sum()


def test_a_mask_cannot_turn_voxels_into_an_object(tmp_path, make_model):
    inverted = replace(make_model("yx"), background=1)
    with pytest.raises(sd.InputError, match="0 is an object"):
        sd.segment(IMAGE, inverted, tmp_path / "out.zarr", mask=IMAGE > 50)
    assert not list(tmp_path.iterdir())


def test_a_bare_mask_beside_a_transposed_image(tmp_path, make_model):
    model, image = make_model("yx", classes=(1, 2)), xr.DataArray(IMAGE, dims=("x", "y"))
    with pytest.raises(sd.InputError, match="could be xy or yx"):
        sd.segment(image, model, tmp_path / "square.zarr", mask=IMAGE > 50)
    sd.segment(image[:30], model, tmp_path / "out.zarr", mask=IMAGE[:30] > 50)
    labels = zarr.open(tmp_path / "out.zarr/labels/segmentation/0")[...]
    np.testing.assert_array_equal(labels != 0, IMAGE[:30].T > 50)


def test_dims_may_be_in_capitals(make_model):
    model, image = make_model("yx"), xr.DataArray(IMAGE.T, dims=("X", "Y"))
    bank = model.features.banks[0]
    for apply in (model.predict_proba, lambda array: sd.convolve(array, bank)):
        np.testing.assert_array_equal(apply(image).transpose(..., "Y", "X"), apply(IMAGE))


def test_saving_never_replaces_an_image(tmp_path, make_model):
    path = tmp_path / "a.npy"
    np.save(path, IMAGE)
    with pytest.raises(sd.InputError, match="never replaced"):
        make_model().save(path)
    np.testing.assert_array_equal(np.load(path), IMAGE)
    for seed in (1, 2):
        make_model(seed=seed).save(tmp_path / "model")
    assert sd.load(tmp_path / "model").fingerprint() == make_model(seed=2).fingerprint()


def test_an_empty_mask_is_refused_and_one_voxel_is_enough(make_model, tmp_path):
    image, path = np.random.default_rng(0).normal(50, 30, (64, 64)), tmp_path / "mask.zarr"
    layout = {"shape": (10**6, 10**6), "chunks": (64, 64), "dtype": "u1"}
    store = zarr.create_array(path, **layout)
    for source, mask in [(image, np.zeros((64, 64))), (image, np.zeros((16, 16))), (path, path)]:
        with pytest.raises(sd.InputError, match="0 everywhere"):
            sd.segment(source, make_model("yx"), tmp_path / "out", mask=mask)
    store[123_456, 654_321] = 1
    assert not is_empty_mask(as_image(path))
