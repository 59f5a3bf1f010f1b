import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
import zarr
from sklearn.metrics import f1_score

import sepdask as sd
from sepdask.cli import main
from sepdask.filters.archive import open_archive
from sepdask.learn.network import pool, rounds

QUICK = {"classifier": "deep", "steps": 60, "replicas": 1, "zero": "background"}
BRIEF = {"classifier": "deep", "steps": 4, "zero": "background"}
FIXTURE = Path(__file__).parents[2] / "fixtures/checkpoint_v1/deep.checkpoint"
STORED, STRIPES = QUICK | {"steps": 2, "rank": 2}, np.arange(420).reshape(6, 7, 10) * 37 % 101


def blobs(seed, shape=(48, 48), level=0.9):
    rng = np.random.default_rng(seed)
    field = ndi.gaussian_filter(rng.standard_normal(shape), 3)
    labels = np.select([field > level * field.std(), field < -level * field.std()], [1, 2])
    return 100 * np.choose(labels, [0, 1, -1]) + rng.normal(0, 40, shape), labels


def found(model, image):
    return model.predict_proba(image)[1] >= model.threshold


def test_it_uses_context_that_no_single_filter_reaches():
    """Of two like squares, the one with a mark 12 pixels away is wanted."""

    def squares(seed):
        rng, image = np.random.default_rng(seed), np.zeros((128, 128))
        labels = np.zeros(image.shape, bool)
        for y, x in np.ndindex(4, 4):
            y, x = 32 * y + rng.integers(4, 24), 32 * x + 6
            image[y : y + 4, x : x + 4] = 100
            if rng.random() < 0.5:
                image[y : y + 4, x + 12 : x + 16], labels[y : y + 4, x : x + 4] = -100, True
        return image + rng.normal(0, 5, image.shape), labels

    model = sd.train(*squares(0), **QUICK | {"steps": 120, "augment": False})
    image, truth = squares(1)
    assert f1_score(truth.ravel(), found(model, image).ravel()) > 0.9


def test_classes_keep_their_values_whichever_is_the_background(tmp_path):
    values = np.array([5, 9, 2], np.uint8)
    (image, labels), (other, truth) = blobs(0), blobs(1)
    model = sd.train(image, values[labels], background=5, **QUICK)
    sd.segment(other, model, tmp_path / "out")
    written = zarr.open(tmp_path / "out/labels/segmentation/0")[...]
    assert f1_score(values[truth].ravel(), written.ravel(), average=None).min() > 0.8


def test_strokes_are_enough():
    (image, labels), (other, truth) = blobs(0), blobs(1)
    strokes = np.zeros_like(labels)
    inside, outside = (ndi.binary_erosion(kind) for kind in (labels == 1, labels != 1))
    strokes[::6] = (2 * inside + outside)[::6]
    model = sd.train(image, strokes, **QUICK | {"zero": "unlabelled"})
    assert model.threshold == 0.5
    assert f1_score(truth.ravel() == 1, found(model, other).ravel()) > 0.75


def test_strokes_are_fitted_to_each_channels_own_bank(make_model):
    image, labels = blobs(0)
    colour, strokes = np.stack([image, image]), np.zeros_like(labels)
    strokes[::6] = (2 * ndi.binary_erosion(labels == 1) + ndi.binary_erosion(labels != 1))[::6]
    lender = make_model("yx", n_channels=2)  # whose two banks differ
    model = sd.train(colour, strokes, zero="unlabelled", axes="cyx", bank=lender)
    assert f1_score(labels.ravel() == 1, found(model, colour).ravel()) > 0.7


def test_a_coarse_axis_gets_less_reach():
    (image, labels), (other, truth) = (blobs(seed, (8, 24, 24), 0.5) for seed in (0, 1))
    model = sd.train(image, labels == 1, voxel_size=(4, 1, 1), **QUICK | {"steps": 60})
    assert model.halo[0] < model.halo[1] / 3
    assert model.halo[1] == model.halo[2]
    assert f1_score(truth.ravel() == 1, found(model, other).ravel()) > 0.75


def test_slices_of_a_stack_train_a_2d_model_and_get_a_report(tmp_path):
    image, labels = blobs(0, (5, 30, 40))
    model = sd.train(image, labels == 1, per_slice=True, **QUICK)
    assert model.axes == "yx"
    assert f1_score(labels.ravel() == 1, found(model, image).ravel()) > 0.8
    as_3d = model.one_slice_deep().predict_proba(image)
    np.testing.assert_allclose(as_3d, model.predict_proba(image), atol=1e-4)
    page = sd.write_report(model, tmp_path / "r.html", images=image, labels=labels == 1)
    assert "deep" in page.read_text()


def test_the_model_does_not_depend_on_the_workers():
    image, labels = blobs(0, (30, 30))
    here, there = (sd.train(image, labels == 1, **BRIEF, **at) for at in ({}, {"workers": 2}))
    assert here.fingerprint() == there.fingerprint()
    assert here.fingerprint() != sd.train(image, labels == 1, **BRIEF, seed=1).fingerprint()


