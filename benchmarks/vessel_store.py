"""A volume of sparse, noisy vessels whose opposite faces join, and models trained on its kind."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import zarr
from scipy.ndimage import gaussian_filter

import sepdask as sd
from benchmarks.phantoms import tube
from benchmarks.volumes import CHUNK, LZ4
from sepdask.geometry import Grid

PATTERN = (256, 256, 256)
"""The vessels repeat after this, but the noise does not. It is the store's shard too."""

_PITCH = 64
_OFFSET, _PHOTONS, _SHADING, _CONTRAST = 100, 300, 0.02, 0.4
_GAUSSIANS = np.exp(-0.5 * (np.arange(-2, 3) / [[0.8], [2.0]]) ** 2)
MODELS = {
    "default": {},
    "mlp": {"classifier": "mlp"},
    "logistic": {"classifier": "logistic"},
    "small": {"classifier": "logistic", "bank": sd.SeparableBank([_GAUSSIANS] * 3)},
}


@cache
def vessel_mask(seed: int = 0) -> np.ndarray:
    """Tubes of radius 1.5 to 8 between the points of a shaken grid, which wraps around."""
    rng, mask = np.random.default_rng(seed), np.zeros(PATTERN, bool)
    counts = np.array(PATTERN) // _PITCH
    shakes = rng.uniform(0.1, 0.9, (*counts, 3))
    for index in np.ndindex(*counts):
        for other in index + np.eye(3, dtype=int):
            if rng.random() < 0.55:
                radius = min(1.5 + rng.exponential(1.2), 8)
                ends = _PITCH * np.array([index + shakes[index], other + shakes[*other % counts]])
                low = np.floor(ends.min(axis=0) - radius).astype(int)
                high = (ends.max(axis=0) + radius + 2).astype(int)
                inside = np.argwhere(tube(high - low, *(ends - low), radius))
                mask[*((inside + low) % PATTERN).T] = True
    return mask


@cache
def _photons(seed: int) -> np.ndarray:
    """The mean count: blurred vessels over a background that varies slowly."""
    signal = gaussian_filter(vessel_mask(seed).astype(np.float32), (1.4, 0.8, 0.8), mode="wrap")
    z, y, x = (np.sin(2 * np.pi * i / i.size).astype("f4") for i in np.ix_(*map(range, PATTERN)))
    return _PHOTONS * (1 + _SHADING * (z + y + x)) * (1 + _CONTRAST * signal)


def noisy_patterns(seed: int = 0):
    """Yield the pattern as uint16 again and again, each time with other shot noise."""
    rng, photons = np.random.default_rng(seed), _photons(seed)
    pool = rng.standard_normal(2 * photons.size, np.float32)
    mean, sigma, values = photons + _OFFSET, np.sqrt(photons), np.empty_like(photons)
    while True:
        noise = pool[(at := rng.integers(photons.size)) : at + photons.size].reshape(PATTERN)
        yield np.add(np.multiply(noise, sigma, values), mean, values).astype(np.uint16)


def cached_volume(folder: Path, size: int = 1024) -> Path:
    """Return a zarr of ``size``³ in ``folder``, which is written the first time."""
    if not (path := folder / f"vessels{size}.zarr").exists():
        layout = {"chunks": CHUNK, "shards": PATTERN, "compressors": LZ4, "overwrite": True}
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        array = zarr.create_array(draft, shape=(size,) * 3, dtype="uint16", **layout)
        for region, values in zip(Grid(array.shape, PATTERN), noisy_patterns(), strict=False):
            array[region.slices] = values
        draft.rename(path)
    return path


def training_pair(shape=(128, 256, 256)) -> tuple[np.ndarray, np.ndarray]:
    """An image and its mask, with other vessels than the volume's."""
    part = tuple(map(slice, shape))
    return next(noisy_patterns(seed=1))[part], vessel_mask(seed=1)[part]


def cached_model(folder: Path, name: str, **options) -> Path:
    """Return the file NAME.model in ``folder``, which is trained the first time."""
    if not (path := folder / f"{name}.model").exists():
        folder.mkdir(parents=True, exist_ok=True)
        sd.train(*training_pair(), out=path, **MODELS[name] | options)
    return path


def link_repeats(volume: Path, path: Path, shape: tuple[int, int, int]) -> None:
    """Make a zarr of ``shape`` that repeats ``volume``, with hard links to its shards."""
    metadata = json.loads((volume / "zarr.json").read_text())
    period = Grid(metadata["shape"], PATTERN).counts
    for index in np.ndindex(Grid(shape, PATTERN).counts):
        if not (link := path.joinpath("c", *map(str, index))).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(volume.joinpath("c", *map(str, np.mod(index, period))))
    (path / "zarr.json").write_text(json.dumps(metadata | {"shape": shape}))
