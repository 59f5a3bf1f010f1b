import itertools
import json
import shutil
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import yaozarrs
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models.v05 import Image, ImageLabel

import sepdask as sd
from sepdask.engine import pyramid
from sepdask.engine.pyramid import Pyramid
from sepdask.errors import JobError
from sepdask.io.image.opening import as_image
from sepdask.kernels import downsample as halving
from sepdask.models.denoising.dictionaries import KroneckerDictionary

LABELS = "labels/segmentation"
HAAR = KroneckerDictionary([[[1, 1], [1, -1]]] * 2)
PLANE = np.random.default_rng(0).normal(50, 60, (21, 1031)).astype(np.float32)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_windows(values, factors, rule):
    """The oracle: ``rule`` on the list of each coarse voxel's own values."""
    shape = [-(-n // f) for n, f in zip(values.shape, factors, strict=True)]
    result = np.empty(shape, values.dtype)
    for index in np.ndindex(*shape):
        window = values[*(slice(i * f, (i + 1) * f) for i, f in zip(index, factors, strict=True))]
        result[index] = rule(window.ravel().tolist())
    return result


def label_rule(classes, background):
    def rule(window):
        objects = [value for value in window if value in classes and value != background]
        return max(objects) if objects else background if background in window else 0

    return rule


def levels(group):
    opened = zarr.open_group(group, mode="r")
    return [opened[d["path"]][...] for d in opened.attrs["ome"]["multiscales"][0]["datasets"]]


def shards(out):
    return {p.relative_to(out): p.read_bytes() for p in Path(out).glob("**/c/**/*") if p.is_file()}


def spaced(values, **steps):
    sizes = dict(zip(steps, values.shape, strict=True))
    coords = {a: (a, 7 + s * np.arange(sizes[a]), {"units": "um"}) for a, s in steps.items()}
    return xr.DataArray(values, coords, list(steps))


SMALL = array_shapes(min_dims=3, max_dims=3, max_side=5)
FACTORS = st.sampled_from([(2, 2, 2), (1, 2, 2), (2, 1, 1)])


@given(arrays(st.sampled_from(["u1", "i1", "u2", "i4", "u8", "i8"]), SMALL), FACTORS)
def test_integer_means_are_exact(values, factors):
    expected = by_windows(values, factors, lambda w: round(Fraction(sum(w), len(w))))
    np.testing.assert_array_equal(halving.mean(values, factors), expected, strict=True)


@given(arrays("f4", SMALL), FACTORS)
def test_float_means_leave_out_what_is_not_finite(values, factors):
    def rule(window):
        finite = [Fraction(value) for value in window if np.isfinite(value)]
        return float(sum(finite) / len(finite)) if finite else np.nan

    rounding = 1e-15 * float(np.abs(values[np.isfinite(values)]).max(initial=0))
    expected = by_windows(values, factors, rule)
    np.testing.assert_allclose(halving.mean(values, factors), expected, 1e-6, rounding)


@pytest.mark.parametrize(
    ("classes", "background"), [((0, 1, 4), 0), ((1, 4, 9), 4), ((1, 9), 9), ((0, 4, 300), 4)]
)
def test_objects_beat_the_background_which_beats_the_outside(classes, background):
    rng = np.random.default_rng(0)
    labels = rng.choice([0, *classes, *[background] * 20], (9, 11, 13)).astype(np.uint16)
    labels[:3, :3] = 0
    halved = halving.objects_first(
        labels, (2, 2, 2), background=background, zero_is_object=0 in classes and background != 0
    )
    expected = by_windows(labels, (2, 2, 2), label_rule(classes, background))
    np.testing.assert_array_equal(halved, expected, strict=True)


@pytest.mark.parametrize(
    ("shape", "voxel", "steps"),
    [
        ((256, 256, 256), (1, 1, 1), []),
        ((50, 2000, 2000), (4, 1, 1), [(1, 2, 2), (1, 2, 2), (2, 2, 2)]),
        ((50, 600, 600), (1.2, 1, 1), [(2, 2, 2), (2, 2, 2)]),
        ((600, 2, 2), (9, 1, 1), [(1, 2, 2), (2, 1, 1), (2, 1, 1)]),
    ],
)
def test_a_coarse_axis_waits(shape, voxel, steps):
    image = spaced(np.broadcast_to(0, shape), **dict(zip("zyx", voxel, strict=True)))
    found = Pyramid.of(as_image(image))
    assert list(found.steps) == steps


@pytest.mark.parametrize("probabilities", ["uint8", "float32", "none"])
def test_each_level_follows_from_the_last(make_model, probabilities):
    model = replace(make_model("yx", classes=(2, 5, 7)), background=5)
    frames = np.stack([PLANE, PLANE[::-1]])
    mask = np.indices(PLANE.shape)[1] % 400 > 150
    options = {"mask": mask, "axes": "tyx", "chunk": (3, 75), "shard": (9, 150)}
    sd.segment(frames, model, "out", probabilities=probabilities, **options)
    labels = levels("out" if probabilities == "none" else f"out/{LABELS}")
    assert [level.shape for level in labels] == [(2, 21, 1031), (2, 11, 516), (2, 6, 258)]
    for fine, coarse in itertools.pairwise(labels):
        np.testing.assert_array_equal(coarse, by_windows(fine, (1, 2, 2), label_rule((2, 7), 5)))
    if probabilities != "none":
        _, fine, coarse = levels("out")
        for channel, rule in enumerate([max, min, max]):
            expected = by_windows(fine[:, channel], (1, 2, 2), rule)
            np.testing.assert_array_equal(coarse[:, channel], expected)


def test_levels_are_valid_and_usable_and_the_same_for_any_block(make_model):
    image = spaced(np.resize(PLANE, (5, 9, 531)), z=1.0, y=0.5, x=0.5)
    for out, block in (("out", None), ("other", (4, 4, 128))):
        sd.segment(image, make_model(), out, shard=(4, 4, 128), block=block)
    assert shards("out") == shards("other")
    yaozarrs.validate_zarr_store("out")
    Image.from_zarr(zarr.open_group("out", mode="r"))
    ImageLabel.from_zarr(zarr.open_group(f"out/{LABELS}", mode="r"))
    nodes = [node.data for node in Reader(parse_url("out"))() if node.data]
    shapes = [(5, 9, 531), (5, 5, 266), (3, 3, 133)]
    assert [[level.shape[-3:] for level in node] for node in nodes] == [shapes, shapes]
    truth = levels(f"out/{LABELS}")
    assert sd.evaluate("out", truth[0]) == sd.evaluate("out", "other")
    coarse = sd.evaluate(sd.open_image("out", level=1), truth[1])
    assert coarse == sd.evaluate("out", "other", level=1) == sd.evaluate("out/1", "other/1")


def test_a_blob_keeps_its_centre_and_the_last_column_survives():
    y, x = np.indices((64, 2055))
    values = np.exp(-((y - 30.3) ** 2 + (x - 700.6) ** 2) / 72).astype(np.float32)
    values[:, -1] = 5
    sd.denoise(spaced(values, y=0.6, x=0.25), out="out", sigma=1e-6, dictionary=HAAR)
    assert len(levels("out")) == 4
    for level, last in enumerate([5, 5, 2.5, 1.25]):  # alone, and then one of a pair
        image = sd.open_image("out", level=level).load()
        np.testing.assert_allclose(image[:, -1], last, 1e-4)
        blob = image[:, :-1]
        centre = [float((blob * blob[axis]).sum() / blob.sum()) for axis in "yx"]
        assert centre == pytest.approx([7 + 0.6 * 30.3, 7 + 0.25 * 700.6], abs=1e-3)


@pytest.mark.parametrize("harm", ["delete", "empty", "flip", "swap"])
def test_a_damaged_shard_is_never_read_as_zeros(make_model, harm):
    sd.segment(PLANE, make_model("yx"), "out", shard=(32, 256))
    Path("out/sepdask/level1/c.0.0.0").unlink()
    root, shard = Path("out/zarr.json"), Path("out/0/c/0/0/1")
    root.write_text(root.read_text().replace('"complete": true', '"complete": false'))
    stored = shard.read_bytes()
    shard.unlink()
    if harm == "swap":
        shutil.copy("out/0/c/0/0/0", shard)
    elif harm != "delete":
        shard.write_bytes(
            b"" if harm == "empty" else stored[:99] + bytes([~stored[99] & 255]) + stored[100:]
        )
    with pytest.raises(JobError, match=r"(?s)0/c/0/0/1 is missing.*sepdask verify --repair"):
        sd.segment(PLANE, make_model("yx"), "out")


def test_an_output_with_other_levels_stays_finished_but_is_not_resumed(make_model, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setitem(pyramid._MAX_LAST_SIDE, 2, 10**6)
        sd.segment(PLANE, make_model("yx"), "out", shard=(32, 256))
    assert sd.segment(PLANE, make_model("yx"), "out").voxels == 0
    root = json.loads(Path("out/zarr.json").read_text())
    root["attributes"]["sepdask"]["complete"] = False
    Path("out/zarr.json").write_text(json.dumps(root))
    with pytest.raises(sd.InputError, match="cannot be resumed"):
        sd.segment(PLANE, make_model("yx"), "out")
    sd.segment(PLANE, make_model("yx"), "out", overwrite=True)
    assert len(levels("out")) == 3
