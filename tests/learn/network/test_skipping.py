from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage as ndi
import zarr

import sepdask as sd
from sepdask.kernels.network import inference

VALUES = np.array([5, 9, 2], np.uint8)  # so that the background's logit is in the middle


def discs(seed, shape):
    """A few bright discs and a few dark ones."""
    rng = np.random.default_rng(seed)
    bright, dark = (ndi.distance_transform_edt(rng.random(shape) > 5e-4) < 4 for _ in range(2))
    labels = np.select([bright, dark], [1, 2])
    return 100 * np.choose(labels, [0, 1, -1]) + rng.normal(0, 20, shape), labels


@pytest.fixture(scope="module", params=[2, 3])
def model(request):
    image, labels = discs(0, (192, 192))
    labels = VALUES[labels * (labels < request.param)]
    return sd.train(image, labels, background=5, steps=300, replicas=1, zero="background")


def segmented(image, model, out, **options):
    sd.segment(image, model, out, probabilities="float32", renormalise=False, **options)
    return zarr.open(out / "0")[...], zarr.open(out / "labels/segmentation/0")[...]


def test_much_is_skipped_as_certain_background_and_no_object(model, tmp_path):
    image, _ = discs(1, (201, 187))
    quick, whole = (
        model.predict_proba(image, renormalise=False, skip_background=s) for s in (True, False)
    )
    is_skipped = (quick != whole).any(axis=0)
    assert is_skipped.mean() > 0.5
    assert (quick[model.classes.index(5)][is_skipped] == 1).all()
    _, labels = segmented(image, model, tmp_path / "quick")
    _, expected = segmented(image, model, tmp_path / "whole", skip_background=False)
    assert (expected != 5).sum() > 500
    np.testing.assert_array_equal(labels, expected)


def test_blocks_tiles_masks_and_saving_never_show(model, tmp_path, monkeypatch):
    image, _ = discs(2, (131, 150))
    whole, _ = segmented(image, model, tmp_path / "whole")
    model.save(tmp_path / "model")
    monkeypatch.setattr(inference, "_TILES", {2: (25, 1, 31)})
    mask = np.indices(image.shape).sum(axis=0) % 7 > 0
    cut, _ = segmented(image, tmp_path / "model", tmp_path / "cut", shard=25, block=50, mask=mask)
    np.testing.assert_array_equal(cut, whole * mask)
    lazy = model.predict_proba(da.from_array(image, chunks=61), renormalise=False)
    np.testing.assert_array_equal(lazy.compute()[-len(whole) :], whole)


def test_a_much_lower_threshold_skips_nothing(model, tmp_path):
    image, options = discs(3, (90, 90))[0], {"threshold": model.threshold / 3}
    found, _ = segmented(image, model, tmp_path / "low", **options)
    expected, _ = segmented(image, model, tmp_path / "whole", skip_background=False, **options)
    np.testing.assert_array_equal(found, expected)


def test_skipped_probabilities_say_so_and_refuse_a_much_lower_threshold(model, tmp_path):
    image, low = discs(3, (90, 90))[0], model.threshold / 3
    segmented(image, model, tmp_path / "out")
    with pytest.raises(sd.SepdaskError, match="skip_background"):
        segmented(image, model, tmp_path / "out", skip_background=False)
    sd.threshold(tmp_path / "out", 0.9, tmp_path / "high")
    for name in "out", "high":
        with pytest.raises(sd.InputError, match="--no-skip-background"):
            sd.threshold(tmp_path / name, low, tmp_path / "low")
    _, expected = segmented(image, model, tmp_path / "direct", threshold=low)
    segmented(image, model, tmp_path / "whole", skip_background=False)
    sd.threshold(tmp_path / "whole", low, tmp_path / "low")
    np.testing.assert_array_equal(zarr.open(tmp_path / "low/labels/segmentation/0"), expected)


def test_a_screen_of_another_length_is_refused(model):
    with pytest.raises(sd.InputError, match="screen does not fit"):
        replace(model.classifier, screen=model.classifier.screen[:, 1:])
