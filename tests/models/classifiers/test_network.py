import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr

import sepdask as sd
from benchmarks.common import with_network
from sepdask.geometry import Region
from sepdask.kernels.network import inference
from sepdask.models.classifiers import network
from sepdask.models.classifiers.network import NetworkClassifier, Stage
from tests.kernels.network.reference import reference

FIXTURES = Path(__file__).parents[2] / "fixtures"
SHAPES = {"yx": (101, 230), "zyx": (9, 21, 150)}


@pytest.fixture(params=SHAPES)
def case(request, make_model):
    """Each image has odd lengths and is longer than two halos; in 3D it is thinner than one."""
    spacing = (3, 1, 1)[-len(request.param) :]
    model = with_network(make_model(request.param, n_channels=2), spacing=spacing)
    image = np.random.default_rng(0).uniform(0, 100, (2, *SHAPES[request.param]))
    return model, image.astype(np.float32)


def test_probabilities_are_those_of_plain_numpy(case):
    model, image = case
    classifier, features = model.classifier, model.features
    logits = reference(
        classifier.architecture(features), classifier.parameters(features), (image - 50) * 0.03
    )
    expected = 1 / (1 + np.exp(-logits[0]))
    assert expected.std() > 0.003
    np.testing.assert_allclose(model.predict_proba(image)[1], expected, atol=1e-5)


def test_tiles_blocks_chunks_masks_and_regions_never_show(case, tmp_path, monkeypatch):
    model, image = case
    image[..., :70] = 7  # so that some blocks are constant
    whole, mask = model.predict_proba(image), np.indices(image.shape[1:]).sum(axis=0) % 5 > 0
    lazy = model.predict_proba(da.from_array(image, chunks=(2, *[43] * (image.ndim - 1))))
    np.testing.assert_array_equal(lazy.compute(), whole)
    monkeypatch.setattr(inference, "_TILES", {2: (25, 1, 31), 3: (5, 16, 21)})
    monkeypatch.setattr(network, "_LARGEST_PART", {2: (37, 33), 3: (7, 30, 13)})
    options = {"axes": "c" + model.axes, "probabilities": "float32"}
    sd.segment(image, model, tmp_path / "out", shard=25, block=50, mask=mask, **options)
    np.testing.assert_array_equal(zarr.open(tmp_path / "out/0")[0], whole[1] * mask)
    box = np.s_[3:8, 5:20, 77:140][-len(model.axes) :]
    sd.segment(image, model, tmp_path / "part", region=box, **options)
    np.testing.assert_array_equal(zarr.open(tmp_path / "part/0")[0], whole[1][box])


