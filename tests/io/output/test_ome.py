"""Outputs as validators and other projects' readers see them. These get local paths only."""

import numpy as np
import pydantic_zarr.v2
import pytest
import tensorstore
import xarray as xr
import yaozarrs
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models import v04, v05

import sepdask as sd
from sepdask import Model, SeparableBank
from sepdask.models.classifiers.dense import DenseClassifier
from sepdask.models.features import Features, Normalisation

# From pydantic 2.14, ome-zarr-models 1.6 cannot resolve the types that these inherit.
for model in (v04.Image, v04.Labels, v04.ImageLabel):
    model.model_rebuild(_types_namespace=vars(pydantic_zarr.v2))

LABELS = "labels/segmentation"
STEPS, ORIGINS = {"y": 0.6, "x": 0.25}, {"y": -4.0, "x": 100.0}
# Its edges part no coarse voxel, so it does not grow with the levels.
BLOB = slice(8, 24), slice(696, 720)
THRESHOLD = Model(
    features=Features(Normalisation([0], [1]), (SeparableBank([np.ones((1, 1))] * 2),)),
    classifier=DenseClassifier((np.full((1, 1), 40.0),), (np.full(1, -20.0),)),
    n_channels=1,
    channels=(0,),
    classes=(0, 1),
    background=0,
    threshold=0.5,
)


def marked_image():
    values = np.zeros((32, 2055), np.uint8)
    values[BLOB] = values[5, -1] = 1
    coords = {
        axis: (axis, ORIGINS[axis] + STEPS[axis] * np.arange(n), {"units": "micrometer"})
        for axis, n in zip("yx", values.shape, strict=True)
    }
    return xr.DataArray(values, coords, tuple("yx"))


@pytest.fixture(
    scope="module",
    params=[(version, kept) for version in ("0.4", "0.5") for kept in ("uint8", "none")],
    ids="-".join,
)
def output(request, tmp_path_factory):
    """Its path, its version, and the path of each of its images with an object's value there."""
    version, kept = request.param
    out = tmp_path_factory.mktemp("readers") / "a.ome.zarr"
    options = {"ome_version": version, "probabilities": kept, "chunk": (16, 512)}
    sd.segment(marked_image(), THRESHOLD, out, **options)
    return out, version, {"": 1} if kept == "none" else {"": 255, LABELS: 1}


def test_validators_accept_it(output):
    out, version, images = output
    yaozarrs.validate_zarr_store(str(out))
    models, root = {"0.4": v04, "0.5": v05}[version], zarr.open_group(out, mode="r")
    models.Image.from_zarr(root)
    if LABELS in images:
        models.Labels.from_zarr(root["labels"])
        models.ImageLabel.from_zarr(root[LABELS])


def test_naparis_reader_finds_the_blob_in_place_and_the_last_column(output):
    out, _, images = output
    image = marked_image()
    centre = [float(image[BLOB][axis].mean()) for axis in "yx"]
    nodes = [node for node in Reader(parse_url(out))() if node.data]
    for node, value in zip(nodes, images.values(), strict=True):
        np.testing.assert_array_equal(np.squeeze(node.data[0]), value * image)
        assert [level.shape[-1] for level in node.data] == [2055, 1028, 514, 257]
        assert [axis["unit"] for axis in node.metadata["axes"][-2:]] == ["micrometer"] * 2
        placed = zip(node.data, node.metadata["coordinateTransformations"], strict=True)
        for level, (scale, shift) in placed:
            plane = np.squeeze(level.compute())
            assert plane[:, -1][plane[:, -1] > 0].tolist() == [value]
            index = np.argwhere(plane[:, :-1]).mean(axis=0)
            found = index * scale["scale"][-2:] + shift["translation"][-2:]
            assert found == pytest.approx(centre, abs=1e-6)


def test_tensorstore_reads_every_level(output):
    out, version, images = output
    driver = {"0.4": "zarr", "0.5": "zarr3"}[version]
    for path in images:
        for level in range(4):
            place = {"driver": "file", "path": str(out / path / str(level))}
            array = tensorstore.open({"driver": driver, "kvstore": place}, read=True).result()
            expected = sd.open_image(out / path, level=level).to_numpy()
            np.testing.assert_array_equal(array.read().result(), expected, strict=True)
