import subprocess
import sys
import textwrap

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import yaozarrs
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models.v05 import Image, ImageLabel

import sepdask as sd
from sepdask.cluster.connect import connect

SHAPE = (21, 34, 45)
LABELS = "labels/segmentation/0"


@pytest.fixture(scope="module")
def ramp():
    """Brighter along every axis, and half empty: anything fitted to a block would show."""
    z, y, x = np.indices(SHAPE)
    image = z + y + 0.5 * x + np.random.default_rng(0).normal(0, 30, SHAPE)
    image[:, :, : SHAPE[2] // 2] = 0
    return image.astype(np.float32)


@pytest.fixture(scope="module")
def stored(ramp, tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "ramp.zarr"
    zarr.create_array(path, data=ramp, chunks=(5, 16, 11))
    return path


@pytest.fixture(scope="module")
def two_workers():
    with connect(workers=2) as client:
        yield client


def read(out):
    return [zarr.open_array(out / path, mode="r")[...] for path in ("0", LABELS)]


def assert_same_bits(first, second):
    for a, b in zip(read(first), read(second), strict=True):
        assert (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


@pytest.mark.parametrize("hidden", [(), (8,)], ids=["logistic", "mlp"])
def test_blocks_and_workers_never_show(make_model, ramp, stored, two_workers, tmp_path, hidden):
    model, options = make_model(hidden=hidden, size=7), {"probabilities": "float32"}
    whole = sd.segment(ramp, model, tmp_path / "whole", block=SHAPE, **options)
    assert (whole.blocks, whole.voxels) == (1, ramp.size)
    probabilities, labels = read(whole.output)
    np.testing.assert_array_equal(probabilities[0], model.predict_proba(ramp)[1])
    np.testing.assert_array_equal(labels, probabilities[0] >= model.threshold)
    assert np.unique(probabilities).size > 1000
    assert 0 < labels.mean() < 1
    runs = [
        {"block": (8, 16, 16), "client": two_workers},
        {"block": (2, 33, 23), "client": two_workers},
        {"block": (16, 18, 32), "shard": (8, 9, 16), "chunk": (4, 3, 8)},
        {"block": (11, 13, 17), "workers": 1 if hidden else None},
    ]
    for number, run in enumerate(runs):
        report = sd.segment(stored, model, tmp_path / str(number), **options, **run)
        counts = np.ceil(np.divide(SHAPE, report.block))
        assert report.block == run["block"]
        assert counts.min() > 1
        assert report.blocks == counts.prod()
        assert_same_bits(report.output, whole.output)


@pytest.mark.parametrize("kind", ["numpy", "dask", "opened", "derived"])
def test_every_kind_of_array_reaches_workers(make_model, ramp, stored, two_workers, tmp_path, kind):
    image = {
        "numpy": ramp,
        "dask": da.from_array(ramp, chunks=(9, 20, 20)),
        "opened": sd.open_image(stored),
        "derived": sd.open_image(stored) + 0,
    }[kind]
    sd.segment(image, make_model(), tmp_path / "a", block=(16, 20, 32), client=two_workers)
    sd.segment(stored, make_model(), tmp_path / "b")
    assert_same_bits(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(("level", "hot"), [(0, 0), (1000, 1000), (0, 65535)])
def test_flat_images_give_finite_output(make_model, tmp_path, level, hot):
    image = np.full(SHAPE, level, np.uint16)
    image[10, 16, 16] = hot
    sd.segment(image, make_model(), tmp_path / "out", block=16, probabilities="float32")
    probabilities, _ = read(tmp_path / "out")
    assert ((probabilities >= 0) & (probabilities <= 1)).all()
    assert (np.ptp(probabilities) == 0) == (level == hot)


def test_classes_channels_frames_and_mask(make_model, tmp_path):
    model = make_model(axes="yx", n_channels=3, classes=(2, 7, 300))
    movie = np.random.default_rng(0).normal(50, 60, (2, 3, 40, 50)).astype(np.float32)
    mask = np.zeros((40, 50), np.uint8)
    mask[3:30, 5:20] = 255
    sd.segment(movie, model, tmp_path / "out", mask=mask, axes="tcyx", block=16)
    probabilities, labels = read(tmp_path / "out")
    expected = np.stack([model.predict_proba(frame) for frame in movie])
    assert (probabilities.dtype, labels.dtype) == (np.uint8, np.uint16)
    np.testing.assert_allclose(probabilities, 255 * expected * (mask > 0), rtol=0, atol=0.5001)
    likeliest = np.take(model.classes[1:], expected[:, 1:].argmax(1))
    classes = np.where(expected[:, 1:].sum(1) >= model.threshold, likeliest, model.background)
    np.testing.assert_array_equal(labels, classes * (mask > 0))
    assert np.unique(labels).tolist() == [0, 2, 7, 300]


def test_a_mask_may_change_with_time(make_model, tmp_path):
    random = np.random.default_rng(0)
    movie, mask = random.normal(size=(3, 20, 20)), random.random((3, 20, 20)) > 0.5
    model = make_model(axes="yx", classes=(1, 2))
    sd.segment(movie, model, tmp_path / "out", mask=mask, axes="tyx")
    np.testing.assert_array_equal(read(tmp_path / "out")[1] > 0, mask)
    with pytest.raises(sd.InputError, match="has 2 frames"):
        sd.segment(movie, model, tmp_path / "other", mask=mask[:2], axes="tyx")


def test_nan_is_refused_with_its_place_unless_masked(make_model, ramp, tmp_path):
    image, mask = ramp.copy(), np.ones(SHAPE, bool)
    image[15, 25, 36] = np.nan
    with pytest.raises(sd.InputError, match="z=15, y=25, x=36"):
        sd.segment(image, make_model(), tmp_path / "a", block=(10, 20, 30))
    mask[13:18, 23:28, 34:39] = False
    sd.segment(image, make_model(), tmp_path / "b", mask=mask)
    sd.segment(ramp, make_model(), tmp_path / "c", mask=mask)
    assert_same_bits(tmp_path / "b", tmp_path / "c")


@pytest.mark.parametrize("probabilities", ["uint8", "float32", "none"])
def test_other_tools_accept_the_output(make_model, ramp, tmp_path, probabilities):
    steps, origins = (2.0, 0.5, 0.25), (-4.0, 0.0, 100.0)
    coords = {
        axis: (axis, origin + step * np.arange(n), {"units": "micrometer"})
        for axis, origin, step, n in zip("zyx", origins, steps, SHAPE, strict=True)
    }
    image, model = xr.DataArray(ramp, coords, tuple("zyx")), make_model(classes=(0, 255))
    out = sd.segment(image, model, tmp_path / "a.ome.zarr", probabilities=probabilities).output
    expected = 255 * (model.predict_proba(ramp)[1] >= model.threshold)

    root = zarr.open_group(out, mode="r")
    yaozarrs.validate_zarr_store(str(out))
    Image.from_zarr(root)
    assert "sepdask/segment" in dict(root.members(max_depth=None))  # foreign files would warn
    if probabilities != "none":
        ImageLabel.from_zarr(root["labels/segmentation"])
    nodes = [node for node in Reader(parse_url(out))() if node.data]
    assert len(nodes) == (1 if probabilities == "none" else 2)
    np.testing.assert_array_equal(nodes[-1].data[0], expected)
    for node in nodes:
        scale, shift = node.metadata["coordinateTransformations"][0]
        assert (*scale["scale"][-3:], *shift["translation"][-3:]) == steps + origins
        assert [axis["unit"] for axis in node.metadata["axes"][-3:]] == ["micrometer"] * 3
    assert all(sd.open_image(out)[axis].equals(image[axis]) for axis in "zyx")
    legend = root.attrs["sepdask"]
    assert (legend["classes"], legend["background"]) == ([0, 255], 0)
    assert legend["probability_classes"] == ([] if probabilities == "none" else [255])


def test_a_script_needs_no_main_guard(make_model, stored, tmp_path):
    make_model().save(tmp_path / "model")
    script = """
        import sys
        import sepdask as sd
        print("started")
        sd.segment(sys.argv[1], "model", "a", block=16, workers=2)
        sd.segment(sys.argv[1], "model", "b", progress=True)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "script.py", stored]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    [bar] = done.stderr.splitlines()
    assert "100%" in bar
    assert_same_bits(tmp_path / "a", tmp_path / "b")
