"""The presets, and how a network, its patches and its training follow from the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Shape, round_up
from sepdask.kernels.network.architecture import Architecture, StageShape

_ALIKE = 1.5  # axes are pooled together while their spacings are within this factor
_TOO_COARSE = 3.0  # and an axis is not filtered while it is this much coarser than the finest
_MIN_SCALES, _USUAL_SCALES = 3, 4
_SMALL_OBJECT, _LARGE_OBJECT = 2.0, 40.0  # mean chords, in voxels
_MIN_CELLS = 2  # of the coarsest scale, along an axis that is pooled
_MIN_PATCH_SIDE = 8
_PATCH_DEPTH = 0.6  # as a share of its width, in the coarsest cells
_MIN_STEPS, _USUAL_STEPS = 120, 2000


@dataclass(frozen=True)
class Preset:
    """The sizes of a network and of its training. Tuples have an entry for each scale.

    ``encoder`` and ``decoder`` count residual stages; the coarsest scale has ``bottom`` of them.
    A step is taken on patches of about ``patch_voxels``, with ``step_voxels`` in all. Training
    takes ``steps_per_root`` times the square root of the labelled voxels, up to ``max_steps``.
    """

    n_filters: int
    bank_size: int
    widths: tuple[int, ...]
    encoder: tuple[int, ...]
    decoder: tuple[int, ...]
    bottom: int
    patch_voxels: int
    step_voxels: int
    learning_rate: float
    steps_per_root: float
    max_steps: int

    def architecture(
        self,
        first: tuple[int, int, Shape],
        n_outputs: int,
        spacing: Sequence[float],
        extent: Shape,
        object_size: float | None,
    ) -> Architecture:
        """A network for images of up to ``extent``, whose bank is ``first``: (channels, filters
        for each, size). ``object_size`` is the objects' mean chord in voxels, if it is known."""
        pooling = _pooling(spacing, extent, min(_n_scales(object_size), len(self.widths)))
        ones, lengths = (1,) * len(extent), np.array(spacing, float)
        down: list[StageShape] = []
        up: list[StageShape] = []
        for scale, factors in enumerate([*pooling, None]):
            width, is_fine = self.widths[scale], lengths < _TOO_COARSE * lengths.min()
            taps = tuple(np.where(is_fine & np.greater(extent, 1), 3, 1).tolist())
            residual = StageShape(width, taps, ones, True, scale)
            down.append(StageShape(width, ones if scale else first[2], ones, False, scale))
            down += [residual] * (self.encoder[scale] if factors else self.bottom)
            last = StageShape((n_outputs, *self.widths)[scale], ones, ones, False, scale)
            up = [residual] * (self.decoder[scale] if factors else 0) + [last, *up]
            lengths *= factors or 1
        return Architecture(*first[:2], (*down, *up), tuple(pooling))

    def patches(self, network: Architecture, extent: Shape, n_labelled: float) -> tuple[Shape, int]:
        """The shape of a patch, and the number of them in a step.

        A patch has about as many of the coarsest cells along each axis, if ``extent`` allows.
        """
        cell = network.cell(len(network.pooling))
        voxels = self.patch_voxels * 2 ** max(len(network.pooling) + 1 - _USUAL_SCALES, 0)
        shape = [round_up(min(_MIN_PATCH_SIDE, n), c) for n, c in zip(extent, cell, strict=True)]
        while math.prod(shape) < voxels:
            # y and x grow together, so that a patch can be transposed.
            plane = [axis for axis in (-2, -1) if shape[axis] < extent[axis]]
            can_deepen = len(shape) == 3 and shape[0] < extent[0]
            is_flat = shape[0] / cell[0] < _PATCH_DEPTH * max(shape[-2:]) / max(cell[-2:])
            if not (axes := [0] if can_deepen and (is_flat or not plane) else plane):
                break
            for axis in axes:
                shape[axis] += cell[axis]
        count = min(self.step_voxels, n_labelled) / max(math.prod(shape), self.patch_voxels)
        return tuple(shape), max(round(count), 1)

    def steps(self, n_labelled: float) -> int:
        steps = self.steps_per_root * math.sqrt(n_labelled)
        return int(np.clip(steps, _MIN_STEPS, self.max_steps))

    def rate_for(self, steps: int) -> float:
        """The peak learning rate: shorter training needs longer strides."""
        return self.learning_rate * float(np.clip((_USUAL_STEPS / steps) ** 0.4, 0.75, 3))


PRESETS = {
    ("multiscale", 2): Preset(
        n_filters=8,
        bank_size=7,
        widths=(16, 32, 48, 64, 64, 64),
        encoder=(1, 1, 1, 1, 1),
        decoder=(2, 1, 1, 1, 1),
        bottom=2,
        patch_voxels=64**2,
        step_voxels=3 * 64**2,
        learning_rate=8e-3,
        steps_per_root=3,
        max_steps=6_000,
    ),
    ("multiscale", 3): Preset(
        n_filters=8,
        bank_size=3,
        widths=(8, 16, 48, 64, 64),
        encoder=(0, 0, 2, 2),
        decoder=(1, 1, 1, 1),
        bottom=2,
        patch_voxels=32 * 48 * 48,
        step_voxels=32 * 48 * 48,
        learning_rate=6e-3,
        steps_per_root=1.3,
        max_steps=6_000,
    ),
    ("deep", 2): Preset(
        n_filters=16,
        bank_size=9,
        widths=(32, 48, 64, 96, 96, 96),
        encoder=(3, 2, 2, 2, 2),
        decoder=(3, 2, 1, 1, 1),
        bottom=2,
        patch_voxels=64**2,
        step_voxels=4 * 64**2,
        learning_rate=6e-3,
        steps_per_root=10,
        max_steps=24_000,
    ),
    ("deep", 3): Preset(
        n_filters=16,
        bank_size=5,
        widths=(16, 32, 64, 96, 96),
        encoder=(1, 2, 2, 2),
        decoder=(2, 2, 1, 1),
        bottom=2,
        patch_voxels=32 * 48 * 48,
        step_voxels=32 * 48 * 48,
        learning_rate=4e-3,
        steps_per_root=6,
        max_steps=16_000,
    ),
}


def _n_scales(object_size: float | None) -> int:
    """One more scale for each doubling of large objects, and one less for specks."""
    if object_size is None:
        return _USUAL_SCALES
    if object_size < _SMALL_OBJECT:
        return _MIN_SCALES
    return _USUAL_SCALES + max(math.ceil(math.log2(object_size / _LARGE_OBJECT)), 0)


def _pooling(spacing: Sequence[float], extent: Shape, n_scales: int) -> list[Shape]:
    """Halve only the finer axes until voxels are about isotropic, and no axis that is too short."""
    cell = np.ones(len(extent), int)
    pooling: list[Shape] = []
    for _ in range(n_scales - 1):
        lengths = np.where(2 * _MIN_CELLS * cell <= extent, spacing * cell, np.inf)
        if pooling and np.isinf(lengths).all():
            break
        factors = np.where(lengths < _ALIKE * lengths.min(), 2, 1)
        pooling.append(tuple(factors.tolist()))
        cell *= factors
    return pooling