def test_a_stopped_run_resumes_to_the_same_model_and_another_is_refused(tmp_path, monkeypatch):
    image, labels = blobs(0, (30, 30))
    options, taken = BRIEF | {"checkpoint": tmp_path / "progress"}, []
    take = rounds.Trainer._round

    def stopping(self, state):
        taken.append(state.step)
        if len(taken) == 3:
            raise KeyboardInterrupt
        take(self, state)

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "_SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(rounds.Trainer, "_round", stopping)
        with pytest.raises(KeyboardInterrupt):
            sd.train(image, labels == 1, **options)
        resumed = sd.train(image, labels == 1, **options)
    assert taken == [0, 1, 2, 2, 3]
    assert resumed.fingerprint() == sd.train(image, labels == 1, **BRIEF).fingerprint()
    for change, message in [
        ({"steps": 5}, "steps was 4 and is now 5"),
        ({"minutes": 5}, "minutes was None and is now 5"),
        ({"bank": sd.SeparableBank([np.eye(16, 13) + 0.1] * 2)}, "the first bank"),
    ]:
        with pytest.raises(sd.InputError, match=message):
            sd.train(image, labels == 1, **options | change)
    with pytest.raises(sd.InputError, match="the labelled data"):
        sd.train(image, labels == 2, **options)


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    path = shutil.copy(FIXTURE, tmp_path)
    assert sd.train(STRIPES, STRIPES > 50, checkpoint=path, **STORED).classifier.name == "deep"
    with open_archive(FIXTURE) as before, open_archive(path) as after:
        assert [archive.part("state").meta["step"] for archive in (before, after)] == [1, 2]


def test_a_time_budget_ends_training_that_would_take_days():
    image, labels = blobs(0, (20, 20))
    model = sd.train(image, labels == 1, **QUICK | {"steps": 10**8, "minutes": 0.001})
    assert model.classifier.name == "deep"


def test_training_stops_at_the_last_good_numbers_once_held_out_cells_get_worse(monkeypatch):
    seen, losses = [], iter([0.3, 0.2, 0.21, *[0.5] * 20])
    on_checks = rounds.Trainer._on_checks

    def scripted(self, method, numbers):
        seen.append(numbers)
        is_loss = method.__name__ == "loss"
        return [(next(losses), 1)] if is_loss else on_checks(self, method, numbers)

    monkeypatch.setattr(rounds.Trainer, "_on_checks", scripted)
    image, labels = blobs(0, (256, 256))
    sd.train(image, labels == 1, **QUICK | {"steps": 16})
    assert len(seen) == 3 + 5 + 1
    np.testing.assert_array_equal(seen[-1], seen[2])


def test_held_out_cells_are_never_trained_on_and_stand_for_all(monkeypatch):
    pools, with_checks = [], pool._with_checks
    monkeypatch.setattr(pool, "_with_checks", lambda *a: pools.append(with_checks(*a)) or pools[0])
    image, labels = blobs(0, (512, 640), level=2.6)
    sd.train(image, labels == 1, **QUICK | {"steps": 1})
    [made] = pools
    assert made.holds_out
    for cell, targets in made.checks:
        assert (made.crops[cell.crop].targets[cell.region.slices] == -1).all()
        np.testing.assert_array_equal(targets, labels[cell.region.slices] == 1)
    assert sum(c.weight * c.counts.sum() for c, _ in made.checks) == pytest.approx(labels.size)


def test_it_starts_from_any_bank_and_lends_its_own():
    image, labels = blobs(0, (30, 30))
    colour, rng = np.stack([image, -image]), np.random.default_rng(0)
    options = {"axes": "cyx", **BRIEF}
    even = sd.train(colour, labels == 1, bank=sd.FilterBank(rng.random((3, 4, 6))), **options)
    assert [(len(bank), bank.size) for bank in even.features.banks] == [(3, (5, 7))] * 2
    lent = sd.train(colour, labels == 1, bank=even, axes="cyx", classifier="logistic")
    for mine, theirs in zip(lent.features.banks, even.features.banks, strict=True):
        np.testing.assert_array_equal(mine.factors[0], theirs.factors[0])


def test_nan_matters_only_within_reach_of_a_label():
    image, labels = blobs(0, (30, 90))
    image[3, 85], mask = np.nan, np.zeros(image.shape, bool)
    mask[:, :40] = True
    sd.train(image, labels == 1, masks=mask, **BRIEF)
    mask[:, :70] = True
    with pytest.raises(sd.InputError, match="y=3, x=85"):
        sd.train(image, labels == 1, masks=mask, **BRIEF)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"minutes": float("nan")}, "minutes is nan"),
        ({"minutes": "5"}, "minutes is '5'"),
        ({"replicas": 0}, "replicas is 0"),
        ({"augment": "no"}, "augment is 'no'"),
        ({"samples": 5000}, "samples is not for the deep"),
        ({"rank": 600}, "up to 512 filters"),
        ({"size": 201}, "smaller size"),
        ({"checkpoint": f"{__file__}/file"}, "cannot be created"),
        ({"classifier": "mlp", "minutes": 5}, "are for classifier='deep'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sd.InputError, match=message):
        sd.train(np.ones((9, 9)), np.ones((9, 9)), **{"classifier": "deep"} | options)


def test_the_command_gives_the_functions_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, labels = blobs(0, (30, 30))
    np.save("i.npy", image), np.save("l.npy", labels == 1)
    flags = "--classifier deep --steps 4 --replicas 3 --minutes 60 --no-augment --zero background"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(f"train --image i.npy --labels l.npy --out m {flags}".split())
    same = sd.train(image, labels == 1, **BRIEF, replicas=3, augment=False)
    assert sd.load("m").fingerprint() == same.fingerprint()
