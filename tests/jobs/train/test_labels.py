import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage as ndi
import xarray as xr
import zarr
from sklearn.metrics import f1_score

import sepdask as sd
from sepdask.filters.archive import Archive
from sepdask.io.readers.zarr.reader import ZarrReader
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.learn.classifiers.strokes import class_shares, limit_shifts
from sepdask.learn.sampling import labels
from sepdask.learn.sampling.samples import Samples

_SMOOTH = np.exp(-(np.arange(-3, 4) ** 2) / np.array([[0.5], [3.0], [20.0]]))
BANK = sd.SeparableBank([_SMOOTH, _SMOOTH])
QUICK = {"classifier": "logistic", "samples": 1000}


def blobs(shape=(128, 128), noise=0.4):
    rng = np.random.default_rng(0)
    field = ndi.gaussian_filter(rng.standard_normal(shape), 3)
    truth = field > 1.5 * field.std()
    return (truth + rng.normal(0, noise, shape)).astype(np.float32), truth


def dabs(truth, count):
    """As many voxels of each class, however rare it is."""
    strokes, rng = np.zeros(truth.shape, np.uint8), np.random.default_rng(1)
    for value in (0, 1):
        strokes[*rng.choice(np.argwhere(truth == value), count).T] = value + 1
    return strokes


def test_strokes_give_probabilities_that_follow_the_image_and_not_the_painter():
    image, truth = blobs(noise=0.8)
    model = sd.train(image, dabs(truth, 150), bank=BANK, zero="unlabelled")
    scores = model.predict_proba(image)[1]
    assert scores.mean() == pytest.approx(truth.mean(), rel=0.3)
    assert f1_score(truth.ravel(), scores.ravel() >= model.threshold) > 0.7


