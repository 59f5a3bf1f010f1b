"""The resolution at which a network is trained, from the size of the labelled objects."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sepdask.learn.sampling.labels import LabelBlock
from sepdask.learn.sampling.readers import BlockReader
from sepdask.learn.sampling.sampler import Sampler

_LARGEST_CHORD = 64  # voxels; the coarsest scale sees no further
_MAX_OCTAVES, _MIN_LENGTH = 5, 16
_WINDOWS, _MAX_BLOCKS = 600, 16  # windows of each class, and the blocks that they come from
_MIN_WINDOW, _WINDOW_CELLS = 16, 4
_MAX_ACCURACY_LOST = 0.05


def downsampling_for(sampler: Sampler, spacing: Sequence[float]) -> tuple[float, ...] | None:
    """Factors for the network's axes that bring huge objects within its reach, or None.

    The thinnest class decides, even if that is the background, so that none is averaged away.
    Nor is a fine texture that tells the classes apart.
    """
    if sampler.has_strokes():  # which say nothing of the objects' size
        return None
    voxels, edges = np.sum(sampler.map("Measuring the labels", _edges, sampler.reader), axis=0)
    chord = (4 * voxels / np.maximum(edges, 1)).min()
    shapes = [e.image.spatial_shape[-len(spacing) :] for e in sampler.reader.labelling.examples]
    allowed = np.floor(np.log2(np.max(shapes, axis=0) / _MIN_LENGTH)).clip(0, _MAX_OCTAVES)
    octaves = int(min(math.ceil(math.log2(chord / _LARGEST_CHORD)), *allowed[-2:]))
    if octaves < 1 or not (octaves := _dispensable_octaves(sampler, octaves)):
        return None
    # An axis whose voxels are longer is downsampled less.
    wanted = octaves + np.rint(np.log2(min(spacing[-2:]) / np.array(spacing)))
    return tuple((2 ** wanted.clip(0, allowed)).tolist())


def _dispensable_octaves(sampler: Sampler, most: int) -> int:
    """How many of the finest octaves a linear classifier of textures can do without."""
    from sklearn.linear_model import LogisticRegression

    rng, places = np.random.default_rng(0), list(sampler.chances)
    order = dict.fromkeys([*sampler.counts.argmax(axis=0), *rng.permutation(len(places))])
    places = [places[i] for i in order][: max(_MAX_BLOCKS, len(sampler.classes))]
    shared = sampler.reader, most, -(-_WINDOWS // len(places))
    found = sampler.map("Measuring textures", _textures, *shared, places=places)
    textures, classes = map(np.concatenate, zip(*found, strict=True))
    textures = (textures - textures.mean(axis=0)) / (
        textures.std(axis=0) + 1e-9 * textures.std() + 1e-30
    )
    weights, scores = 1 / np.bincount(classes)[classes], []
    for octaves in range(most + 1):
        kept = textures[:, octaves:].reshape(len(classes), -1)
        fitted = LogisticRegression(class_weight="balanced", max_iter=1000)
        scores.append(fitted.fit(kept, classes).score(kept, classes, weights))
    return max(n for n, score in enumerate(scores) if score >= scores[0] - _MAX_ACCURACY_LOST)


def _textures(
    place: LabelBlock, reader: BlockReader, octaves: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The classes of random voxels, and (voxels, octaves + 1, features) of windows around them."""
    targets, rng = reader.targets(place), np.random.default_rng([place.example, place.number])
    side = max(_WINDOW_CELLS * 2**octaves, _MIN_WINDOW)
    members = (np.flatnonzero(targets == k) for k in range(len(reader.classes)))
    drawn = np.concatenate([rng.choice(own, count) for own in members if len(own)])
    *planes, ys, xs = np.unravel_index(drawn, targets.shape)
    ys, xs = (
        (at[:, None] + np.arange(side) - side // 2).clip(0, n - 1)
        for at, n in zip((ys, xs), targets.shape[-2:], strict=True)
    )
    block = reader.labelling.region(place)
    with reader.around(place, block.relative_to(block), (0,) * targets.ndim) as (data, _):
        index = (*(z[:, None, None] for z in planes), ys[:, :, None], xs[:, None])
        windows = np.stack([channel[index] for channel in data])
    windows, features = np.nan_to_num(windows.astype(float), posinf=0, neginf=0), []
    for _ in range(octaves + 1):
        roughness = [np.abs(np.diff(windows, axis=axis)).mean(axis=(2, 3)) for axis in (2, 3)]
        features.append(np.concatenate([windows.mean(axis=(2, 3)), *np.sqrt(roughness)]).T)
        side //= 2
        windows = windows.reshape(*windows.shape[:2], side, 2, side, 2).mean(axis=(3, 5))
    return np.stack(features, axis=1), targets.ravel()[drawn]


def _edges(place: LabelBlock, reader: BlockReader) -> np.ndarray:
    """Each class's voxels in a block, and its edges along y and x."""
    targets, count = reader.targets(place), len(reader.classes)
    sides = []
    for rows in (targets, targets.swapaxes(-1, -2)):
        differs = rows[..., 1:] != rows[..., :-1]
        sides += [rows[..., 1:][differs], rows[..., :-1][differs]]
    found = (targets.ravel(), np.concatenate(sides))
    return np.array([np.bincount(values + 1, minlength=count + 1)[1:] for values in found])
