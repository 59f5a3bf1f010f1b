import dataclasses

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage as ndi
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

import sepdask as sd
from sepdask.geometry import Region


def noise(*shape):
    return np.random.default_rng(0).uniform(0, 100, shape).astype(np.float32)


def by_scipy(model, channels):
    normalisation = model.features.normalisation
    responses = [
        ndi.convolve((channel.astype(float) - offset) * scale, kernel.astype(float))
        for channel, offset, scale, bank in zip(
            channels, normalisation.offset, normalisation.scale, model.features.banks, strict=True
        )
        for kernel in bank.reconstruct().filters
    ]
    values = np.stack(responses, axis=-1)
    for n, (weights, biases) in enumerate(
        zip(model.classifier.weights, model.classifier.biases, strict=True)
    ):
        values = (np.maximum(values, 0) if n else values) @ weights + biases
    if len(model.classes) == 2:
        return np.stack([expit(-values[..., 0]), expit(values[..., 0])])
    return np.moveaxis(softmax(values, axis=-1), -1, 0)


@given(
    axes=st.sampled_from(["yx", "zyx"]),
    n_channels=st.integers(1, 3),
    classes=st.sampled_from([(0, 1), (1, 2, 7), (0, 1, 2, 3, 4)]),
    size=st.integers(1, 6),
    hidden=st.sampled_from([(), (5,), (32, 16), (9, 3, 6)]),
    width=st.integers(6, 150),
)
def test_probabilities_equal_scipy(make_model, axes, n_channels, classes, size, hidden, width):
    model = make_model(axes, n_channels, classes, size, hidden=hidden)
    image = noise(n_channels, *(6, 11, width)[-len(axes) :])
    np.testing.assert_allclose(model.predict_proba(image), by_scipy(model, image), atol=5e-6)


def test_three_array_kinds_give_the_same_bits(make_model):
    model, image = make_model(n_channels=2, classes=(1, 4, 9)), noise(3, 2, 9, 20, 21)
    expected = np.stack([model.predict_proba(frame) for frame in image], axis=1)
    lazy = model.predict_proba(da.from_array(image[1], (1, 2, 7, 8)))
    np.testing.assert_array_equal(lazy.compute(), expected[:, 1])
    named = xr.DataArray(image, dims=list("tczyx"), coords={"z": np.arange(9) * 2.0})
    result = model.predict_proba(named.transpose(*"xtzyc").chunk(x=6))
    assert result.dims == ("class", *"xtzy")
    assert isinstance(result.data, da.Array)
    assert result["class"].values.tolist() == [1, 4, 9]
    np.testing.assert_array_equal(result.z, named.z)
    np.testing.assert_array_equal(result.transpose("class", *"tzyx"), expected)


def test_channels_are_found_first_or_last_and_picked(make_model):
    image, colour, grey = noise(3, 10, 12), make_model("yx", 3), make_model("yx")
    last = np.moveaxis(image, 0, -1)
    np.testing.assert_array_equal(colour.predict_proba(last), colour.predict_proba(image))
    green = dataclasses.replace(grey, n_channels=3, channels=(1,))
    np.testing.assert_array_equal(green.predict_proba(last), grey.predict_proba(image[1]))


@pytest.mark.parametrize(
    ("shape", "axes", "cause"),
    [
        ((8, 8), None, "1 channel,"),
        ((3, 8, 3), None, "axes="),
        ((2, 8, 8), "cyx", "2 channels,"),
        ((3, 4, 8, 8), None, "axes="),
        ((3, 8, 8), "cyy", "one letter"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(make_model, shape, axes, cause):
    with pytest.raises(sd.InputError, match=cause):
        make_model("yx", 3).predict_proba(np.zeros(shape), axes=axes)


@pytest.mark.parametrize("classes", [(0, 1), (0, 1, 2)])
@pytest.mark.parametrize("hot", [0, 65535, 3e38, -3e38])
def test_constant_images_and_hot_pixels_give_probabilities(make_model, classes, hot):
    image = np.zeros((10, 10, 10), np.float32)
    image[5, 5, 5] = hot
    result = make_model(classes=classes).predict_proba(image)
    assert result.min() >= 0
    np.testing.assert_allclose(result.sum(axis=0), 1, atol=1e-6)


@pytest.mark.parametrize(("classes", "background"), [((0, 255), 0), ((1, 2), 2), ((1, 5, 300), 5)])
def test_labels_follow_the_threshold(make_model, classes, background):
    model = make_model("yx", classes=classes)
    model = dataclasses.replace(model, background=background)
    image, keep = noise(40, 50), noise(50, 40).T > 30
    every = model.predict_proba(image)
    foreground = 1 - every[classes.index(background)]
    model = dataclasses.replace(model, threshold=float(np.median(foreground)))
    others = [i for i, value in enumerate(classes) if value != background]
    likeliest = np.array(classes)[others][every[others].argmax(axis=0)]
    expected = np.where(foreground >= model.threshold, likeliest, background) * keep
    stored, labels = model.classify(
        image[None], Region.whole(image.shape), probabilities="uint8", keep=keep
    )
    np.testing.assert_array_equal(labels, expected)
    rows = [classes.index(value) for value in model.output_classes]
    np.testing.assert_array_equal(stored, np.rint(every[rows] * 255) * keep)


@pytest.mark.parametrize("size", [4, 5])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_nan_is_refused_exactly_where_it_would_change_a_result(make_model, size, value):
    model, clean = make_model("yx", size=size), noise(1, 20, 20)
    image = clean.copy()
    image[0, 10, 11] = value
    reached = ndi.convolve(1.0 * ~np.isfinite(image[0]), np.ones((size, size))) > 0
    region = Region.whole((20, 20))
    results = [
        model.classify(data, region, probabilities="float32", keep=~reached)[0]
        for data in (image, clean)
    ]
    np.testing.assert_array_equal(*results)
    for voxel in np.argwhere(reached):
        keep = np.zeros((20, 20), bool)
        keep[tuple(voxel)] = True
        with pytest.raises(sd.InputError, match="at y=10, x=11"):
            model.classify(image, region, probabilities="none", keep=keep)


def test_check_image_refuses_by_axes_and_by_channels(make_model):
    make_model().check_image("zyx", 1, "it")
    for axes, count, message in [("yx", 1, "spatial axes"), ("zyx", 2, "2 channel")]:
        with pytest.raises(ValueError, match=message):
            make_model().check_image(axes, count, "it")
