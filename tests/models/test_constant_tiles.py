from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import sepdask as sd
from sepdask.geometry import Region
from sepdask.kernels.constant import is_constant
from sepdask.kernels.separable.program import tiles_of
from sepdask.kernels.separable.workspace import Workspace
from sepdask.models.classifiers.estimator import EstimatorClassifier
from sepdask.models.classifiers.projection import Projection
from sepdask.models.constant_tiles import classify_varying
from sepdask.models.denoising import denoiser
from sepdask.models.features import NotFiniteError

FILES = Path(__file__).parents[1] / "fixtures" / "files_v1"
RNG = np.random.default_rng(0)


def banded(shape, tile, dtype=np.float32):
    """Tiles along the first axis: constant, with a speck just past its end, noisy, and constant."""
    image = np.full(shape, 37, dtype)
    image[2 * tile].flat[0] = 90
    image[2 * tile + 9 : 3 * tile - 9] = RNG.uniform(0, 100, (tile - 18, *shape[1:]))
    image[3 * tile - 9 :] = 0
    return image


@pytest.fixture(params=["mlp", "classes", "forest", "estimator"])
def model(request, make_model):
    if request.param == "forest":
        return sd.load(FILES / "forest.model")
    if request.param == "classes":
        return make_model("zyx", n_channels=2, classes=(1, 2, 300), size=4)
    model = make_model("yx")
    if request.param == "estimator":
        fitted = LinearDiscriminantAnalysis().fit(RNG.normal(size=(40, 4)), np.arange(40) % 2)
        projection = Projection(np.eye(4), np.zeros(4))
        return replace(model, classifier=EstimatorClassifier(projection, fitted, (1,)))
    return model


@pytest.mark.parametrize("masked", [False, True])
def test_constant_tiles_are_skipped_and_give_the_same_bits(model, masked, monkeypatch):
    rest = (40,) if model.axes == "yx" else (6, 20)
    tile = tiles_of((2**20, *rest)).cell[0]
    data = np.stack([banded((4 * tile, *rest), tile) + c for c in range(len(model.channels))])
    region = Region.whole(data.shape[1:])
    keep = RNG.random(region.shape) > 0.3 if masked else None
    scores, labels = model.classify(data, region, probabilities="float32", keep=keep)
    run, swept = Workspace.run, []

    def counted(workspace, image, context, out, **options):
        swept.append(out[0].size)
        return run(workspace, image, context, out, **options)

    monkeypatch.setattr(Workspace, "run", counted)
    found = classify_varying(model, data, region, "float32", keep)
    assert [array.tobytes() for array in found] == [scores.tobytes(), labels.tobytes()]
    assert sum(swept) == region.size // 2 + 2 * 64


def test_signed_zeros_differ():
    values = np.zeros((20, 20), np.float32)
    assert is_constant(values[1:, ::2])
    values[19, 19] = -0.0
    assert not is_constant(values)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_constant_that_is_not_finite_is_refused_with_its_place(make_model, value):
    data, region = np.full((1, 40, 40), value), Region((20, 20), (30, 30))
    with np.errstate(over="ignore"), pytest.raises(NotFiniteError, match="y=18, x=18"):
        classify_varying(make_model("yx"), data, region, "uint8", None)


def test_constant_shards_are_stored_as_any_others(make_model, tmp_path):
    image, model = banded((110, 45), 30, np.uint16), make_model("yx")
    sd.segment(image, model, tmp_path / "out", probabilities="float32", chunk=8, shard=16)
    stored = zarr.open_array(tmp_path / "out/0", mode="r")[0]
    assert stored.tobytes() == model.predict_proba(image)[1].tobytes()


@pytest.mark.parametrize("kind", ["ksvd", "rank1", "kronecker", "bank"])
@pytest.mark.parametrize("noise", [{"sigma": 3}, {"noise": "poisson", "gain": 2, "offset": -1}])
@pytest.mark.parametrize("last", [-0.0, 3000.7])
def test_denoising_skips_constant_tiles_with_the_same_bits(kind, noise, last, monkeypatch):
    if kind == "bank":
        factors = RNG.normal(size=(2, 5, 4))
        dictionary = sd.SeparableBank(list(factors), RNG.normal(size=(20, 5)))
    else:
        dictionary = sd.load(FILES / f"{kind}.dictionary")
    ndim = len(dictionary.size)
    monkeypatch.setitem(denoiser._TILES, ndim, (24,) * ndim)
    image = banded((96, *(12,) * (ndim - 1)), 24) * np.float32(0.1)
    image[image == 0] = last
    mask = np.ones(image.shape, bool)
    mask[:9] = RNG.random(mask[:9].shape) > 0.3
    options = {"dictionary": dictionary, "mask": mask, "refine": False, **noise}
    change, coded = denoiser.Denoiser._change, []
    monkeypatch.setattr(denoiser.Denoiser, "_change", lambda *a: (coded.append(1), change(*a))[1])
    quick = sd.denoise(image, **options)
    assert len(coded) == 3
    monkeypatch.setattr(denoiser, "is_constant", lambda values: False)
    assert quick.tobytes() == sd.denoise(image, **options).tobytes()