def test_strokes_at_edges_and_in_doubtful_places_do_not_erode_thin_objects():
    rng = np.random.default_rng(0)
    truth = np.zeros((256, 256), bool)
    for y in range(10, 230, 70):
        truth[y + np.arange(256) // 12, np.arange(256)] = True
    truth = ndi.binary_dilation(truth)
    image = ndi.gaussian_filter(1.0 * truth, 0.8) + rng.normal(0, 0.3, truth.shape)
    strokes, painted = np.zeros(truth.shape, np.uint8), np.s_[:, ::16]
    strokes[painted] = (ndi.binary_dilation(truth, iterations=5) * (1 + truth))[painted]
    for _ in range(2):
        model = sd.train(image, strokes, bank=BANK, zero="unlabelled")
        scores = model.predict_proba(image)[1]
        found = scores >= model.threshold
        assert found[strokes == 2].mean() > 0.75
        assert f1_score(truth.ravel(), found.ravel()) > 0.8
        doubtful = tuple(rng.permutation(np.argwhere(abs(scores - 0.5) < 0.3))[:300].T)
        strokes[doubtful] = 1 + truth[doubtful]


def test_only_a_class_that_would_lose_its_strokes_is_shifted_less():
    margins = np.linspace(0.01, 10, 1000)
    logs = np.full((3, 1000, 3), -50.0)
    logs[..., 0], logs[1, :, 1], logs[2, :, 2] = 0, margins, margins + 5
    painted = Samples(logs.reshape(-1, 3), np.repeat([0, 1, 2], 1000), np.ones(3000))
    shifts = limit_shifts(np.array([0.0, -4, -4]), painted)
    assert shifts == pytest.approx([0, -np.quantile(margins, 0.08), -4], abs=0.07)


def test_strokes_may_tell_classes_apart_by_direction_alone():
    noise = np.random.default_rng(0).standard_normal((96, 96))
    truth = np.broadcast_to(np.arange(96) >= 48, (96, 96))
    image = np.where(truth, *(ndi.gaussian_filter1d(noise, 4, axis) for axis in (0, 1)))
    taps = [[0, 1, 0], [1, 0, -1], [1, -2, 1]]
    bank = sd.SeparableBank([np.repeat(taps, 3, axis=0), np.tile(taps, (3, 1))])
    model = sd.train(image, dabs(truth, 300), bank=bank, zero="unlabelled")
    assert ((model.predict_proba(image)[1] > 0.5) == truth).mean() > 0.85


def test_class_shares_are_recovered_from_overlapping_classes():
    rng, shares = np.random.default_rng(0), [0.8, 0.15, 0.05]
    values = rng.normal(2 * rng.choice(3, 20_000, p=shares))
    densities = np.exp(-((values - 2 * np.arange(3)[:, None]) ** 2) / 2)
    assert class_shares(densities / densities.sum(axis=0)) == pytest.approx(shares, abs=0.01)


@pytest.mark.parametrize("kind", ["crops", "strokes", "trace"])
def test_only_chunks_near_the_labels_of_a_vast_image_are_read(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(labels, "_BLOCK_VOXELS", 128 * 128)
    (image, truth), corner = blobs(), 640_000
    box = np.s_[corner : corner + 128, corner : corner + 128]
    for name, values in [("image", image), ("strokes", dabs(truth, 100))]:
        layout = {"shape": (10**6, 10**6), "chunks": (64, 64), "dtype": values.dtype}
        zarr.create_array(tmp_path / f"{name}.zarr", **layout)[box] = values
    (tmp_path / "t.swc").write_text(f"1 2 {corner + 60} {corner + 60} 0 9 -1")
    options = {
        "crops": {
            "labels": [truth[:50], truth[70:]],
            "offsets": [(corner, corner), (corner + 70, corner)],
        },
        "strokes": {"labels": tmp_path / "strokes.zarr", "zero": "unlabelled"},
        "trace": {"labels": tmp_path / "t.swc", "zero": "unlabelled"},
    }[kind]
    if kind == "trace":
        options |= {"labels": [tmp_path / "strokes.zarr", tmp_path / "t.swc"]}
    reads, read = [], ZarrReader.read
    monkeypatch.setattr(ZarrReader, "read", lambda s, r: reads.append((s.dtype, r)) or read(s, r))
    bank = {"filters": 2, "size": 5} if kind == "crops" else {"bank": BANK}
    model = sd.train(tmp_path / "image.zarr", **options, **bank, **QUICK)
    assert 0 < len(reads) < 30
    of_image = [region for dtype, region in reads if dtype == image.dtype]
    assert of_image
    assert all(corner - 3 <= min(r.start) and max(r.stop) <= corner + 131 for r in of_image)
    if kind != "trace":
        assert f1_score(truth.ravel(), model.predict_proba(image)[1].ravel() > 0.5) > 0.7


def test_a_model_keeps_names_and_intensities_and_lends_its_bank(tmp_path):
    image, truth = blobs((48, 48))
    both = xr.DataArray(np.stack([0 * image, image]), {"c": ["GFP", "DAPI"]}, list("cyx"))
    options = {"channel": "DAPI", "voxel_size": (0.3, 0.3), **QUICK}
    first = sd.train(both, 2 - truth, bank=BANK, names=["cell", "background"], **options)
    first.save(tmp_path / "model")
    model = sd.load(tmp_path / "model")
    assert (model.class_names, model.background) == ({1: "cell", 2: "background"}, 2)
    assert (model.channel_names, model.channels) == (("GFP", "DAPI"), (1,))
    assert model.voxel_size == (0.3, 0.3)
    assert model.profiles == first.profiles
    assert len(model.profiles.channels[0]) == 1
    again = sd.train(both, 2 - truth, bank=tmp_path / "model", names=model.class_names, **options)
    assert again.fingerprint() == first.fingerprint()
    for names in (["cell"], {3: "cell"}, ["cell", "cell"], "ab"):
        with pytest.raises(sd.InputError, match="names is"):
            sd.train(both, 2 - truth, bank=BANK, names=names)


def test_the_command_trains_a_2d_model_on_a_crop_of_a_stack(tmp_path, run, monkeypatch):
    image, truth = blobs((3, 48, 48))
    np.save(tmp_path / "image.npy", image)
    np.save(tmp_path / "crop.npy", truth[1, 8:])
    monkeypatch.chdir(tmp_path)
    words = "train --image image.npy --labels crop.npy --out model --filters 3 --size 5 --per-slice"
    words += " --offset 1,8,0 --names 1=cell --voxel-size 5,1,1 --channel 0 --json"
    _, out, _ = run(*words.split(), *(f"--{name}={value}" for name, value in QUICK.items()))
    assert json.loads(out)["class_names"] == {"1": "cell"}
    model = sd.load("model")
    assert (model.axes, model.voxel_size) == ("yx", (1, 1))
    assert f1_score(truth[2].ravel(), model.predict_proba(image[2])[1].ravel() > 0.5) > 0.7


@pytest.mark.parametrize(
    ("voxel_size", "size"),
    [(None, (13, 13, 13)), ((1, 0.33, 0.33), (5, 13, 13)), ((40, 4, 4.2), (3, 13, 13))],
)
def test_default_filters_span_about_the_same_distance_on_every_axis(tmp_path, voxel_size, size):
    options = {"channel": None, "axes": None, "level": None, "voxel_size": voxel_size}
    inputs = TrainingImages.open(np.zeros((4, 4, 4)), None, **options)
    assert inputs.bank_shape("filters", None, None) == (49, size)
    Archive("filter_checkpoint", {"fingerprint": {"size": [13] * 3}}, {}).save(tmp_path / "begun")
    assert inputs.bank_shape("filters", None, None, checkpoint=tmp_path / "begun")[1] == (13,) * 3


def test_limits_are_enforced_in_training_and_on_loading(tmp_path, make_model):
    image, truth = blobs((16, 16))
    wide = sd.SeparableBank([np.ones((1, 1026))] * 2)
    for options in ({"rank": 4097}, {"size": 256}, {"filters": 4097}, {"bank": wide}):
        with pytest.raises(sd.InputError, match=r"from 1 to|limits are"):
            sd.train(image, truth, **options)
    model = make_model()
    wordy = replace(model, class_names={1: "x" * 2**24})
    for value in (wide, make_model(classes=range(101)), make_model(size=1027), wordy):
        value.save(tmp_path / "file")
        with pytest.raises(sd.InputError, match=r"is refused.*limit"):
            sd.load(tmp_path / "file")
