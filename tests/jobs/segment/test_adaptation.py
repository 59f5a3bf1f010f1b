from dataclasses import astuple, replace

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from scipy import ndimage

import sepdask as sd
from sepdask.io.image.opening import as_image
from sepdask.learn.adaptation import ImageAdapter
from sepdask.models.intensity.matching import Change
from sepdask.models.intensity.quantiles import INTENSITY_QUANTILES

QUICK = {"bank": sd.gaussian_bank([1.0], (1, 1)), "classifier": "logistic", "samples": 2000}
EXACT = {"probabilities": "float32"}


def blobs(seed, shape=(192, 192), rarity=1.3, noise=60, size=4):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=shape), size)
    truth = field > rarity * field.std()
    glow = ndimage.gaussian_filter(truth * 600.0, 1)
    return (400 + glow + rng.normal(0, noise, shape)).astype(np.float32), truth


IMAGE, TRUTH = blobs(1)


@pytest.fixture(scope="module")
def trained():
    return sd.train(*blobs(0), **QUICK)


@pytest.fixture(params=["profiles", "quantiles"])
def model(request, trained):
    """With what is recorded today, and with what the release recorded."""
    quantiles = tuple(np.quantile(blobs(0)[0], INTENSITY_QUANTILES).tolist())
    old = replace(trained, profiles=None, intensities=(quantiles,))
    return trained if request.param == "profiles" else old


def change(model, image, renormalise=None):
    return ImageAdapter(model, as_image(image), renormalise=renormalise).adaptation.changes[0]


def read(out, path="0"):
    return zarr.open_array(out / path, mode="r")[...]


def notes(out):
    return zarr.open_group(out, mode="r").attrs["sepdask"]


def test_an_image_at_the_same_gain_is_left_as_it_is(model):
    hot = IMAGE.copy()
    hot[::50, ::50] = 65535
    alike = {
        "another field": IMAGE,
        "sparse": blobs(2, (512, 512), 3.2)[0],
        "empty": blobs(3, rarity=9)[0],
        "half objects": blobs(4, rarity=0)[0],
        "noisier": blobs(5, noise=120)[0],
        "cleaner": blobs(6, noise=15)[0],
        "padded": np.pad(IMAGE, 300),
        "hot pixels": hot,
        "blank": np.zeros((64, 64)),
        "tiny": IMAGE[:9, :9],
        "partly NaN": np.where(np.arange(192) < 100, IMAGE, np.nan),
    }
    assert [name for name, each in alike.items() if change(model, each) != Change()] == []


@pytest.mark.parametrize(
    ("gain", "offset"), [(0.5, 0), (1.5, 0), (16, 0), (1 / 1300, 0), (1, 200), (1, -400), (3, 5000)]
)
def test_gain_and_offset_are_found_however_many_objects_there_are(model, gain, offset):
    for rarity in (0.8, 1.3, 2.8, 9):
        image = blobs(7, rarity=rarity)[0]
        found = change(model, gain * image + offset)
        assert found.gain == pytest.approx(gain, rel=0.15)
        assert (gain * 400 + offset - found.offset) / found.gain == pytest.approx(400, abs=30)


def test_every_way_to_apply_a_model_undoes_a_cut_to_8_bits(model, tmp_path):
    dim = (IMAGE / 16 + 3).astype(np.uint8)
    full = sd.segment(dim, model, tmp_path / "full", **EXACT).output
    assert sd.evaluate(full, TRUTH).f1 > 0.93
    assert notes(full)["adaptation"]["gain"] == [pytest.approx(1 / 16, rel=0.15)]
    for array in (dim, da.from_array(dim, 70), xr.DataArray(dim, dims=list("yx")).chunk(50)):
        np.testing.assert_array_equal(model.predict_proba(array)[1], read(full)[0])
    assert sd.evaluate(model.predict_proba(dim, renormalise=False), TRUTH).f1 < 0.1
    options = {"region": "20:70,100:", "block": 32, **EXACT}
    sd.segment(dim, model, tmp_path / "part", part="0/2", **options)
    part = sd.segment(dim, model, tmp_path / "part", **options).output
    assert read(part).tobytes() == read(full)[:, 20:70, 100:].tobytes()
    with pytest.raises(sd.InputError, match="renormalise"):
        sd.segment(dim, model, full, renormalise=False, **EXACT)


