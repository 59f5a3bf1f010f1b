import pickle
import shutil
import tempfile
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
)

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image

CHUNKS, SHARDS = (2, 4, 4), (4, 8, 8)
LAYOUTS = {
    "default": {},
    "raw": {"compressors": None},
    "blosc": {"compressors": BloscCodec(cname="lz4")},
    "big-endian": {"serializer": BytesCodec(endian="big"), "compressors": GzipCodec()},
    "sharded": {"shards": SHARDS, "compressors": [BloscCodec(), Crc32cCodec()]},
    "index first": {
        "chunks": SHARDS,
        "serializer": ShardingCodec(chunk_shape=CHUNKS, index_location="start"),
        "compressors": None,
    },
    "transposed": {"filters": [TransposeCodec(order=(2, 0, 1))]},
    "2": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "2, filtered": {
        "zarr_format": 2,
        "order": "F",
        "filters": [numcodecs.Delta("<u2")],
        "compressors": numcodecs.Zlib(),
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
    },
}


def write(path, layout):
    values = np.random.default_rng(0).integers(0, 4000, (7, 13, 18), dtype=np.uint16)
    values[2:, 4:, 4:] = 9  # the fill value, so that some chunks and shards are left out
    zarr.create_array(path, data=values, fill_value=9, **({"chunks": CHUNKS} | LAYOUTS[layout]))
    return values


def write_ome(path, version, shape=(2, 4, 6, 8)):
    axes = [{"name": "ch", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    datasets = [
        {
            "path": f"s{level}",
            "coordinateTransformations": [
                {"type": "scale", "scale": [1, 500, 100 * 2**level, 100 * 2**level]},
                {"type": "translation", "translation": [0, 0, 0, 7]},
            ],
        }
        for level in range(2)
    ]
    doubling = [{"type": "scale", "scale": [1, 2, 2, 2]}]
    fields = {
        "multiscales": [{"axes": axes, "datasets": datasets, "coordinateTransformations": doubling}]
    }
    group = zarr.create_group(
        path,
        zarr_format=2 if version == "0.4" else 3,
        attributes=fields if version == "0.4" else {"ome": fields | {"version": version}},
    )
    values = np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)
    group.create_array("s0", data=values)
    group.create_array("s1", data=values[..., ::2, ::2])
    return values


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_region_equals_what_was_written(layout):
    with tempfile.TemporaryDirectory() as folder:
        values = write(Path(folder, "é a.zarr"), layout)
        source = pickle.loads(pickle.dumps(as_image(Path(folder, "é a.zarr"))))
        assert source.spatial_chunks == CHUNKS
        np.testing.assert_array_equal(sd.open_image(source), values)

        @given(
            st.tuples(*(st.lists(st.integers(0, n), min_size=2, max_size=2) for n in values.shape))
        )
        def check(ends):
            region = Region(tuple(map(min, ends)), tuple(map(max, ends)))
            np.testing.assert_array_equal(source.read(region)[0], values[region.slices])

        check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kept", [0, 0.5, 0.97])
def test_a_truncated_file_raises(tmp_path, layout, kept):
    write(tmp_path, layout)
    chunk = tmp_path / zarr.open_array(tmp_path).metadata.encode_chunk_key((0, 0, 0))
    chunk.write_bytes(chunk.read_bytes()[: int(chunk.stat().st_size * kept)])
    with pytest.raises(sd.InputError, match="damaged"):
        as_image(tmp_path).read(Region.whole(SHARDS))


def test_a_flipped_bit_raises_where_there_is_a_checksum(tmp_path):
    write(tmp_path, "sharded")
    shard = tmp_path / "c/0/0/0"
    content = bytearray(shard.read_bytes())
    content[30] ^= 1
    shard.write_bytes(content)
    with pytest.raises(sd.InputError, match=r"c/0/0/0 is damaged.*checksum"):
        sd.open_image(tmp_path).compute()


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_levels_axes_and_spacing(tmp_path, version):
    values = write_ome(tmp_path, version)
    assert as_image(tmp_path).voxel_size == pytest.approx((1.0, 0.2, 0.2))
    for image in (sd.open_image(tmp_path, level=1), sd.open_image(tmp_path / "s1")):
        assert image.dims == ("c", "z", "y", "x")
        np.testing.assert_array_equal(image, values[..., ::2, ::2])
        np.testing.assert_array_equal(image.x, [14, 414, 814, 1214])
        assert image.x.units == "nanometer"
        assert as_image(image).location == str(tmp_path)
    with pytest.raises(sd.InputError, match=r"no level 2.*0, 1"):
        sd.open_image(tmp_path, level=2)


def test_a_declared_single_slice_is_a_plane_unless_asked_otherwise(tmp_path):
    write_ome(tmp_path, "0.5", shape=(2, 1, 6, 8))
    assert sd.open_image(tmp_path).dims == ("c", "y", "x")
    assert sd.open_image(tmp_path, axes="czyx").dims == ("c", "z", "y", "x")


def test_a_group_is_its_only_image_or_lists_them(tmp_path):
    group = zarr.create_group(tmp_path)
    group.create_array("raw", data=np.ones((4, 5, 2)), dimension_names=("y", "x", "c"))
    assert sd.open_image(tmp_path).sizes == {"c": 2, "y": 4, "x": 5}
    group.create_array("labels", data=np.ones((4, 5)))
    with pytest.raises(sd.InputError, match="labels, raw"):
        sd.open_image(tmp_path)


@pytest.mark.parametrize("inside", ["", "labels/segmentation", "labels/segmentation/s0"])
def test_an_unfinished_output_is_refused(tmp_path, inside):
    root = zarr.create_group(tmp_path / "out.zarr", attributes={"sepdask": {"complete": False}})
    root.create_group("labels")
    write_ome(tmp_path / "out.zarr/labels/segmentation", "0.5")
    with pytest.raises(sd.InputError, match="Rerun"):
        sd.open_image(tmp_path / "out.zarr" / inside)


def test_open_arrays_and_urls(tmp_path):
    values = write(tmp_path, "default")
    write(f"memory://{tmp_path.name}/a.zarr", "sharded")
    in_memory = zarr.create_array({}, data=values)
    for item in (zarr.open_array(tmp_path), in_memory, f"memory://{tmp_path.name}/a.zarr"):
        np.testing.assert_array_equal(sd.open_image(item), values)


@pytest.mark.parametrize(
    ("path", "array"),
    [
        ("ome_zarr_v05/6001240_labels_v0.5.zarr", "2"),
        ("ome_zarr_v04/2d.zarr", "0"),
        ("ome_zarr_v04/bf2raw.zarr/1", "0"),
    ],
)
def test_files_from_other_software(data, path, array):
    expected = zarr.open_array(data / "formats" / path / array, mode="r")[...]
    np.testing.assert_array_equal(
        sd.open_image(data / "formats" / path).squeeze(), expected.squeeze()
    )


def test_zipped_chunks_under_the_other_separator(tmp_path):
    values, nested = np.arange(24).reshape(4, 6), {"name": "v2", "separator": "/"}
    options = {"chunks": (2, 3), "zarr_format": 2, "chunk_key_encoding": nested}
    zarr.create_array(tmp_path / "a.zarr", data=values, **options)
    metadata = tmp_path / "a.zarr/.zarray"
    metadata.write_text(metadata.read_text().replace('"/"', '"."'))
    path = shutil.make_archive(tmp_path / "a", "zip", tmp_path, "a.zarr")
    np.testing.assert_array_equal(sd.open_image(path), values)
