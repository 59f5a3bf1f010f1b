import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import OME_04


def write(path, array, values):
    """``values`` is (T, C, *space)."""
    folder = OutputFolder.at(path)
    for key, document in array.documents().items():
        folder.write_json(key, document)
    for number in range(len(array.shards)):
        frame, region = array.shards.locate(number)
        if pieces := array.encode(number, values[frame, :, *region.slices]):
            folder.write(array.key(number), pieces)
    return zarr.open_array(path / "0", mode="r")


@given(
    axes=st.sampled_from(["yx", "zyx", "cyx", "tyx", "tczyx"]),
    dtype=st.sampled_from(["uint8", "uint16", "uint32", "float32"]),
    lengths=st.lists(
        st.tuples(st.integers(1, 9), st.integers(2, 5), st.integers(1, 3)), min_size=3, max_size=3
    ),
    density=st.sampled_from([0, 0.02, 1]),
    sharded=st.booleans(),
)
def test_zarr_reads_what_was_encoded(tmp_path_factory, axes, dtype, lengths, density, sharded):
    shape, chunk, counts = zip(*lengths[: 2 + ("z" in axes)], strict=True)
    layout = ShardLayout(chunk, tuple(c * n for c, n in zip(chunk, counts, strict=True)))
    layout = layout if sharded else ShardLayout(chunk, chunk, OME_04)
    frames, channels = 1 + ("t" in axes), 1 + 2 * ("c" in axes)
    random = np.random.default_rng(0)
    values = random.uniform(1, 255, (frames, channels, *shape)).astype(dtype)
    values[random.random(values.shape) >= density] = 0
    array = OutputArray("0", np.dtype(dtype), axes, frames, channels, shape, layout)
    stored = write(tmp_path_factory.mktemp("array"), array, values)
    assert (stored.dtype, stored.ndim) == (dtype, len(axes))
    np.testing.assert_array_equal(stored[...].reshape(values.shape), values)


ARRAY = OutputArray("0", np.dtype("uint8"), "yx", 1, 1, (32, 32), ShardLayout((16, 16), (32, 32)))


@pytest.mark.parametrize("place", [40, -10], ids=["chunk", "index"])
def test_zarr_notices_a_flipped_bit(tmp_path, place):
    values = np.random.default_rng(0).integers(0, 256, (1, 1, 32, 32), np.uint8)
    stored = write(tmp_path, ARRAY, values)
    shard = tmp_path / ARRAY.key(0)
    damaged = bytearray(shard.read_bytes())
    damaged[place] ^= 1
    shard.write_bytes(damaged)
    with pytest.raises(ValueError, match="checksum"):
        stored[:16, :16]


def test_values_are_never_cast_or_cropped():
    for values in (np.ones((1, 32, 32), np.uint16), np.ones((1, 33, 32), np.uint8)):
        with pytest.raises(ValueError, match="but got"):
            ARRAY.encode(0, values)
