import json
from dataclasses import replace

import numpy as np
import pytest
import zarr
from scipy import ndimage

import sepdask as sd

EXACT = {"probabilities": "float32", "renormalise": False}
COARSE = np.random.default_rng(0).integers(0, 64, (37, 45)).astype(np.float32) / 32 - 1
FINE = COARSE.repeat(2, axis=0).repeat(2, axis=1)


def read(out, path="0"):
    return zarr.open_array(out / path, mode="r")[...]


def enlarged(values, factors):
    return ndimage.zoom(values, factors, order=1, mode="nearest", grid_mode=True)


@pytest.fixture(scope="module")
def model():
    smooth = ndimage.gaussian_filter(COARSE, 1.5) > 0
    options = {"steps": 10, "replicas": 1, "zero": "instances", "voxel_size": (1, 1)}
    return sd.train(COARSE, smooth, **options)


def test_a_finer_image_gives_the_result_at_the_models_spacing_enlarged(model, tmp_path):
    sd.segment(COARSE, model, tmp_path / "own", **EXACT)
    sd.segment(FINE, model, out := tmp_path / "fine", voxel_size=(0.5, 0.5), **EXACT)
    np.testing.assert_allclose(read(out), enlarged(read(tmp_path / "own"), (1, 2, 2)), atol=1e-6)
    np.testing.assert_array_equal(
        read(out, "labels/segmentation/0"), read(out)[0] >= model.threshold
    )
    heights = enlarged(read(tmp_path / "own", "separation/0").astype(float), 2)
    np.testing.assert_allclose(read(out, "separation/0"), heights, atol=0.51)
    notes = zarr.open_group(out, mode="r").attrs["sepdask"]
    assert notes["instances"]["median_size"] == 4 * model.instances.median_size
    assert (notes["resampled_by"], notes["probabilities"]) == ([2, 2], "float32")


@pytest.mark.parametrize("size", [(0.37, 0.5), (2.5, 1)])
def test_blocks_regions_masks_and_arrays_give_the_same_bits(model, tmp_path, size):
    image = np.random.default_rng(1).normal(size=(2, 150, 130)).astype(np.float32)
    mask = np.random.default_rng(2).random(image.shape) < 0.02
    options = EXACT | {"voxel_size": (9, *size), "axes": "zyx"}
    sd.segment(image, model, tmp_path / "whole", **options)
    expected = read(tmp_path / "whole")[0]
    small = {"chunk": (1, 32, 64), "shard": (1, 32, 64), "block": (1, 32, 64)}
    region = {"region": "1:2,21:140,7:99", "mask": mask}
    assert sd.segment(image, model, tmp_path / "part", dry_run=True, **options, **small)
    sd.segment(image, model, tmp_path / "part", **options, **small, **region)
    np.testing.assert_array_equal(read(tmp_path / "part")[0], (expected * mask)[1:, 21:140, 7:99])
    array = sd.open_image(image, voxel_size=options["voxel_size"], axes="zyx")
    for given in (array.compute(), array.chunk(y=80)):
        np.testing.assert_array_equal(model.predict_proba(given, renormalise=False)[1], expected)


def test_the_pyramid_level_that_fits_is_read(model, tmp_path):
    image = np.tile(FINE, (8, 8))
    sd.convert(image, store := tmp_path / "in.ome.zarr", voxel_size=(0.5, 0.5))
    zarr.open_array(store / "1", mode="r+")[...] = -np.tile(COARSE, (8, 8))
    options = EXACT | {"region": "50:90,60:120"}
    sd.segment(store, model, tmp_path / "level", **options)
    sd.segment(-image, model, tmp_path / "negated", voxel_size=(0.5, 0.5), **options)
    np.testing.assert_array_equal(read(tmp_path / "level"), read(tmp_path / "negated"))


def test_a_like_spacing_is_left_alone_and_an_absurd_one_refused(model, tmp_path):
    expected = model.predict_proba(COARSE, renormalise=False)[1:]
    wide = replace(model, voxel_size_range=((1, 1), (2, 2)))
    for number, (own, options) in enumerate(
        [
            (model, {"voxel_size": (1.3, 0.8)}),
            (wide, {"voxel_size": (2.5, 2.5)}),
            (model, {"voxel_size": (1000, 1000), "resample": False}),
        ]
    ):
        sd.segment(COARSE, own, tmp_path / str(number), **EXACT, **options)
        np.testing.assert_array_equal(read(tmp_path / str(number)), expected)
    with pytest.raises(sd.InputError, match=r"1000 x 1000, but .* 1 x 1.*--voxel-size"):
        sd.segment(COARSE, model, tmp_path / "refused", voxel_size=(1000, 1000))
    with pytest.raises(sd.InputError, match="resampling"):
        sd.segment(COARSE, model, tmp_path / "2", voxel_size=(2, 2), **EXACT)


def test_skipped_voxels_are_0_and_the_rest_have_classes(make_model, tmp_path):
    model = replace(make_model("yx"), classes=(1, 2), background=1, voxel_size=(1, 1))
    image = FINE.copy()
    image[0, 0] = np.nan
    options = {"voxel_size": (0.5, 0.5), "renormalise": False, "probabilities": "none"}
    with pytest.raises(sd.SepdaskError, match="NaN"):
        sd.segment(image, model, tmp_path / "refused", **options)
    sd.segment(image, model, tmp_path / "out", skip_nan=True, **options)
    labels = read(tmp_path / "out")
    assert (labels[:4, :4] == 0).all()
    assert labels[30:].all()


def test_huge_objects_are_learned_downsampled_and_found_at_full_size(tmp_path):
    def field(seed):
        rng = np.random.default_rng(seed)
        truth = enlarged(rng.normal(size=(5, 5)), 130) > 0
        return truth + rng.normal(0, 2, truth.shape).astype(np.float32), truth

    (image, labels), (other, truth) = field(0), field(1)
    sd.train(image, labels, zero="background", steps=40, replicas=1).save(tmp_path / "m")
    model = sd.load(tmp_path / "m")
    assert model.downsampling == (8, 8)
    sd.segment(other, model, tmp_path / "out")
    assert (read(tmp_path / "out", "labels/segmentation/0") == truth).mean() > 0.95
    assert ((model.predict_proba(other)[1] >= model.threshold) == truth).mean() > 0.95
    given = {"images": other, "labels": truth, "held_out": True}
    assert "0.9" in sd.write_report(model, tmp_path / "r.html", **given).read_text()

    strokes = np.zeros(labels.shape, np.uint8)
    strokes[::40] = labels[::40] + 1
    further = sd.train(image, strokes, zero="unlabelled", bank=model, steps=2)
    assert further.downsampling == (8, 8)
    assert ((further.predict_proba(other)[1] >= 0.5) == truth).mean() > 0.9
    stripes = np.where(labels, (-1) ** np.arange(len(labels)), 0) + image - labels
    assert sd.train(stripes, labels, zero="background", steps=1).downsampling is None
    labels[::9] = False  # thin gaps, which downsampling would lose
    assert sd.train(image, labels, zero="background", steps=1).downsampling is None


def test_an_output_of_the_first_release_stays_finished_though_it_was_not_resampled(model, tmp_path):
    options = {"voxel_size": (0.5, 0.5), "renormalise": True}
    out = sd.segment(FINE, model, tmp_path / "out", resample=False, **options).output
    root = json.loads((out / "zarr.json").read_text())
    del root["attributes"]["sepdask"]["job"]["image"]["geometry_from"]
    (out / "zarr.json").write_text(json.dumps(root))
    assert sd.segment(FINE, model, out, **options).voxels == 0
