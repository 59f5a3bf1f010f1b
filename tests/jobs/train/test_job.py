from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage as ndi
import xarray as xr
import zarr
from sklearn.metrics import f1_score

import sepdask as sd

_TAPS = np.arange(-3, 4)
_SMOOTH = np.exp(-(_TAPS**2) / np.array([[0.5], [3.0], [20.0]]))
BANK = sd.SeparableBank([_SMOOTH, _SMOOTH])


def blobs(seed=0, shape=(96, 96)):
    """A noisy image, and its labels: 0, bright blobs 1 and dark blobs 2."""
    rng = np.random.default_rng(seed)
    field = ndi.gaussian_filter(rng.standard_normal(shape), 3)
    labels = np.select([field > 1.2 * field.std(), field < -1.2 * field.std()], [1, 2])
    image = 1000 + 100 * np.choose(labels, [0, 1, -1]) + rng.normal(0, 40, shape)
    return image.astype(np.uint16), labels.astype(np.uint8)


def f1(model, image, truth):
    return f1_score(truth.ravel(), model.predict_proba(image)[1].ravel() >= model.threshold)


@pytest.mark.parametrize("classifier", ["mlp", "logistic"])
def test_a_mask_trains_a_calibrated_model_that_generalises(classifier):
    (image, labels), (other, truth) = blobs(), blobs(1)
    model = sd.train(image, (labels == 1) * 255, bank=BANK, classifier=classifier)
    assert (model.classes, model.background, model.axes) == ((0, 255), 0, "yx")
    assert f1(model, other, truth == 1) > 0.88
    assert model.predict_proba(image)[1].mean() == pytest.approx((labels == 1).mean(), rel=0.1)


def test_filters_are_learned_when_no_bank_is_given(tmp_path):
    (image, labels), (other, truth) = blobs(shape=(20, 40, 40)), blobs(1, (20, 40, 40))
    coords = {
        axis: np.arange(n) * d for axis, n, d in zip("zyx", image.shape, (2, 0.5, 0.5), strict=True)
    }
    named = xr.DataArray(image, dims=list("zyx"), coords=coords)
    sd.train(named, labels == 1, filters=8, size=(3, 5, 5), rank=5).save(tmp_path / "model")
    model = sd.load(tmp_path / "model")
    assert (model.features.banks[0].size, model.features.banks[0].rank) == ((3, 5, 5), 5)
    assert model.voxel_size == (2, 0.5, 0.5)
    assert f1(model, other, truth == 1) > 0.85


@pytest.mark.parametrize("classifier", ["mlp", "logistic", "forest"])
def test_strokes_of_several_classes_keep_their_values(classifier, tmp_path):
    (image, labels), (other, truth) = blobs(), blobs(1)
    values = np.array([7, 300, 2])
    strokes = np.where(np.arange(96) % 8 == 0, values[labels], 0)
    model = sd.train(
        image, strokes, bank=BANK, classifier=classifier, zero="unlabelled", background=7
    )
    assert (model.classes, model.background) == ((2, 7, 300), 7)
    sd.segment(other, model, tmp_path / "out.zarr")
    written = sd.open_image(tmp_path / "out.zarr/labels/segmentation").values
    assert f1_score(values[truth].ravel(), written.ravel(), average="macro") > 0.85


def test_the_background_may_be_the_higher_of_two_classes():
    image, labels = blobs()
    model = sd.train(image, 2 - (labels == 1), bank=BANK, background=2)
    assert f1_score((labels == 1).ravel(), model.predict_proba(image)[0].ravel() > 0.5) > 0.88


def test_instances_are_one_class():
    image, labels = blobs()
    instances = ndi.label(labels == 1)[0] * 1000
    models = [
        sd.train(image, given, bank=BANK, classifier="logistic", zero=zero)
        for given, zero in [(instances, "instances"), (labels == 1, None)]
    ]
    assert replace(models[0], instances=None).fingerprint() == models[1].fingerprint()


def test_labels_and_nan_outside_the_mask_are_ignored():
    image, labels = blobs()
    mask = np.broadcast_to(np.arange(96) < 48, (96, 96))
    spoiled = np.where(np.arange(96) < 60, image, np.nan)
    model = sd.train(spoiled, np.where(mask, labels == 1, -1), masks=mask, bank=BANK)
    assert f1(model, image, labels == 1) > 0.88
    with pytest.raises(sd.InputError, match=r"NaN .* at y=\d, x=60"):
        sd.train(spoiled, labels == 1, bank=BANK)


def test_the_chosen_channel_is_the_one_that_is_read():
    (image, labels), (decoy, _) = blobs(), blobs(5)
    both = np.stack([decoy, image])
    every, second = (
        sd.train(both, labels == 1, bank=BANK, axes="cyx", channel=c) for c in (None, 1)
    )
    assert (every.channels, second.channels) == ((0, 1), (1,))
    assert f1(every, both, labels == 1) > 0.88
    assert f1(second, np.stack([0 * decoy, image]), labels == 1) > 0.88


def test_a_bank_that_is_not_separable_is_used_as_it_is_unless_a_rank_is_given(tmp_path):
    image, labels = blobs()
    BANK.reconstruct().save(tmp_path / "bank")
    for rank, kind in [(None, sd.FilterBank), (2, sd.SeparableBank)]:
        model = sd.train(
            image, labels == 1, bank=tmp_path / "bank", rank=rank, classifier="logistic"
        )
        assert isinstance(model.features.banks[0], kind)
        assert f1(model, image, labels == 1) > 0.88