def test_a_cut_in_bit_depth_that_hides_the_noise_is_undone(model):
    assert change(model, (IMAGE / 48).astype("u1")).gain == pytest.approx(1 / 48, rel=0.2)


def test_a_pool_of_unlike_images_is_matched_after_a_cut_to_8_bits(trained):
    pool = np.quantile([IMAGE * 0.7, IMAGE * 1.2, IMAGE * 2.5], INTENSITY_QUANTILES)
    old = replace(trained, profiles=None, intensities=(tuple(pool.tolist()),))
    found = change(old, (IMAGE / 16).astype("u1"))
    assert found.offset == 0
    assert 1 / 40 < found.gain < 1 / 11


def test_an_exact_rescaling_hides_no_other_change():
    model = sd.train(blobs(0)[0].round(), blobs(0)[1], **QUICK)
    image = (IMAGE * 2.5 + 900).round()
    whole, scaled = change(model, image), change(model, image / 4096)
    assert whole.gain == pytest.approx(2.5, rel=0.1)
    assert (scaled.gain * 4096, scaled.offset * 4096) == pytest.approx(astuple(whole), rel=0.01)


@pytest.mark.parametrize("recorded", ["profiles", "quantiles"])
def test_an_uneven_background_is_told_from_an_offset(recorded):
    slope = np.linspace(0, 300, 384, dtype="f4")
    (image, truth), other = blobs(0, (384, 384), 2), blobs(1, (384, 384), 2)[0] + slope
    model = sd.train(image + slope, truth, **QUICK)
    if recorded == "quantiles":
        quantiles = tuple(np.quantile(image + slope, INTENSITY_QUANTILES).tolist())
        model = replace(model, profiles=None, intensities=(quantiles,))
    assert change(model, other) == change(model, other[:, 220:]) == Change()
    assert change(model, other + 90) == Change(1, pytest.approx(90, abs=15))


def test_features_of_a_model_are_adapted(trained, tmp_path):
    same = read(sd.write_features(IMAGE, trained, tmp_path / "a").output)
    other = read(sd.write_features(np.pad(3 * IMAGE, 20), trained, tmp_path / "b").output)
    np.testing.assert_allclose(other[:, 20:-20, 20:-20], same, atol=0.1)
    assert not other[:, :20].any()


def test_a_lazy_array_is_not_computed_before_it_is_asked_for(trained):
    def fail(block):
        raise AssertionError

    lazy = da.from_array(IMAGE, 64).map_blocks(fail, meta=IMAGE[:0, :0])
    assert trained.predict_proba(lazy).shape == (2, *IMAGE.shape)


def test_an_inverted_image_is_refused_unless_the_user_insists(model, tmp_path):
    for inverted in (65535 - IMAGE, 800 - IMAGE):
        with pytest.raises(sd.InputError, match=r"inverted.*--no-renormalise"):
            sd.segment(inverted, model, tmp_path / "a", dry_run=True)
    with pytest.warns(sd.SepdaskWarning, match="inverted"):
        assert change(model, inverted, renormalise=False) == Change()


@pytest.mark.parametrize("second", [blobs(8)[0] / 2, blobs(8, size=1)[0]], ids=["dimmer", "finer"])
def test_swapped_channels_are_refused_with_their_order(second):
    image = np.stack([IMAGE, second])
    both = sd.train(image, TRUTH, axes="cyx", **QUICK)
    with pytest.raises(sd.InputError, match="--channel 1,0"):
        both.predict_proba(3 * image[::-1])
    assert sd.evaluate(both.predict_proba(3 * image), TRUTH).f1 > 0.93


def test_swapped_channels_that_were_each_stretched_are_refused():
    image = np.stack([IMAGE, blobs(8, noise=12)[0] / 3, blobs(9, size=1)[0] * 2])
    model = sd.train(image, TRUTH, axes="cyx", **QUICK)
    stretched = image / image.max(axis=(1, 2), keepdims=True)
    with pytest.raises(sd.InputError, match="--channel 1,2,0"):
        model.predict_proba(np.roll(stretched, 1, axis=0))
    assert sd.evaluate(model.predict_proba(stretched), TRUTH).f1 > 0.9


