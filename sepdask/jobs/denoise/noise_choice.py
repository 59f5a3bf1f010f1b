"""Chooses a channel's noise model, and refuses settings under which denoising would go wrong."""

import warnings

import numpy as np

from sepdask.errors import InputError, SepdaskWarning
from sepdask.geometry import Grid
from sepdask.io.image.image import Image, read_mask
from sepdask.learn.noise import BOXES, TRIES, NoiseSample
from sepdask.models.denoising.denoiser import check_range
from sepdask.models.denoising.noise import GaussianNoise, Noise, PhotonNoise

_MIN_SQUARES = 16
_MIN_LEVELS = 32  # of the result's type, that the image must span unless noise hides the rounding
_FEW_COUNTS, _TOO_FEW_COUNTS = 16, 2


def choose_noise(
    source: Image, mask: Image | None, channel: int, kind: str, sample: NoiseSample
) -> Noise:
    """Estimate noise of this ``kind``: "auto", "gaussian" or "poisson"."""
    where = f"channel {channel} of {source.name}"
    give = "gain and offset" if kind == "poisson" else "sigma"
    if not sample.varies and _is_blank(source, mask, channel):
        _warn(f"No noise was found in {where}, which is constant, so it is left as it is.")
        return GaussianNoise(0.0)
    found = sample.best_model()
    if found == GaussianNoise(0):
        reason = "is clipped, masked or smooth" if sample.varies else "is constant"
        raise InputError(
            f"The noise in {where} cannot be estimated, as all that was sampled {reason}. Give "
            f"{give}, or a mask of the specimen. If the image was enlarged or "
            "filtered, denoise the original. A sigma of 0 leaves a channel as it is."
        )
    if sample.is_correlated:
        _warn(
            f"The noise in {where} is correlated between neighbours, as after interpolation, so "
            f"its estimate is rough. Check the result, and give {give} to remove more or less."
        )
    if kind == "gaussian" and isinstance(found, PhotonNoise):
        plain, bright = sample.sigma(), found.sigma_at(sample.level_range()[1])
        if bright > 2.5 * plain:
            _warn(
                f"The noise in {where} is about {plain:.3g} where it is plain but {bright:.3g} "
                "where it is bright, so bright parts will hardly change. Leave noise out, or say "
                "noise='poisson' (--noise poisson)."
            )
        return GaussianNoise(plain)
    if kind == "poisson" and isinstance(found, GaussianNoise):
        _warn(
            f"The noise in {where} does not clearly grow with brightness, so it is taken as "
            f"Gaussian, with sigma {found.sigma}. Give gain and offset if you know them."
        )
    return found


def check_offset(noise: Noise, sample: NoiseSample, where: str) -> None:
    """Refuse a given offset that lies above much of the image, which would not be denoised."""
    if not isinstance(noise, PhotonNoise) or len(sample.means) < _MIN_SQUARES:
        return
    if np.isnan(noise.stabilise(sample.means - 1.5 * np.sqrt(sample.noise))).mean() > 0.1:
        raise InputError(
            f"Many values in {where} lie far below the offset, {noise.offset:.6g}, which must be "
            "the dark level less (read noise)² / gain. Give a lower one, or leave out gain and "
            "offset to have them estimated."
        )


def check_dtype(
    dtype: np.dtype | None, source: Image, noise: Noise, sample: NoiseSample, where: str
) -> None:
    """Refuse a result type that would clip the image or round it away. None is the image's type."""
    if not len(sample.means):
        return
    darkest, brightest = sample.level_range()
    if dtype is not None and not np.can_cast(source.dtype, dtype):
        check_range(sample.means, dtype, noise, sigmas=1, name=where)
        step = 1 if dtype.kind != "f" else np.spacing(dtype.type(max(-darkest, brightest)))
        if 0 < 2 * noise.sigma_at(brightest) < step > (brightest - darkest) / _MIN_LEVELS:
            raise InputError(
                f"dtype is {dtype.name}, whose steps of {step:g} would round away {where}, with "
                f"values from {darkest:.6g} to {brightest:.6g}. Values are never rescaled. Leave "
                "dtype out, or rescale the image first."
            )
    elif dtype is None and source.dtype.kind != "f" and isinstance(noise, PhotonNoise):
        loss = f"The counts in {where} are so low that rounding to whole numbers will lose signal. "
        loss += "Say dtype='float32' (--dtype float32)"
        # Squares differ by an eighth of a sigma through noise alone.
        has_signal = sample.means.std() > noise.sigma_at(sample.means.mean()) / 4
        if has_signal and brightest - darkest < _TOO_FEW_COUNTS:
            raise InputError(f"{loss}, or dtype='{source.dtype.name}' to round all the same.")
        if noise.sigma_at(darkest) < 1 and brightest - darkest < _FEW_COUNTS:
            _warn(f"{loss}.")


def _is_blank(source: Image, mask: Image | None, channel: int) -> bool:
    """Whether a sample that found only constant boxes saw the whole image."""
    grid = Grid(source.spatial_shape, BOXES[len(source.spatial_shape)])
    if source.n_frames * len(grid) > TRIES:
        return False
    # Sampling skips boxes that cannot be read. Here they must raise.
    for frame, number in np.ndindex(source.n_frames, len(grid)):
        if read_mask(mask, grid[number], frame).any():
            source.read(grid[number], channels=[channel], frame=frame)
    return True


def _warn(message: str) -> None:
    warnings.warn(message, SepdaskWarning, stacklevel=4)
