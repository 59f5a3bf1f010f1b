import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from scipy.ndimage import gaussian_filter

import sepdask as sd
from sepdask.cli import main
from sepdask.cluster.connect import connect
from sepdask.geometry import Region
from sepdask.io.image.image import Image, read_mask
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.jobs.tissue import job


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect() as client, client.as_current():
        yield client


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def specimen(shape, dim=4, bright=2000, shading=0, seed=0):
    """A bright ball and a dim one apart, on a background of 100 with noise of 5; and both."""
    places = np.ix_(*(np.linspace(0, 1, n) for n in shape))
    first, second = (sum((x - c) ** 2 for x in places) < 0.17**2 for c in (0.22, 0.6))
    noise = np.random.default_rng(seed).normal(100, 5, shape)
    return (noise + bright * first + dim * second + shading * places[-1]).astype(
        "u2"
    ), first | second


def kept(image, mask="out", **reading):
    """The mask as a job on the image reads it."""
    source = as_image(image, **reading)
    return read_mask(open_aligned(mask, source, "mask"), Region.whole(source.spatial_shape), 0)


@pytest.mark.parametrize(
    ("shape", "voxel_size", "options"),
    [
        ((97, 130, 121), None, {}),
        ((30, 200, 203), (4, 0.5, 0.5), {"shading": 3, "dim": 10}),
        ((701, 650), None, {}),
        ((701, 650), (0.3, 0.3), {"bright": 0, "dim": 3}),
    ],
)
def test_dim_tissue_is_kept_and_empty_space_is_not(shape, voxel_size, options):
    image, tissue = specimen(shape, **options)
    tissue &= options.get("bright", 1) > 0 or np.arange(shape[-1]) > 0.4 * shape[-1]
    report = sd.find_tissue(image, "out", voxel_size=voxel_size)
    mask = kept(image, voxel_size=voxel_size)
    assert mask[tissue].all()
    assert report.fraction == pytest.approx(mask.mean(), abs=0.03)
    assert (report.fraction < 0.35, report.doubts) == (True, ())
    yaozarrs.validate_zarr_store("out")


def test_tissue_that_fades_or_lies_in_one_channel_or_frame_is_kept():
    image = np.random.default_rng(0).normal(100, 5, (2, 3, 400, 400))
    image[0, 0, 50:150, :300] += np.geomspace(1000, 3, 300)
    image[:, 1, 250:300, 250:] += 6
    image[0, 2, 0, 0] = np.nan
    sd.find_tissue(image[:, :2], "out", axes="tcyx")
    first, second = zarr.open("out/0")[...].repeat(8, 1).repeat(8, 2)
    assert first[50:150, :300].all() and not second[:200].any()
    assert first[250:300, 250:].all() and second[250:300, 250:].all()
    assert sd.find_tissue(image[1], "blank", axes="cyx").fraction == second.mean()


@pytest.mark.filterwarnings("ignore:No empty space")
@pytest.mark.parametrize("kind", ["noise", "constant", "texture", "vessels", "bright field"])
def test_everything_is_kept_where_nothing_looks_empty(kind):
    rng = np.random.default_rng(1)
    noise, texture = rng.normal(0, 5, (400, 400)), gaussian_filter(rng.normal(size=(400, 400)), 6)
    texture /= texture.std()
    is_stained = np.arange(400) < 200
    image = {
        "noise": 100 + noise,
        "constant": np.zeros_like(noise),
        "texture": 300 + 10 * texture + noise,
        "vessels": 300 + 20 * texture + noise + 2000 * (np.arange(400) % 150 < 4),
        "bright field": np.where(is_stained, 80 + 4 * noise, 230 + noise / 3),
    }[kind]
    report = sd.find_tissue(image, "out")
    assert (report.fraction, len(report.doubts)) == (1, 1)
    if kind == "bright field":
        assert sd.find_tissue(image, "bright", background="bright").fraction < 0.6
        assert kept(image, "bright")[:, is_stained].all()


def test_a_threshold_and_a_margin_can_be_given():
    image = np.zeros((160, 160), "u2")
    image[40:80, 40:80], image[120:, 120:] = 1000, 50
    for margin in (0, 2):
        sd.find_tissue(image, "out", threshold=500, margin=margin, overwrite=True)
        assert Region.around(kept(image)) == Region((40 - 8 * margin,) * 2, (80 + 8 * margin,) * 2)
    with pytest.raises(sd.InputError, match="must be an intensity"):
        sd.find_tissue(image, "other", threshold=float("nan"))


def test_the_tiles_and_shards_do_not_show(monkeypatch):
    image = specimen((45, 70, 83))[0]
    sd.find_tissue(image, "whole")
    monkeypatch.setattr(job, "TILE_VOXELS", 2**15)
    sd.find_tissue(image, "out", shard=5)
    np.testing.assert_array_equal(zarr.open("out/0")[...], zarr.open("whole/0")[...])


def test_only_a_coarse_level_is_read_and_a_masked_job_reads_no_empty_space(monkeypatch):
    image, tissue = specimen((1100, 1100))
    sd.convert(image, "image", voxel_size=(0.5, 0.5), shard=128)
    reads, read = [], Image.read

    def noting(source, region, **options):
        if source.dtype == image.dtype:
            reads.append((source.stored.level, region))
        return read(source, region, **options)

    monkeypatch.setattr(Image, "read", noting)
    sd.find_tissue("image", "out")
    assert {level for level, _ in reads} == {2}
    assert kept("image")[tissue].all()
    sd.find_tissue("image", "resized", voxel_size=(2, 2))
    np.testing.assert_array_equal(kept("image", "resized", voxel_size=(2, 2)), kept("image"))
    reads.clear()
    sd.apply("image", np.sqrt, "roots", halo=0, mask="out", block=128)
    assert 0 < sum(region.size for _, region in reads) < 0.7 * image.size


@pytest.mark.filterwarnings("ignore::sepdask.SepdaskWarning")
def test_a_job_file_takes_an_image_through_a_mask_to_a_graph(make_model):
    Path("raw").mkdir()
    tifffile.imwrite("raw/a.tif", specimen((200, 200))[0])
    make_model("yx").save("m.sepdask")
    Path("names.csv").write_text("id,name\n1,all of it\n")
    np.save("atlas.npy", np.ones((10, 10), "u1"))
    Path("job.toml").write_text(
        'version = 1\ninputs = "raw/*.tif"\nsummary = "summary.csv"\n'
        '[[steps]]\nrun = "tissue"\nout = "tissue/{name}.zarr"\nkeep = false\n'
        '[[steps]]\nrun = "segment"\nmodel = "m.sepdask"\nmask = "tissue/{name}.zarr"\n'
        'out = "labels/{name}.zarr"\nrenormalise = false\n'
        '[[steps]]\nrun = "tubes"\nout = "tubes/{name}.zarr"\ngraph = "graphs/{name}.swc"\n'
        'branches = "graphs/{name}.csv"\nregions = "atlas.npy"\nregion_names = "names.csv"\n'
    )
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["run", "job.toml"])
        assert sorted(os.listdir("graphs")) == ["a.csv", "a.swc"]  # noqa: PTH208
        shutil.rmtree("graphs")
    assert zarr.open("labels/a.zarr/0").shape[-2:] == (200, 200)
    assert {"tissue_fraction", "branches"} <= {*Path("summary.csv").read_text().split(",")}
