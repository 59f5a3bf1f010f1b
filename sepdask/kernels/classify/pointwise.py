"""What happens to each voxel after the filters.

Only additions, multiplications and divisions are used, each rounded to float32 in a fixed
order. libm's ``exp`` differs between machines, so it is a polynomial here.
"""

import math

import numpy as np
from numpy import float32 as f32

from sepdask.kernels.codegen.jit import helper, kernel

_LN2_HIGH, _LN2_LOW = f32(0.693359375), f32(-2.12194440e-4)  # k * high is exact
_LEAST_NEGLIGIBLE = 1e-30  # `_exp` is clipped, so no probability is much less
_RUN = 64  # logits that are found negligible together
_MARGIN = 0.01  # of a logit, far above the rounding of the logistic function


@helper
def _exp(x: f32) -> f32:
    """``e**x`` to 2 units in the last place, for ``x`` clipped to where nothing is denormal."""
    x = min(max(x, f32(-80)), f32(80))
    k = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    series = f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040))
    series = f32(1) + r * (
        f32(1) + r * (f32(0.5) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * series)))
    )
    return series * np.int32((np.int32(k) + 127) << 23).view(np.float32)


@helper
def _logistic(x: f32) -> f32:
    return f32(1) / (f32(1) + _exp(-x))


@kernel
def to_probabilities(logits: np.ndarray) -> None:
    """In place on (n_logits, n): the logistic function for one row, else softmax."""
    n_logits, n = logits.shape
    if n_logits == 1:
        row = logits[0]
        for i in range(n):
            row[i] = _logistic(row[i])
        return
    top, total = np.empty(n, np.float32), np.zeros(n, np.float32)
    for c in range(n_logits):
        for i in range(n):
            top[i] = max(top[i], logits[c, i]) if c else logits[c, i]
    for c in range(n_logits):
        for i in range(n):
            logits[c, i] = _exp(logits[c, i] - top[i])
            total[i] += logits[c, i]
    for c in range(n_logits):
        for i in range(n):
            logits[c, i] /= total[i]


def to_rough_probabilities(logits: np.ndarray, negligible: float) -> None:
    """As `to_probabilities`, but for one row those below ``negligible`` may become 0."""
    if len(logits) > 1 or negligible < _LEAST_NEGLIGIBLE:
        to_probabilities(logits)
    else:
        _logistic_above(logits[0], f32(math.log(negligible) - _MARGIN))


@kernel
def _logistic_above(row: np.ndarray, least: f32) -> None:
    whole = len(row) - len(row) % _RUN
    for start in range(0, whole, _RUN):
        at, count = np.uint64(start), np.int32(0)
        for i in range(np.uint64(_RUN)):
            count = np.int32(count + np.int32(not row[at + i] < least))
        if count:
            for i in range(np.uint64(_RUN)):
                row[at + i] = _logistic(row[at + i])
        else:
            for i in range(np.uint64(_RUN)):
                row[at + i] = 0
    for i in range(whole, len(row)):
        row[i] = _logistic(row[i])


@kernel
def decide(
    probabilities: np.ndarray, values: np.ndarray, background: int, threshold: f32, out: np.ndarray
) -> None:
    """Label as background, unless the other classes together reach ``threshold``.

    ``probabilities`` is (n_classes, n), or for two classes (1, n) without the background.
    """
    n_rows, n = probabilities.shape
    nothing = values[background]
    if n_rows == 1:
        something = values[1 - background]
        row = probabilities[0]
        for i in range(n):
            out[i] = something if row[i] >= threshold else nothing
        return
    for i in range(n):
        best, label = f32(-1), nothing
        if f32(1) - probabilities[background, i] >= threshold:
            for c in range(n_rows):
                if c != background and probabilities[c, i] > best:
                    best, label = probabilities[c, i], values[c]
        out[i] = label


@kernel
def to_bytes(probabilities: np.ndarray, out: np.ndarray) -> None:
    """``round(255 p)`` for flat arrays."""
    for i in range(len(out)):
        out[i] = np.int32(np.rint(probabilities[i] * f32(255)))
