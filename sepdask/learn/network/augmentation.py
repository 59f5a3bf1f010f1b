"""The normalisation of a network's input, and the variations of it that training sees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

from sepdask.geometry import Region, Shape
from sepdask.kernels.resize import Resize
from sepdask.learn.network.pool import Pool
from sepdask.models.features import Normalisation

# Standard deviations: of the logarithms of gains, and of offsets in normalised units.
_GAIN, _CHANNEL_GAIN, _FADING, _STRIPES, _OFFSET = 0.2, 0.04, 0.1, 0.06, 0.12
_MAX_NOISE = 0.25
_NOISE_CHANCE, _FADING_CHANCE, _STRIPES_CHANCE = 0.4, 0.3, 0.15
_NOISE_BLURS = ((0, 0), (0.7, 0.7), (1.5, 1.5), (0, 4))  # along y and x; the last is scan lines
_NOISE_SLACK = 16
_BLUR_CHANCE, _BLURS, _BEND = 0.5, (-0.15, 0.33), 0.3  # a negative blur sharpens
_HAZE_CHANCE, _MAX_HAZE, _HAZE_BLURS, _HAZE_SLACK = 0.5, 0.5, (4, 10), 64
_KNEE_RANGE = (0.1, 10)
_DECILES_APART = 2.56  # the first and the last, in standard deviations
_ZOOM, _STRETCH, _ZOOM_CHANCE, _MIN_ZOOMED = 0.12, 0.1, 0.7, 16


def robust_normalisation(pool: Pool) -> Normalisation:
    """Put each channel's background at 0, and its spread over all classes near 1.

    It uses quantiles, so that a few very bright objects do not flatten the faint ones.
    """
    anchors = pool.anchors
    weights = anchors.weights / np.bincount(anchors.classes, anchors.weights)[anchors.classes]
    (level,) = _quantiles(pool, [0.5], weights * (anchors.classes == 0))
    low, high = _quantiles(pool, [0.1, 0.9], weights)
    spread = np.where(high > low, (high - low) / _DECILES_APART, anchors.values.std(axis=0))
    return Normalisation(level, 1 / np.where(spread > 1e-7 * np.abs(level) + 1e-30, spread, 1))


def knees(pool: Pool, normalisation: Normalisation) -> tuple[float, ...]:
    """Where each channel's compression sets in: at the spread of its background."""
    anchors = pool.anchors
    weights = anchors.weights * (anchors.classes == 0)
    low, high = _quantiles(pool, [0.1, 0.9], weights)
    spreads = (high - low) / _DECILES_APART * normalisation.scale
    return tuple(np.clip(spreads.astype(float), *_KNEE_RANGE).round(3).tolist())


def hazes(shape: Shape, spacing: Sequence[float], rng: np.random.Generator) -> list[np.ndarray]:
    """Smooth random fields, larger than a patch, from which clouds of stray light are cut."""
    size = (*shape[:-2], *(n + _HAZE_SLACK for n in shape[-2:]))
    steps = np.divide(spacing, min(spacing))
    fields = (
        gaussian_filter(
            rng.standard_normal(size, np.float32),
            blur / steps,
            mode="wrap",
            axes=range(-len(steps), 0),
        )
        for blur in _HAZE_BLURS
    )
    return [field / field.std() for field in fields]


def _quantiles(pool: Pool, shares: list[float], weights: np.ndarray) -> np.ndarray:
    return np.quantile(pool.anchors.values, shares, axis=0, weights=weights, method="inverted_cdf")