def test_a_screen_skips_whole_cells_from_the_origin_whatever_the_blocks(case, tmp_path):
    model, image = case
    whole, stages = model.predict_proba(image)[1], model.classifier.architecture(model.features)
    weights = np.random.default_rng(0).normal(size=stages.n_inputs(stages.screened_stage) + 1)
    low, high = -1e3, 1e3
    for _ in range(30):  # a bias at which about half is skipped
        weights[-1] = (low + high) / 2
        screened = replace(model, classifier=replace(model.classifier, screen=weights[None]))
        is_kept = (found := screened.predict_proba(image)[1]) > 0
        if 0.2 < is_kept.mean() < 0.8:
            break
        low, high = (weights[-1], high) if is_kept.mean() < 0.5 else (low, weights[-1])
    assert 0.2 < is_kept.mean() < 0.8
    np.testing.assert_array_equal(found[is_kept], whole[is_kept])
    cell = stages.cell(stages.screened_scale)
    firsts = np.ix_(*(np.arange(n) // c * c for n, c in zip(whole.shape, cell, strict=True)))
    np.testing.assert_array_equal(is_kept, is_kept[firsts])
    options = {"axes": "c" + model.axes, "probabilities": "float32"}
    sd.segment(image, screened, tmp_path / "out", shard=25, block=50, **options)
    np.testing.assert_array_equal(zarr.open(tmp_path / "out/0")[0], found)


def test_extra_outputs_follow_the_probabilities_and_change_none(make_model, tmp_path):
    plain = with_network(make_model("yx"))
    *stages, last = plain.classifier.stages
    wider = replace(last, weights=np.tile(last.weights, 2), biases=np.tile(last.biases, 2))
    classifier = replace(plain.classifier, stages=(*stages, wider), extra_outputs=("logit",))
    replace(plain, classifier=classifier).save(tmp_path / "m")
    model, image = sd.load(tmp_path / "m"), np.random.default_rng(0).uniform(0, 100, (1, 9, 30))
    np.testing.assert_array_equal(model.predict_proba(image), plain.predict_proba(image))
    [(_, values)] = model.classifier.sweep(model.features, image, Region.whole((9, 30)), None)
    np.testing.assert_allclose(values[0], 1 / (1 + np.exp(-values[1])), atol=1e-6)


def test_nan_is_found_anywhere_in_the_whole_reach(make_model, tmp_path):
    model = with_network(make_model("yx"))
    image, mask = np.random.default_rng(0).uniform(0, 100, (9, 90)), np.zeros((9, 90), bool)
    image[4, 70], mask[:, : 70 - model.halo[1]] = np.nan, True
    sd.segment(image, model, tmp_path / "clear", mask=mask)
    with pytest.raises(sd.InputError, match="y=4, x=70"):
        sd.segment(image, model, tmp_path / "near", mask=np.roll(mask, 1, axis=1))


def test_stored_networks_give_the_same_bits_without_torch():
    script = f"""
import sys, numpy as np, sepdask as sd
image = (np.arange(2 * 5 * 6 * 7).reshape(2, 5, 6, 7) * 37 % 101).astype(np.uint8)
for own in "files_v1/deep", "files_v2/multiscale", "files_v2/skipping":
    name = {str(FIXTURES)!r} + "/" + own
    found = sd.load(name + ".model").predict_proba(image, renormalise=False)
    assert (found == np.load(name + "_expected.npy")).all(), name
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_only_a_network_of_several_scales_needs_version_2(make_model):
    released = FIXTURES / "files_v1/deep.model"
    assert sd.load(released).to_archive().to_bytes() == released.read_bytes()
    assert [m.to_archive().version for m in (make_model(), with_network(make_model()))] == [1, 2]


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
        ({"dilations": (1, 512)}, "the limit is 512"),
        ({"factors": (np.ones((24, 2)),) * 2}, "do not fit"),
        ({"factors": (np.ones((31, 3)),) * 2}, "do not fit"),
        ({"weights": np.ones((24, 16)), "biases": np.ones(16)}, "do not fit"),
        ({"weights": np.ones((24, 16)), "biases": np.ones(16), "residual": False}, "do not fit"),
        ({"scale": 2}, "do not fit"),
        ({"scale": -1}, "scale"),
        ({"biases": np.full(24, np.nan)}, "biases"),
    ],
)
def test_stages_that_would_mislead_the_kernel_are_refused(make_model, change, message):
    model = with_network(make_model("yx"))
    first, second, *rest = model.classifier.stages
    with pytest.raises(sd.InputError, match=message):
        replace(
            model,
            classifier=replace(model.classifier, stages=(first, replace(second, **change), *rest)),
        )


def test_a_small_file_cannot_ask_for_vast_memory(make_model):
    def stage(n_in, n_out, taps, dilation):
        factors = (np.ones((n_in, taps)),) * 3
        return Stage(factors, (dilation,) * 3, np.ones((n_in, n_out)), np.ones(n_out), False)

    greedy = NetworkClassifier((stage(4, 512, 1, 1), stage(512, 1, 3, 120)))
    with pytest.raises(sd.InputError, match="over 4 GiB"):
        replace(make_model(), classifier=greedy)
