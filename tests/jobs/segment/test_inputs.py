from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from scipy import ndimage

import sepdask as sd
from sepdask.io.image.opening import as_image
from sepdask.jobs.segment.intensities import intensity_doubts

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


def test_another_spacing_is_pointed_out(make_model, tmp_path):
    model, stack = replace(make_model("yx"), voxel_size=(0.5, 0.5)), noise(5, 20, 22)
    sd.segment(stack, model, tmp_path / "a", voxel_size=(9, 0.6, 0.4))
    with pytest.warns(sd.SepdaskWarning, match=r"1 x 1, but .* 0.5 x 0.5.*--level"):
        sd.segment(stack, model, tmp_path / "b", voxel_size=(0.5, 1, 1))


def blobs(seed, shape=(192, 192), rarity=1.3):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=shape), 4)
    truth = field > rarity * field.std()
    glow = ndimage.gaussian_filter(truth * 1500.0, 1)
    return (400 + glow + rng.normal(0, 60, shape)).astype(np.float32), truth


@pytest.fixture(scope="module")
def trained():
    bank = sd.gaussian_bank([1.0], (1, 1))
    return sd.train(*blobs(0), bank=bank, classifier="logistic", samples=2000)


def doubts(model, image):
    return list(intensity_doubts(model, as_image(image), None, [0]))


@pytest.mark.parametrize("recorded", [True, False])
def test_only_another_scale_of_intensity_is_doubted(trained, recorded):
    model = trained if recorded else replace(trained, intensities=None)
    image, _ = blobs(1)
    hot = image.copy()
    hot[::50, ::50] = 65535
    alike = {
        "another field": image,
        "a third brighter": 1.3 * image,
        "sparse": blobs(2, (512, 512), 3.2)[0],
        "only background": blobs(3, rarity=9)[0],
        "mostly objects": blobs(4, rarity=-1)[0],
        "padded": np.pad(image, 300),
        "padded with white": np.pad(image, 300, constant_values=65535),
        "background clipped": image * (image > 900),
        "hot pixels": hot,
        "blank": np.zeros((64, 64)),
        "not finite": np.where(image > 500, image, np.nan),
    }
    assert [name for name, each in alike.items() if doubts(model, each)] == []
    other = {"16 times": 16 * image, "0 to 1": image / 2100, "offset": image + 32768}
    other["padded, 16 times"] = np.pad(16 * image, 100)
    if recorded:
        other["8 bits"] = (image / 16).astype(np.uint8)
    assert [name for name, each in other.items() if not doubts(model, each)] == []


def test_renormalising_undoes_a_gain_whatever_the_region(trained, tmp_path):
    image, truth = blobs(1)
    dim = (image / 16 + 3).astype(np.uint8)
    with pytest.warns(sd.SepdaskWarning, match="--renormalise"):
        plain = sd.segment(dim, trained, tmp_path / "plain").output
    options = {"renormalise": True, **EXACT}
    full = sd.segment(dim, trained, tmp_path / "full", **options).output
    best = sd.evaluate(trained.predict_proba(image)[1] >= trained.threshold, truth).f1
    assert sd.evaluate(plain, truth).f1 < 0.1 < 0.9 < best - 0.01 < sd.evaluate(full, truth).f1
    options |= {"region": "20:70,100:", "block": 32}
    sd.segment(dim, trained, tmp_path / "part", part="0/2", **options)
    part = sd.segment(dim, trained, tmp_path / "part", **options).output
    assert read(part).tobytes() == read(full)[:, 20:70, 100:].tobytes()
    (found,) = zarr.open_group(part, mode="r").attrs["sepdask"]["normalisation"]
    assert found["scale"] / trained.features.normalisation.scale[0] == pytest.approx(16, rel=0.05)
    with pytest.raises(sd.InputError, match="has one value"):
        sd.segment(0 * dim, trained, tmp_path / "no", renormalise=True)
    with pytest.raises(sd.InputError, match="Train it again"):
        sd.segment(dim, replace(trained, intensities=None), tmp_path / "no", renormalise=True)
