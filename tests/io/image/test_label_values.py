import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from scipy import ndimage
from skimage.segmentation import watershed

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.io.image.label_values import refuse_intensities
from sepdask.io.image.opening import as_image

RNG = np.random.default_rng(0)
FIELD = ndimage.gaussian_filter(RNG.normal(size=(96, 96)), 4)
FIELD /= FIELD.std()
MASK = FIELD > 0.5
NOISY = RNG.normal(100 + 40 * MASK, 8).astype("u1")
CELLS = watershed(RNG.random((96, 96)), 400, compactness=10)
ONES_AND_TWOS = MASK.astype("u1") + 1


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect() as client, client.as_current():
        yield client


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


INTENSITIES = {
    "8 bits": NOISY,
    "16 bits": RNG.integers(1, 60_000, (40, 40), "u2"),
    "whole floats": NOISY.astype("f4"),
    "few photons": RNG.poisson(1 + 9 * MASK).astype("u1"),
    "saturated probabilities": (255 / (1 + np.exp(-30 * FIELD))).round().astype("u1"),
    "in a wide empty field": np.pad(NOISY[:20, :20], 900),
}
LABELS = {
    "components": ndimage.label(MASK)[0],
    "small cells that fill the image": CELLS,
    "points": (np.arange(96 * 96).reshape(96, 96) * (np.indices((96, 96)) % 3 == 0).all(0)),
    "speckled classes": RNG.integers(0, 6, (96, 96)),
    "large ids": CELLS.astype("u8") + 2**63,
}


@pytest.mark.parametrize("name", INTENSITIES)
def test_intensities_are_told_from_labels(name):
    with pytest.raises(sd.InputError, match="looks like intensities"):
        refuse_intensities(as_image(INTENSITIES[name]))


def test_a_small_specimen_in_a_vast_store_is_looked_at():
    store = zarr.create_array("a.zarr", shape=(10**6,) * 2, chunks=(512, 512), dtype="u1")
    store[7000:7096, 9000:9096] = NOISY
    with pytest.raises(sd.InputError, match="looks like intensities"):
        refuse_intensities(as_image("a.zarr"))


@pytest.mark.parametrize("name", LABELS)
def test_labels_are_accepted(name):
    image = as_image(LABELS[name])
    assert len(np.unique(LABELS[name])) > 2
    refuse_intensities(image)


@pytest.mark.parametrize("folder", ["dsb2018", "bbbc050"])
def test_real_images_are_told_from_their_instance_labels(data, folder):
    verdicts = set()
    for path in sorted((data / folder).rglob("*.tif"))[::7][:12]:
        is_labels = any(word in str(path.relative_to(data)) for word in ("mask", "label"))
        try:
            refuse_intensities(as_image(tifffile.imread(path)))
            verdicts.add((is_labels, "accepted"))
        except sd.InputError:
            verdicts.add((is_labels, "refused"))
    assert verdicts == {(True, "accepted"), (False, "refused")}


@pytest.mark.parametrize(
    "job",
    [
        lambda: sd.label_objects(NOISY, "out"),
        lambda: sd.measure_tubes(NOISY, "out"),
        lambda: sd.measure_tubes(MASK, "out", regions=NOISY[::2, ::2]),
        lambda: sd.evaluate(MASK, NOISY),
        lambda: sd.evaluate(NOISY.astype("u2"), MASK),
        lambda: sd.train(FIELD, NOISY, zero="instances"),
    ],
)
def test_every_job_that_needs_labels_refuses_intensities(job, tmp_path):
    with pytest.raises(sd.InputError, match="looks like intensities"):
        job()
    assert not list(tmp_path.iterdir())


def test_an_image_that_is_marked_as_labels_is_believed():
    specks = RNG.integers(1, 40, (12, 12), "u1")
    sd.convert(specks, "marked", labels=True)
    assert sd.label_objects("marked", "out").objects > 120


@pytest.mark.parametrize("job", [sd.label_objects, sd.measure_tubes])
def test_a_mask_with_no_zero_needs_a_label(job):
    with pytest.raises(sd.InputError, match=r"values 1, 2 but no 0.*--label.*rarest is 2"):
        job(ONES_AND_TWOS, "out")
    job(ONES_AND_TWOS, "out", label=2), job(MASK, "expected")
    np.testing.assert_array_equal(sd.open_image("out"), sd.open_image("expected"))


def test_cells_that_leave_no_background_are_counted():
    assert sd.label_objects(CELLS, "out").objects == CELLS.max()


def test_a_mask_with_no_zero_is_refused_with_a_remedy_that_works(make_model):
    with pytest.raises(sd.InputError, match="objects MASK --label 2"):
        sd.segment(NOISY, make_model("yx"), "out", mask=ONES_AND_TWOS[::2, ::2])
    with pytest.raises(sd.InputError, match="but no 0"):
        sd.denoise(NOISY, out="out", mask=ONES_AND_TWOS)
    with pytest.raises(sd.InputError, match="but no 0"):
        sd.evaluate(MASK, MASK, mask=ONES_AND_TWOS)
    sd.label_objects(ONES_AND_TWOS, "mask", label=2)
    assert sd.evaluate(MASK, MASK, mask="mask").voxels == MASK.sum()


def test_class_values_past_int64_are_right_or_refused():
    labels = np.zeros((8, 8), "u8")
    labels[1:3], labels[5:7] = 2**64 - 1, 2**63
    sd.label_objects(labels, "all", table="all.csv", shard=4)
    assert pd.read_csv("all.csv")["class"].tolist() == [2**64 - 1, 2**63]
    sd.label_objects(labels, "one", table="one.csv", label=2**64 - 1)
    assert pd.read_csv("one.csv")["class"].tolist() == [2**64 - 1]
    assert set(sd.measure_tubes(labels, "tubes", regions=labels).regions) == {0, 2**63, 2**64 - 1}
    with pytest.raises(sd.InputError, match="Renumber"):
        sd.evaluate(labels, labels)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_probabilities_from_apply_are_cut_at_a_half(channels):
    def probabilities(block):
        p = np.where(block > 0.5, 0.7, 0.2).astype("f4")
        return np.stack([[p], [1 - p, p], [1 - p, 0 * p, p]][channels - 1])

    sd.apply(FIELD, probabilities, "p", halo=0)
    sd.convert("p", "copy")
    label = 2 if channels == 3 else None
    assert sd.label_objects("copy", "o", label=label).objects == ndimage.label(MASK)[1]
    assert sd.measure_tubes("p", "t", label=label).total.tube_volume == MASK.sum()
    assert sd.evaluate("p", MASK * (label or 1), label=label).f1 == 1
    if label:
        with pytest.raises(sd.InputError, match="--label"):
            sd.label_objects("p", "other")
