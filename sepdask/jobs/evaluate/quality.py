"""How close an image is to a clean one."""

import math
from numbers import Real
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.overlap import real_array

_WINDOW_SIGMA, _WINDOW = 1.5, 11


def psnr(image: Any, truth: Any, *, data_range: float | None = None, mask: Any = None) -> float:
    """The peak signal-to-noise ratio of ``image`` in decibels, where ``mask`` is not 0.

    ``data_range`` is the peak: by default 255 for a uint8 ``truth``, and otherwise its maximum
    less its minimum. The arrays are read into memory.
    """
    values, clean, inside, peak = _compared(image, truth, data_range, mask)
    error = np.square(values - clean)[inside].mean()
    return 10 * math.log10(peak**2 / error) if error else math.inf


def ssim(image: Any, truth: Any, *, data_range: float | None = None, mask: Any = None) -> float:
    """The mean structural similarity of a 2D or 3D ``image``, with Wang et al.'s settings.

    Its Gaussian window has a sigma of 1.5, and voxels within 5 of an edge are left out.
    ``data_range`` and ``mask`` are as for `psnr`.
    """
    from skimage.metrics import structural_similarity

    values, clean, inside, peak = _compared(image, truth, data_range, mask)
    if values.ndim not in (2, 3) or min(values.shape) < _WINDOW:
        raise InputError(
            f"The image has shape {values.shape}, but SSIM needs 2 or 3 axes of at least "
            f"{_WINDOW}. Score each channel, frame or plane by itself."
        )
    _, local = structural_similarity(
        values,
        clean,
        data_range=peak,
        gaussian_weights=True,
        sigma=_WINDOW_SIGMA,
        use_sample_covariance=False,
        full=True,
    )
    interior = (slice(_WINDOW // 2, -(_WINDOW // 2)),) * values.ndim
    scores = local[interior][inside[interior]]
    if not scores.size or not np.isfinite(scores).all():
        raise InputError(
            f"The mask must keep voxels more than {_WINDOW // 2} from the edge, and none that "
            "near to NaN or infinity."
        )
    return float(scores.mean())


def _compared(
    image: Any, truth: Any, data_range: float | None, mask: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    values, clean = (np.asarray(real_array(array)) for array in (image, truth))
    inside = np.ones(clean.shape, bool) if mask is None else np.asarray(real_array(mask)) != 0
    for name, array in (("image", values), ("mask", inside)):
        if array.shape != clean.shape:
            raise InputError(f"The {name} has shape {array.shape}, but the truth {clean.shape}.")
    if not inside.any():
        raise InputError("There is nothing to compare: the image or the mask is empty.")
    for name, array in (("image", values), ("truth", clean)):
        if (wrong := inside & ~np.isfinite(array)).any():
            place = tuple(np.argwhere(wrong)[0].tolist())
            raise InputError(f"There is NaN or infinity in the {name} at {place}. Mask it.")
    is_bytes = clean.dtype == np.uint8
    values, clean = (np.where(np.isfinite(a), a, np.nan).astype(float) for a in (values, clean))
    if data_range is None:
        data_range = 255.0 if is_bytes else float(np.nanmax(clean) - np.nanmin(clean))
    if not isinstance(data_range, Real) or not 0 < data_range < math.inf:
        raise InputError(f"The data_range is {data_range!r}, but must be above 0. Give one.")
    return values, clean, inside, float(data_range)
