"""N5 and Neuroglancer's precomputed format."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image
from sepdask.io.readers.locations import list_images

ts = pytest.importorskip("tensorstore")

VALUES = np.random.default_rng(0).integers(1, 2**16, (2, 6, 10, 12), np.uint16)
STACK, HALF = VALUES[0], VALUES[0, :, ::2, ::2]


def describe(folder, **attributes):
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "attributes.json"
    file.write_text(
        json.dumps((json.loads(file.read_text()) if file.exists() else {}) | attributes)
    )


def write_n5(folder, values=STACK, block=4, codec="gzip", **attributes):
    layout = {"blockSize": [block] * values.ndim, "compression": {"type": codec}}
    spec = {"driver": "n5", "kvstore": f"file://{folder}/", "metadata": layout}
    ts.open(spec, create=True, dtype=values.dtype, shape=values.T.shape).result()[...] = values.T
    describe(folder, **attributes)
    return folder


def write_precomputed(folder, values=VALUES, **fields):
    scale = {"size": values.T.shape[:3], "resolution": [4, 4, 40], "voxel_offset": [-3, 5, 2]}
    spec = {"driver": "neuroglancer_precomputed", "kvstore": f"file://{folder}/"}
    spec["scale_metadata"] = scale | {"chunk_size": [8, 4, 4], "encoding": "raw"} | fields
    spec["multiscale_metadata"] = {"type": "image", "num_channels": len(values)}
    ts.open(spec, create=True, dtype=values.dtype).result()[...] = values.T
    return folder


@pytest.mark.parametrize(
    "attributes",
    [
        {"pixelResolution": {"dimensions": [1, 2, 3], "unit": "um"}},
        {"resolution": [1000, 2000, 3000], "units": ["nm"] * 3, "axes": list("xyz")},
        {"transform": {"axes": list("zyx"), "scale": [3, 2, 1], "units": ["um"] * 3}},
        {"pixelWidth": 1, "pixelHeight": 2, "pixelDepth": 3, "numSlices": 6, "unit": "micron"},
    ],
)
def test_n5_spacing(tmp_path, check, attributes):
    write_n5(tmp_path / "a.n5/volumes/raw", **attributes)
    assert check(tmp_path / "a.n5", STACK, "zyx").voxel_size == (3, 2, 1)


@pytest.mark.parametrize("codec", ["raw", "bzip2", "xz", "zstd"])
def test_n5_codecs_and_damage(tmp_path, check, codec):
    image = check(folder := write_n5(tmp_path / "a", codec=codec), STACK, "zyx")
    before, content = image.fingerprint(), (folder / "1/1/0").read_bytes()
    for kept in (len(content) - 9, 0):
        (folder / "1/1/0").write_bytes(content[:kept])
        with pytest.raises(sd.InputError, match=r"damaged.*1/1/0"):
            sd.open_image(folder).load()
    assert as_image(folder).fingerprint() != before
    describe(folder, compression={"type": "lz4"})
    with pytest.raises(sd.InputError, match="lz4"):
        as_image(folder)


def test_n5_pyramids_channels_and_lists(tmp_path, check):
    top = tmp_path / "a.n5"
    describe(top, n5="2.5", pixelResolution={"dimensions": [1, 1, 3], "unit": "um"})
    for c, values in enumerate(VALUES):
        write_n5(top / f"c{c}/s0", values)
        write_n5(top / f"c{c}/s1", values[:, ::2, ::2], downsamplingFactors=[2, 2, 1])
    check(top, VALUES, "czyx")
    coarse = check(top / "c0", HALF, "zyx", level=1)
    assert (coarse.voxel_size, coarse.origin) == ((3, 2, 2), {"y": 0.5, "x": 0.5})
    with pytest.raises(sd.InputError, match=r"no level 2.*0, 1"):
        as_image(top, level=2)
    write_n5(tmp_path / "b.n5/x/raw", VALUES, axes=["x", "y", "z", "angle"])
    write_n5(tmp_path / "b.n5/mask")
    found = list_images(str(tmp_path / "b.n5"))
    assert found == [f"{tmp_path}/b.n5/{name}" for name in ("mask", "x/raw/0", "x/raw/1")]
    check(found[2], VALUES[1], "zyx")


@pytest.mark.parametrize("name", ["a.xml", "a.n5"])
def test_big_stitcher(tmp_path, check, name):
    setups = registrations = ""
    for s, (tile, c) in enumerate(np.ndindex(2, 2)):
        describe(tmp_path / f"a.n5/setup{s}", downsamplingFactors=[[1, 1, 1], [2, 2, 1]])
        write_n5(tmp_path / f"a.n5/setup{s}/timepoint3/s0", VALUES[c] + tile)
        write_n5(tmp_path / f"a.n5/setup{s}/timepoint3/s1", VALUES[c, :, ::2, ::2] + tile)
        setups += (
            f"<ViewSetup><id>{s}</id><voxelSize><unit>um</unit><size>0.5 0.5 2</size></voxelSize>"
            f"<attributes><channel>{c}</channel><tile>{tile}</tile></attributes></ViewSetup>"
        )
        registrations += (
            f'<ViewRegistration timepoint="3" setup="{s}"><affine>1 0 0 {20 * tile} 0 1 0 0 0 0 1 0'
            "</affine><affine>1 0 0 0 0 1 0 0 0 0 4 0</affine></ViewRegistration>"
        )
    describe(tmp_path / "a.n5", n5="2.5")
    (tmp_path / "a.xml").write_text(
        '<!-- licence --><SpimData><ImageLoader format="bdv.n5"><n5 type="relative">a.n5</n5>'
        f"</ImageLoader>{setups}{registrations}</SpimData>"
    )
    assert list_images(str(tmp_path / name)) == [f"{tmp_path / name}/{n}" for n in range(2)]
    image = check(tmp_path / name / "1", VALUES[None] + 1, "tczyx")
    assert (image.voxel_size, image.origin["x"]) == ((2, 0.5, 0.5), 10)
    check(tmp_path / name / "setup0", HALF[None, None], "tczyx", level=1)
    shutil.rmtree(tmp_path / "a.n5/setup3/timepoint3")
    with pytest.raises(sd.InputError, match="setup3/timepoint3/s0 is damaged"):
        as_image(tmp_path / name / "1")


def test_a_region_of_n5_reads_only_its_blocks(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(1, 255, (64, 128, 128), np.uint8)
    folder, read, original = write_n5(tmp_path / "a", values, 32, "raw"), [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or original(path))
    box = Region((40, 0, 60), (50, 9, 70))
    np.testing.assert_array_equal(sd.open_image(folder)[box.slices], values[box.slices])
    assert [path for path in read if path.name.isdigit()] == [folder / "1/0/1", folder / "2/0/1"]


SHARDING = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity", "preshift_bits": 0}
SHARDING |= {"minishard_bits": 1, "shard_bits": 1}


@pytest.mark.parametrize("fields", [{}, {"sharding": SHARDING}])
def test_precomputed(tmp_path, check, fields):
    folder = write_precomputed(tmp_path / "a", **fields)
    write_precomputed(folder, VALUES[..., ::2, ::2], resolution=[8, 8, 40])
    image = check(folder, VALUES, "czyx")
    assert (image.scale, image.origin) == ({"z": 40, "y": 4, "x": 4}, {"z": 80, "y": 20, "x": -12})
    check(folder, VALUES[..., ::2, ::2], "czyx", level=1)
    file = min((folder / "4_4_40").iterdir())
    for content in (file.read_bytes()[:-9], b""):
        file.write_bytes(content)
        with pytest.raises(sd.InputError, match="damaged"):
            sd.open_image(folder).load()
    shutil.rmtree(folder / "4_4_40")
    with pytest.raises(sd.InputError, match="4_4_40 does not exist"):
        as_image(folder)


def test_precomputed_chunks_that_cloudvolume_gzipped(tmp_path, check):
    for file in list((write_precomputed(tmp_path) / "4_4_40").iterdir()):
        file.with_suffix(".gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    check(tmp_path, VALUES, "czyx")


def test_from_a_web_server(tmp_path, web, check):
    write_n5(tmp_path / "a.n5/raw/s0")
    write_precomputed(tmp_path / "b")
    check(f"{web}/a.n5/raw", STACK, "zyx")
    check(f"{web}/b", VALUES, "czyx")


def test_without_the_extra(tmp_path, monkeypatch):
    folders = {"N5": write_n5(tmp_path / "a"), "precomputed": write_precomputed(tmp_path / "b")}
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    for name, folder in folders.items():
        with pytest.raises(sd.InputError, match=rf"{name}.*pip install '\.\[formats\]'"):
            as_image(folder)
