"""Comparisons for a model that records only quantiles, pooled over its training images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sepdask.models.intensity.matching import Comparison
from sepdask.models.intensity.profiles import ChannelSample, Profile

# Where `Model.intensities` are taken. Part of the file format, so never changed.
INTENSITY_QUANTILES = (0.001, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 0.999)
_MAX_SHAPE_ERROR = 0.15  # in units of the background's spread
_MAX_SPREAD_ERROR = 0.1


def compare_quantiles(
    sample: ChannelSample, quantiles: Sequence[float], mean: float, spread: float
) -> Comparison:
    """``mean`` and ``spread`` are the model's normalisation, which counts every class equally.

    The pool is trusted to stand for each training image only if its background is distributed
    as this image's is. Otherwise those images may have differed, and only gross changes count.
    """
    polarity = 1 if mean >= quantiles[4] else -1
    local = sample.profile(polarity)
    then, now = np.array(quantiles)[::polarity], sample.quantiles(INTENSITY_QUANTILES)[::polarity]
    is_whole = all(value == round(value) for value in quantiles[1:-1])
    trained, found = _profile(then, float(is_whole)), _profile(now, local.step)
    has_tail = abs(trained.skew) > 0.6
    peak = sample.quantiles([0.5 + 0.499 * polarity], objects=polarity) if local.contrast else None
    found = replace(
        found,
        low=min(found.level, local.low),
        high=max(found.level, local.high),
        contrast=0.0 if peak is None else _contrast(peak[0], found),
        skew=local.skew * (found.skew * local.skew > 0),
    )
    trained = replace(
        trained,
        contrast=max(trained.contrast, _contrast(mean + polarity * spread, trained)),
        skew=0.5 * polarity * (trained.skew * polarity > 0.1),
    )
    if trained.noise and found.noise:
        errors = (then - trained.level) / trained.noise - (now - found.level) / found.noise
        rounding = (trained.step / trained.noise + found.step / found.noise) / 2
        # Where the background's spread is not noise, the objects' side must agree too.
        stop = 5 if local.noise > 0.6 * found.noise else 8
        if np.abs(errors[1:stop]).max() < _MAX_SHAPE_ERROR + min(rounding, _MAX_SHAPE_ERROR):
            if abs(found.noise / trained.noise - 1) < _MAX_SPREAD_ERROR:  # so no mere part of it
                found = replace(found, low=found.level, high=found.level)
            return Comparison(found, [trained])
    # Where objects make a long tail, no background reaches into it.
    low, high = sorted([then[0], then[6 if has_tail else 7]])
    # An image may be cleaner than the pool that it is part of, but hardly noisier.
    is_noisier = local.noise > 1.5 * trained.noise
    pooled = replace(trained, low=low, high=high, noise=trained.noise * is_noisier)
    return Comparison(found, [pooled], is_pooled=True)


def _contrast(peak: float, profile: Profile) -> float:
    """An extreme quantile's height, less what noise adds to it."""
    height = abs(peak - profile.level)
    return max(height - 2 * profile.noise, height / 4)


def _profile(quantiles: np.ndarray, step: float) -> Profile:
    """From INTENSITY_QUANTILES in order from the background's side, which is taken as normal."""
    floor, first, _, quartile, median, *_, peak = quantiles.tolist()
    sigma = (quartile - first) / 1.652
    level, span = quartile + 0.674 * sigma, abs(peak - floor)
    profile = Profile(
        level=level,
        low=level,
        high=level,
        floor=floor,
        noise=abs(sigma) if abs(sigma) > 1.5 * step else 0.0,
        contrast=0.0,
        step=step,
        skew=(peak + floor - 2 * median) / span if span else 0.0,
    )
    return replace(profile, contrast=_contrast(peak, profile))
