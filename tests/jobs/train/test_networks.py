import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
import zarr
from sklearn.metrics import f1_score

import sepdask as sd
from sepdask.learn.network import pool, rounds

QUICK = {"steps": 60, "replicas": 1, "zero": "background"}
BRIEF = {"steps": 4, "zero": "background"}
FIXTURE = Path(__file__).parents[2] / "fixtures/checkpoint_v1/deep.checkpoint"


def blobs(seed, shape=(48, 48), level=0.9):
    rng = np.random.default_rng(seed)
    field = ndi.gaussian_filter(rng.standard_normal(shape), 3)
    labels = np.select([field > level * field.std(), field < -level * field.std()], [1, 2])
    return 100 * np.choose(labels, [0, 1, -1]) + rng.normal(0, 40, shape), labels


def found(model, image):
    return model.predict_proba(image)[1] >= model.threshold


def test_it_uses_context_far_beyond_any_filter():
    """Of two like squares, the one with a mark 20 pixels away is wanted."""

    def squares(seed):
        rng, image = np.random.default_rng(seed), np.zeros((192, 192))
        labels = np.zeros(image.shape, bool)
        for y, x in np.ndindex(4, 4):
            y, x = 48 * y + rng.integers(14, 24), 48 * x + 6
            image[y : y + 8, x : x + 8] = 100
            if rng.random() < 0.5:
                image[y : y + 8, x + 20 : x + 28], labels[y : y + 8, x : x + 8] = -100, True
        return image + rng.normal(0, 5, image.shape), labels

    model = sd.train(*squares(0), **QUICK | {"steps": 100, "augment": False})
    image, truth = squares(1)
    assert f1_score(truth.ravel(), found(model, image).ravel()) > 0.9


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"steps": 2}, "multiscale"),
        ({"bank": sd.gaussian_bank([1], (1, 1))}, "mlp"),
        ({"filters": 2, "size": 3, "samples": 1000}, "mlp"),
    ],
)
def test_the_other_arguments_choose_the_classifier(given, name):
    image, labels = blobs(0, (20, 20))
    assert sd.train(image, labels == 1, zero="background", **given).classifier.name == name


def test_classes_keep_their_values_whichever_is_the_background(tmp_path):
    values = np.array([5, 9, 2], np.uint8)
    (image, labels), (other, truth) = blobs(0), blobs(1)
    model = sd.train(image, values[labels], background=5, **QUICK)
    sd.segment(other, model, tmp_path / "out", renormalise=False)
    written = zarr.open(tmp_path / "out/labels/segmentation/0")[...]
    assert f1_score(values[truth].ravel(), written.ravel(), average=None).min() > 0.8


def test_strokes_are_enough_and_their_model_trains_further_with_another_class(tmp_path):
    (image, labels), (other, truth) = blobs(0), blobs(1)
    cores = [ndi.binary_erosion(labels == k) for k in range(3)]
    strokes = np.zeros_like(labels)
    strokes[::6] = (2 * cores[1] + ndi.binary_erosion(labels != 1))[::6]
    model = sd.train(image, strokes, **QUICK | {"zero": "unlabelled"})
    assert f1_score(truth.ravel() == 1, found(model, other).ravel()) > 0.75

    model.save(tmp_path / "first")
    barely = sd.train(image, strokes, zero="unlabelled", bank=tmp_path / "first", steps=1)
    assert (barely.classifier.name, barely.held_out) == ("multiscale", None)
    assert f1_score(truth.ravel() == 1, found(barely, other).ravel()) > 0.7
    strokes[::3] = np.select(cores, [1, 2, 3])[::3]
    likeliest = sd.train(image, strokes, zero="unlabelled", bank=model).predict_proba(other)
    assert f1_score(truth.ravel(), likeliest.argmax(axis=0).ravel(), average=None).min() > 0.7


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
    assert model.halo[0] < model.halo[1] / 2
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
    assert "multiscale" in page.read_text()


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
        (
            {"bank": sd.SeparableBank([np.eye(4, 5) + 0.1] * 2), "classifier": "multiscale"},
            "the first bank",
        ),
    ]:
        with pytest.raises(sd.InputError, match=message):
            sd.train(image, labels == 1, **options | change)
    with pytest.raises(sd.InputError, match="the labelled data"):
        sd.train(image, labels == 2, **options)


def test_a_checkpoint_of_the_one_scale_network_is_refused_and_kept(tmp_path):
    path, (image, labels) = Path(shutil.copy(FIXTURE, tmp_path)), blobs(0, (20, 20))
    with pytest.raises(sd.InputError, match="delete the file"):
        sd.train(image, labels == 1, checkpoint=path, classifier="deep", **BRIEF)
    assert path.read_bytes() == FIXTURE.read_bytes()
    path.unlink()
    model = sd.train(image, labels == 1, checkpoint=path, classifier="deep", **BRIEF)
    assert model.classifier.name == "deep"