def test_inverted_objects_are_refused_though_they_are_faint():
    def tubes(seed):
        rng = np.random.default_rng(seed)
        a, b = ndimage.gaussian_filter(rng.normal(size=(2, 48, 96, 96)), (0, 6, 6, 6), mode="wrap")
        truth = np.hypot(a, b) < 0.25 * a.std()
        ground = np.linspace(400, 550, 96)[:, None]
        return rng.normal(ground + ndimage.gaussian_filter(truth * 120.0, 1), 40), truth

    model = sd.train(*tubes(0), **QUICK | {"bank": sd.gaussian_bank([1.0], (1, 1, 1), order=0)})
    image = tubes(1)[0]
    assert change(model, image) == Change()
    with pytest.raises(sd.InputError, match="inverted"):
        change(model, 2000 - image)


def test_a_swap_with_a_channel_that_is_not_read_is_refused():
    image = np.stack([IMAGE, blobs(8)[0] / 2])
    with pytest.raises(sd.InputError, match="--channel 1"):
        sd.train(image, TRUTH, axes="cyx", channel=0, **QUICK).predict_proba(image[::-1])


def test_a_model_that_records_no_intensities_refuses_what_it_cannot_match(trained):
    bare = replace(trained, profiles=None)
    np.testing.assert_array_equal(bare.predict_proba(IMAGE), trained.predict_proba(IMAGE))
    for image, renormalise in [(IMAGE / 16, None), (2 * IMAGE, None), (IMAGE, True)]:
        with pytest.raises(sd.InputError, match="Train it again"):
            bare.predict_proba(image, renormalise=renormalise)


def test_zero_padding_gives_the_bits_of_an_edge_for_any_blocks(model, tmp_path):
    padded, expected = np.pad(IMAGE, [(30, 0), (9, 41)]), model.predict_proba(IMAGE)[1]
    expected = np.pad(expected, [(30, 0), (9, 41)])
    out = sd.segment(padded, model, tmp_path / "a", block=64, **EXACT).output
    np.testing.assert_array_equal(read(out)[0], expected)
    assert "normalisation" not in notes(out)
    np.testing.assert_array_equal(model.predict_proba(da.from_array(padded, 33))[1], expected)


def test_padding_is_certain_background_whatever_its_value(tmp_path):
    model = sd.train(IMAGE, 1 + TRUTH + (IMAGE > 1000), **QUICK)
    padded = np.pad(np.stack([IMAGE] * 5), [(0, 1), (0, 0), (0, 20)])
    out = sd.segment(padded, model, tmp_path / "a", **EXACT).output
    np.testing.assert_array_equal(read(out), model.predict_proba(padded))
    assert (read(out, "labels/segmentation/0")[padded == 0] == 1).all()
    assert (read(out)[0][padded == 0] == 1).all()


@pytest.mark.parametrize("side", [48, 96])
def test_small_fields_of_bright_and_dark_objects_match_one_another(side):
    def field(seed):
        rng = np.random.default_rng(seed)
        smooth = ndimage.gaussian_filter(rng.normal(size=(side, side)), 3)
        sign = np.sign(smooth) * (np.abs(smooth) > 1.2 * smooth.std())
        return rng.normal(1000 + 100 * sign, 40).round(), (sign % 3).astype("u1")

    for first in range(3):
        model = sd.train(*field(first), zero="background", **QUICK)
        assert {change(model, field(seed)[0]) for seed in range(3, 30)} == {Change()}


@pytest.mark.parametrize("recorded", ["profiles", "quantiles"])
def test_nuclei_from_another_microscope_are_segmented(data, recorded):
    def middle(name):
        image, labels = (sd.open_image(data / f"bbbc050/{name}{s}.tif") for s in ("", "_labels"))
        return image.values[15:35], labels.values[15:35] > 0

    (image, labels), (other, truth) = middle("train/Emb01_t351"), middle("test/Emb1_t351")
    model = sd.train(image, labels, per_slice=True, **QUICK)
    if recorded == "quantiles":
        quantiles = tuple(np.quantile(image, INTENSITY_QUANTILES).tolist())
        model = replace(model, profiles=None, intensities=(quantiles,))
    assert sd.evaluate(model.predict_proba(other), truth).f1 > 0.75