def test_the_model_does_not_depend_on_the_workers():
    images, labels = zip(blobs(0), blobs(1), blobs(2), strict=True)
    masks = [values == 1 for values in labels]
    models = [sd.train(images, masks, bank=BANK, workers=workers) for workers in (None, 2)]
    assert models[0].fingerprint() == models[1].fingerprint()


def test_the_image_is_read_only_around_the_labels():
    image, labels = blobs()

    def only_the_corner(block, block_id=None):
        assert block_id == (0, 0)
        return np.pad(image, (0, 1024 - 96), mode="symmetric")

    lazy = da.zeros((4096, 4096), chunks=1024).map_blocks(only_the_corner, meta=image[:0, :0])
    strokes = np.pad(1 + (labels == 1).astype(np.uint8), (0, 4000))
    model = sd.train(lazy, strokes, bank=BANK, zero="unlabelled")
    assert f1(model, image, labels == 1) > 0.88


@pytest.mark.parametrize("part", ["strip", "half", "slice", "every third"])
def test_labels_of_only_some_objects_are_refused(part):
    image, labels = blobs(shape=(12, 64, 64) if part == "slice" else (256, 256))
    truth, index = labels == 1, np.indices(labels.shape)[0]
    kept = {"strip": index < 40, "half": index < 110, "slice": index == 6}
    some = truth & kept.get(part, ndi.label(truth)[0] % 3 == 0)
    options = {
        "bank": BANK,
        "per_slice": part == "slice",
        "classifier": "logistic",
        "samples": 2000,
    }
    with pytest.raises(sd.InputError, match="unclear what 0 means"):
        sd.train(image, some, **options)
    if part == "strip":  # both remedies work
        assert f1(sd.train(image, some, masks=kept[part], **options), image, truth) > 0.85
        sd.train(image, some, zero="background", **options)


@pytest.mark.parametrize("noise", [250, 5000])
def test_labels_are_not_blamed_for_a_bad_fit(noise):
    image, labels = blobs(shape=(160, 160))
    image = image + np.random.default_rng(1).normal(0, noise, image.shape)
    model = sd.train(image, labels == 1, bank=BANK, classifier="logistic", samples=2000)
    assert f1(model, image, labels == 1) < 0.7
    assert not model.doubts


def test_zero_padding_in_training_is_as_the_edge():
    image, labels = blobs()
    options = {"bank": BANK, "classifier": "logistic", "samples": 20_000}
    plain = sd.train(image, labels == 1, **options)
    padded = sd.train(np.pad(image, 60), np.pad(labels == 1, 60), **options)
    np.testing.assert_allclose(padded.predict_proba(image), plain.predict_proba(image), atol=0.02)


def test_a_background_of_real_zeros_is_learned():
    image, labels = blobs()
    model = sd.train(image * (labels == 1), labels == 1, bank=BANK, classifier="logistic")
    assert model.profiles.zeros_are_real
    assert f1(model, image * (labels == 1), labels == 1) > 0.95


def test_sparse_labels_of_one_value_cost_what_their_files_cost(tmp_path, monkeypatch):
    monkeypatch.setattr("sepdask.learn.sampling.labels._BLOCK_VOXELS", 128 * 128)
    monkeypatch.setattr("sepdask.learn.sampling.label_index._MAX_EMPTY_BLOCKS", 8)
    image, labels = blobs(shape=(128, 128))
    for name, values in [("image", image), ("labels", (labels == 1).view("u1"))]:
        layout = {"shape": (10**7, 10**7), "chunks": (128, 128), "dtype": values.dtype}
        zarr.create_array(tmp_path / name, **layout)[1280:1408, 2560:2688] = values
    options = {"filters": 4, "size": 5, "classifier": "logistic", "samples": 4000}
    model = sd.train(tmp_path / "image", tmp_path / "labels", **options)
    assert f1(model, image, labels == 1) > 0.8


def test_one_hot_pixel_in_an_empty_image_gives_a_finite_model():
    image = np.zeros((64, 64), np.uint16)
    image[30, 30] = 65535
    model = sd.train(image, image > 0, bank=BANK)
    assert f1(model, image, image > 0) == 1


IMAGE, LABELS = blobs()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"labels": LABELS[:-1]}, r"\(95, 96\).*\(96, 96\)"),
        ({"labels": 0 * LABELS}, "single class"),
        ({"masks": LABELS == 0}, "single class, 0, inside the mask"),
        ({"zero": "unlabelled"}, "single class"),
        ({"labels": LABELS}, "zero="),
        ({"labels": IMAGE}, "instances|intensities"),
        ({"labels": LABELS / 2}, "0.5"),
        ({"labels": -LABELS.astype(int)}, "whole numbers"),
        ({"labels": [LABELS, LABELS]}, "1 images but 2 labels"),
        ({"images": 0 * IMAGE + 5}, "looks the same"),
        ({"zero": "unlabeled"}, "Did you mean 'unlabelled'"),
        ({"classifier": "svm"}, "mlp, logistic"),
        ({"background": 3}, r"\[0, 1\]"),
        ({"channel": 1}, "channel"),
        ({"size": 5}, "not both"),
        ({"bank": sd.SeparableBank([_SMOOTH] * 3)}, "bank is 3D"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(sd.InputError, match=cause):
        sd.train(**{"images": IMAGE, "labels": LABELS == 1, "bank": BANK, **arguments})
