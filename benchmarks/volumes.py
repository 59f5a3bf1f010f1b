"""The synthetic input and the model that the out-of-core benchmarks share."""

from pathlib import Path

import numpy as np
import zarr

import sepdask as sd
from benchmarks.common import random_model
from sepdask.geometry import Grid
from sepdask.jobs.demo.phantom import vessel_phantom

CHUNK = (64, 64, 64)
LZ4 = zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
ZSTD = zarr.codecs.BloscCodec(cname="zstd", clevel=5, shuffle="shuffle")
_SHARD = (128, 256, 256)
_DARKEST, _RANGE = 1000, 2048
_MEAN, _SIGMA = _DARKEST + _RANGE / 2, _RANGE / 12**0.5
SHARDED = {"chunks": CHUNK, "shards": _SHARD}
LAYOUTS = {
    "64³ sharded": SHARDED,
    "256³ plain": {"chunks": (256, 256, 256)},
    "1×1024×1024 planes": {"chunks": (1, 1024, 1024)},
}


def logistic_model() -> sd.Model:
    """Sixteen random filters of 13³, scaled to the noise."""
    return random_model((13, 13, 13), 16, offset=_MEAN, scale=1 / _SIGMA)


def vessels(shape: tuple[int, int, int], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The demo's phantom with the noisy volume's mean and spread, and its mask."""
    image, mask = vessel_phantom(shape, seed=seed)
    scaled = (image - image.mean()) / image.std() * _SIGMA + _MEAN
    return scaled.clip(0).astype(np.uint16), mask


def write_noisy_volume(path: Path, shape: tuple[int, int, int], layout: dict = SHARDED) -> None:
    """Eleven bits of noise in every uint16 voxel, so that nothing can be skipped."""
    array = zarr.create_array(path, shape=shape, dtype="uint16", **{"compressors": LZ4, **layout})
    random = np.random.default_rng(0)
    for region in Grid(shape, tuple(map(max, array.shards or array.chunks, (16, 1, 1)))):
        array[region.slices] = random.integers(_DARKEST, _DARKEST + _RANGE, region.shape, np.uint16)
