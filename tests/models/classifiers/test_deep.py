import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr

import sepdask as sd
from benchmarks.common import with_deep_classifier
from sepdask.models.classifiers import deep

FIXTURES = Path(__file__).parents[2] / "fixtures/files_v1"
SHAPES = {"yx": (70, 230), "zyx": (9, 21, 70)}


@pytest.fixture(params=SHAPES)
def case(request, make_model):
    """Each image spans two tiles, and is thinner than the halo in 3D."""
    model = with_deep_classifier(make_model(request.param, n_channels=2))
    image = np.random.default_rng(0).uniform(0, 100, (2, *SHAPES[request.param]))
    return model, image.astype(np.float32)


def test_probabilities_are_pytorchs(case):
    torch = pytest.importorskip("torch")
    from benchmarks.peers.torch_models import as_torch

    model, image = case
    padded = np.pad((image - 50) * 0.03, [(0, 0), *((n, n) for n in model.halo)], "symmetric")
    with torch.inference_mode():
        expected = as_torch(model, by_axis=True)(torch.from_numpy(padded[None])).sigmoid()[0, 0]
    assert expected.std() > 0.01
    np.testing.assert_allclose(model.predict_proba(image)[1], expected, atol=1e-5)


def test_tiles_blocks_chunks_and_masks_never_show(case, tmp_path, monkeypatch):
    model, image = case
    image[..., :40] = 7  # so that some blocks are constant
    whole, mask = model.predict_proba(image), np.indices(image.shape[1:]).sum(axis=0) % 5 > 0
    lazy = model.predict_proba(da.from_array(image, chunks=(2, *[40] * (image.ndim - 1))))
    np.testing.assert_array_equal(lazy.compute(), whole)
    monkeypatch.setattr(deep, "_TILES", {2: (9, 7), 3: (5, 16, 11)})
    options = {"axes": "c" + model.axes, "probabilities": "float32", "block": 16, "mask": mask}
    sd.segment(image, model, tmp_path / "out", **options)
    np.testing.assert_array_equal(zarr.open(tmp_path / "out/0")[0], whole[1] * mask)


def test_nan_is_found_anywhere_in_the_whole_reach(make_model, tmp_path):
    model = with_deep_classifier(make_model("yx"))
    image, mask = np.random.default_rng(0).uniform(0, 100, (9, 80)), np.zeros((9, 80), bool)
    image[4, 70], mask[:, : 70 - model.halo[1]] = np.nan, True
    sd.segment(image, model, tmp_path / "clear", mask=mask)
    with pytest.raises(sd.InputError, match="y=4, x=70"):
        sd.segment(image, model, tmp_path / "near", mask=np.roll(mask, 1, axis=1))


def test_a_version_1_file_gives_the_same_bits_without_torch():
    script = f"""
import sys, numpy as np, sepdask as sd
image = (np.arange(2 * 5 * 6 * 7).reshape(2, 5, 6, 7) * 37 % 101).astype(np.uint8)
found = sd.load({str(FIXTURES / "deep.model")!r}).predict_proba(image)
assert (found == np.load({str(FIXTURES / "deep_expected.npy")!r})).all()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_saving_loses_nothing(case, tmp_path):
    model, image = case
    model.save(tmp_path / "m")
    np.testing.assert_array_equal(
        sd.load(tmp_path / "m").predict_proba(image), model.predict_proba(image)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dilations": (1, 0)}, "a dilation"),
        ({"dilations": (1,)}, "do not fit"),
        ({"dilations": (1, 128)}, "the limit is 128"),
        ({"factors": (np.ones((32, 2)),) * 2}, "do not fit"),
        ({"factors": (np.ones((31, 3)),) * 2}, "do not fit"),
        ({"weights": np.ones((32, 16)), "biases": np.ones(16)}, "do not fit"),
        ({"weights": np.ones((32, 16)), "biases": np.ones(16), "residual": False}, "do not fit"),
        ({"biases": np.full(32, np.nan)}, "biases"),
    ],
)
def test_stages_that_would_mislead_the_kernel_are_refused(make_model, change, message):
    model = with_deep_classifier(make_model("yx"))
    first, second, *rest = model.classifier.stages
    with pytest.raises(sd.InputError, match=message):
        replace(model, classifier=deep.DeepClassifier((first, replace(second, **change), *rest)))


def test_a_small_file_cannot_ask_for_vast_memory(make_model):
    def stage(n_in, n_out, taps, dilation):
        factors = (np.ones((n_in, taps)),) * 3
        return deep.Stage(factors, (dilation,) * 3, np.ones((n_in, n_out)), np.ones(n_out), False)

    greedy = deep.DeepClassifier((stage(4, 512, 1, 1), stage(512, 1, 3, 120)))
    with pytest.raises(sd.InputError, match="over 4 GiB"):
        replace(make_model(), classifier=greedy)