def test_a_time_budget_ends_training_that_would_take_days():
    image, labels = blobs(0, (20, 20))
    model = sd.train(image, labels == 1, **QUICK | {"steps": 10**8, "minutes": 0.001})
    assert model.classifier.name == "multiscale"


def test_the_held_out_score_is_that_of_labels_that_were_not_trained_on(monkeypatch, tmp_path):
    """Held-out labels are inverted, so only they can give a score near 0."""
    hold = pool.Pool.with_held_out_cells

    def inverted(self, *arguments):
        held = hold(self, *arguments)
        for crop in held.crops:
            crop.targets[...] = np.where(crop.targets < -1, -5 - crop.targets, crop.targets)
        return held

    (image, labels), (other, truth) = (blobs(seed, (256, 320)) for seed in (0, 1))
    sd.train(image, labels == 1, **QUICK | {"steps": 40}).save(tmp_path / "m")
    model = sd.load(tmp_path / "m")
    fair = f1_score(truth.ravel() == 1, found(model, other).ravel())
    assert model.held_out.f1 == pytest.approx(fair, abs=0.04)
    assert model.held_out.advice() is None
    monkeypatch.setattr(pool.Pool, "with_held_out_cells", inverted)
    score = sd.train(image, labels == 1, **QUICK | {"steps": 20}).held_out
    assert score.f1 < 0.1
    assert "label more" in score.advice()


def test_it_starts_from_any_bank_and_lends_its_own():
    image, labels = blobs(0, (30, 30))
    colour, rng = np.stack([image, -image]), np.random.default_rng(0)
    options = {"axes": "cyx", "classifier": "deep", **BRIEF}
    even = sd.train(colour, labels == 1, bank=sd.FilterBank(rng.random((3, 4, 6))), **options)
    assert [(len(bank), bank.size) for bank in even.features.banks] == [(3, (5, 7))] * 2
    lent = sd.train(colour, labels == 1, bank=even, axes="cyx", classifier="logistic")
    for mine, theirs in zip(lent.features.banks, even.features.banks, strict=True):
        np.testing.assert_array_equal(mine.factors[0], theirs.factors[0])


def test_nan_matters_only_within_reach_of_a_label():
    image, labels = blobs(0, (30, 90))
    image[3, 85], mask = np.nan, np.zeros(image.shape, bool)
    mask[:, :30] = True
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


def test_the_command_gives_the_functions_model_and_prints_its_score(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    image, labels = blobs(0, (140, 200))
    np.save("i.npy", image), np.save("l.npy", labels == 1)
    flags = "--steps 4 --replicas 3 --minutes 60 --no-augment --zero background"
    status, out, _ = run(*f"train --image i.npy --labels l.npy --out m {flags}".split())
    same = sd.train(image, labels == 1, **BRIEF, replicas=3, augment=False)
    assert (status, sd.load("m").fingerprint()) == (0, same.fingerprint())
    assert f"On held-out labels: F1 {same.held_out.f1:.3f}" in out


def test_strokes_do_not_make_a_rare_class_common(tmp_path):
    rng = np.random.default_rng(0)
    truth = ndi.binary_dilation(rng.random((128, 128)) < 0.006, np.ones((3, 3)))
    image = truth + rng.normal(0, 0.8, truth.shape)
    strokes = np.where(rng.random(truth.shape) < np.where(truth, 0.25, 0.015), truth + 1, 0)
    sd.train(image, strokes, **QUICK | {"zero": "unlabelled"}).save(tmp_path / "m")
    model = sd.load(tmp_path / "m")
    assert found(model, image).sum() == pytest.approx(truth.sum(), rel=0.7)
    assert model.classifier.prior_shifts[0] < -0.5
    further = sd.train(image, strokes, zero="unlabelled", bank=model, steps=1)
    assert found(further, image).sum() == pytest.approx(found(model, image).sum(), rel=0.3)


def test_one_short_stroke_of_each_class_is_enough_and_gets_no_score():
    (image, labels), (other, truth) = blobs(0, (64, 64)), blobs(1)
    strokes = np.zeros_like(labels)
    for value in range(3):
        row = (core := ndi.binary_erosion(labels == value)).sum(axis=1).argmax()
        strokes[row, core[row]] = (5, 9, 2)[value]
    model = sd.train(image, strokes, background=5, **QUICK | {"zero": "unlabelled"})
    likeliest = np.array([2, 0, 1])[model.predict_proba(other).argmax(axis=0)]
    assert f1_score(truth.ravel(), likeliest.ravel(), average=None).min() > 0.6
    assert model.held_out is None