@dataclass(frozen=True)
class Augmentation:
    """Varies a normalised patch as another specimen, microscope or depth would.

    y and x are swapped if it ``transposes``, and z with them if it ``turns``. If it ``zooms``,
    patches are also stretched a little. If it ``distorts``, their sharpness and tone vary.
    Clouds of stray light are cut from the ``hazes``, if there are any.
    """

    transposes: bool
    offsets: np.ndarray  # the spread of each channel's offset
    noises: list[np.ndarray]  # fields (C, *spatial), larger than a patch
    turns: bool = False
    zooms: bool = False
    distorts: bool = False
    hazes: Sequence[np.ndarray] = ()

    @classmethod
    def of(
        cls,
        pool: Pool,
        normalisation: Normalisation,
        shape: Shape,
        *,
        transposes: bool,
        strength: float,
        rng: np.random.Generator,
    ) -> Augmentation:
        """For patches of ``shape``. Offsets vary at least as much as the images' backgrounds do.

        ``strength`` scales the noise and the other offsets.
        """
        anchors = pool.anchors
        examples = np.array([crop.example for crop in pool.crops])[anchors.crops]
        examples, values = examples[anchors.classes == 0], anchors.values[anchors.classes == 0]
        levels = [np.median(values[examples == one], axis=0) for one in np.unique(examples)]
        offsets = np.hypot(np.std(levels, axis=0) * normalisation.scale, strength * _OFFSET)
        size = (len(offsets), *shape[:-2], *(n + _NOISE_SLACK for n in shape[-2:]))
        white = rng.standard_normal(size, np.float32)
        noises = [gaussian_filter(white, blur, axes=(-2, -1)) for blur in _NOISE_BLURS]
        is_square = shape[-1] == shape[-2]
        return cls(transposes and is_square, offsets, [n / n.std() * strength for n in noises])

    def reshaped(
        self, cut: Callable[[Shape], list[np.ndarray]], shape: Shape, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """A patch and its targets of ``shape``, from what ``cut`` gives for another shape."""
        axes, size = np.arange(-len(shape), 0), np.array(shape)
        order = np.roll(axes, rng.integers(len(axes))) if self.turns else axes
        if self.zooms and rng.random() < _ZOOM_CHANCE:
            steps = np.exp(rng.normal(rng.normal(0, _ZOOM), _STRETCH, len(shape)))
            size = np.where(size < _MIN_ZOOMED, size, np.rint(steps * size).astype(int))
        image, *targets = (np.moveaxis(a, axes, order) for a in cut(tuple(size[order].tolist())))
        if (size != shape).any():
            resize = Resize.of(image.shape[1:], (size / shape).tolist())
            image = resize.interpolate(image, Region.whole(shape))
            for axis, (n, m) in enumerate(zip(shape, size, strict=True)):
                targets = [a.take((2 * np.arange(n) + 1) * m // (2 * n), axis) for a in targets]
        return [np.ascontiguousarray(image), *targets]

    def mirrored(self, arrays: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
        """Views of a patch (C, *spatial) and its targets, mirrored and transposed at random."""
        signs = rng.choice([-1, 1], arrays[0].ndim - 1)
        mirrored = tuple((np.flatnonzero(signs < 0) - len(signs)).tolist())
        views = [np.flip(array, mirrored) for array in arrays]
        if self.transposes and rng.random() < 0.5:
            return [view.swapaxes(-1, -2) for view in views]
        return views

    def vary(self, image: np.ndarray, rng: np.random.Generator) -> None:
        """Change the gain, offset and noise of ``image`` (C, *spatial), in place."""

        def along(axis: int, values: np.ndarray) -> np.ndarray:
            return values.astype(np.float32).reshape(-1, *[1] * (image.ndim - 1 - axis))

        # Often weak, so that classes which differ only in brightness can still be told apart.
        strength, rows = 1.7 * rng.random(), image.ndim - 2
        logs = along(0, rng.normal(rng.normal(0, _GAIN), _CHANNEL_GAIN, len(image)))
        if rng.random() < _FADING_CHANCE:
            logs = logs + along(1, rng.normal(0, _FADING) * np.linspace(-1, 1, image.shape[1]))
        if rng.random() < _STRIPES_CHANCE:
            stripes = np.repeat(rng.normal(0, _STRIPES, image.shape[rows]), rng.integers(1, 5))
            logs = logs + along(rows, stripes[: image.shape[rows]])
        if self.hazes and rng.random() < _HAZE_CHANCE:
            haze = self.hazes[int(rng.integers(len(self.hazes)))]
            start = rng.integers(np.subtract(haze.shape, image.shape[1:]) + 1).tolist()
            cloud = haze[Region.whole(image.shape[1:]).shifted(start).slices]
            level, steepness = rng.uniform(-0.5, 1), rng.uniform(0.3, 3)
            image += ((cloud - level) * steepness).clip(0, 1) * np.float32(_MAX_HAZE * rng.random())
        if self.distorts:
            if rng.random() < _BLUR_CHANCE:
                _blur(image, rng)
            size, bend = np.abs(image), np.float32(np.exp(strength * rng.normal(0, _BEND)))
            image *= (size + bend) / (size * bend + 1)  # which keeps 0 and 1
        image *= np.exp(strength * logs)
        image += along(0, strength * rng.normal(0, self.offsets))
        if rng.random() < _NOISE_CHANCE:
            noise = self.noises[rng.integers(len(self.noises))]
            part = Region.whole(image.shape[-2:]).shifted(
                rng.integers(_NOISE_SLACK, size=2).tolist()
            )
            image += (
                np.float32(_MAX_NOISE * rng.random() ** 2)
                * noise[..., part.slices[0], part.slices[1]]
            )


def _blur(image: np.ndarray, rng: np.random.Generator) -> None:
    """One step of diffusion in place: in the plane, and half the time in depth too."""
    amount = np.float32(rng.uniform(*_BLURS))
    for axis in range(1, image.ndim):
        if axis >= image.ndim - 2 or rng.random() < 0.5:
            along = np.moveaxis(image, axis, 0)
            flow = np.diff(along, axis=0) * amount
            along[:-1] += flow
            along[1:] -= flow
