from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from scipy import ndimage

import sepdask as sd

LABELS = "labels/segmentation/0"
EXACT = {"probabilities": "float32"}


def read(out, path="0"):
    return zarr.open_array(out / path, mode="r")[...]


def noise(*shape):
    return np.random.default_rng(0).normal(50, 30, shape).astype(np.float32)


def test_a_2d_model_takes_a_series_of_stacks_slice_by_slice(make_model, tmp_path):
    model, image = make_model("yx"), noise(2, 6, 20, 22)
    image[0, 2] = 7
    mask = image > 5
    out = sd.segment(
        image, model, tmp_path / "a", axes="tzyx", mask=mask, block=(4, 8, 16), **EXACT
    )
    alone = np.array([[model.predict_proba(plane)[1] for plane in stack] for stack in image])
    np.testing.assert_array_equal(read(out.output)[:, 0], alone * mask)
    for stack in (image[1], da.from_array(image[1], chunks=(2, 9, 9))):
        np.testing.assert_array_equal(model.predict_proba(stack)[1], alone[1])
    with pytest.raises(sd.InputError, match="name its axes"):
        model.predict_proba(noise(20, 22, 3))
    image[1, 4, 9, 3] = np.nan
    with pytest.raises(sd.InputError, match=r"t=1, z=4, y=9, x=3.*skip_nan"):
        sd.segment(image, model, tmp_path / "b", axes="tzyx", region="2:,5:,:")


def test_channels_are_chosen_and_never_mixed_up_silently(make_model, tmp_path):
    model = replace(make_model("yx", n_channels=2), channel_names=("DAPI", "GFP"))
    data = noise(3, 20, 22)

    def named(*names):
        return xr.DataArray(data[: len(names)], dims=list("cyx"), coords={"c": list(names)})

    three = named("gfp", "RFP", "DAPI")
    out = sd.segment(three, model, tmp_path / "a", channel=["DAPI", 0], **EXACT).output
    np.testing.assert_array_equal(read(out)[0], model.predict_proba(data[[2, 0]])[1])
    with pytest.raises(sd.InputError, match="its channel was"):
        sd.segment(three, model, out, channel=[0, 2], **EXACT)
    for image, channel in ((three, None), (three, 1), (named("GFP", "dapi"), None)):
        with pytest.raises(sd.InputError, match=r"reads channels 0 \(DAPI\), 1 \(GFP\)"):
            sd.segment(image, model, tmp_path / "b", channel=channel)
    with pytest.raises(sd.InputError, match="those in training were"):
        model.predict_proba(named("GFP", "DAPI"))
    with pytest.warns(sd.SepdaskWarning, match="go by position"):
        model.predict_proba(named("405", "488"))


def test_skipping_nan_gives_the_clean_result_beyond_the_filters_reach(make_model, tmp_path):
    model, clean = make_model(size=(3, 5, 4)), noise(9, 24, 26)
    image = clean.copy()
    image[3:5, 7:12, :6], image[8, 16, 15] = np.nan, np.inf
    out = sd.segment(image, model, tmp_path / "a", skip_nan=True, block=8, **EXACT).output
    near = ndimage.binary_dilation(~np.isfinite(image), np.ones((3, 5, 5)))
    np.testing.assert_array_equal(read(out)[0], model.predict_proba(clean)[1] * ~near)
    assert not read(out, LABELS)[near].any()
