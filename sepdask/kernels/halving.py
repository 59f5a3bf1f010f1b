"""The compiled form of the rules in `downsample` that choose one of a window's integers."""

from typing import Any

import numpy as np
from numpy import uint64 as u64

from sepdask.geometry import Shape
from sepdask.kernels.codegen.jit import helper, kernel

_RULES = ("highest", "lowest", "first")


def halved(values: np.ndarray, factors: Shape, rule: str) -> np.ndarray:
    """Downsample unsigned integers in 2D or 3D, whose last axis is even and is halved."""
    out = np.empty([-(-n // f) for n, f in zip(values.shape, factors, strict=True)], values.dtype)
    flat = values.ravel().view()
    flat.flags.writeable = False  # as a decoded chunk is, so that one version is compiled
    shape, (fz, fy, _) = (1, *values.shape)[-3:], (1, *factors)[-3:]
    _halve(flat, shape, fz, fy, _RULES.index(rule), out.ravel())
    return out


@helper
def _chosen(a: Any, b: Any, rule: int) -> Any:
    return max(a, b) if rule == 0 else min(a, b) if rule == 1 else a if a else b


@kernel
def _halve(values: np.ndarray, shape: Shape, fz: int, fy: int, rule: int, out: np.ndarray) -> None:
    nz, ny, nx = shape
    plane = np.empty(-(-ny // fy) * nx, values.dtype)
    half = len(plane) // 2
    for z in range(0, nz, fz):
        far = min(z + fz, nz) - 1
        for y in range(0, ny, fy):
            low = min(y + fy, ny) - 1
            # Unsigned indices need no check for wrapping, which would keep the loops scalar.
            a, b = u64((z * ny + y) * nx), u64((far * ny + y) * nx)
            down, at = u64((low - y) * nx), u64(y // fy * nx)
            for x in range(u64(nx)):
                upper = _chosen(values[a + x], values[b + x], rule)
                lower = _chosen(values[a + down + x], values[b + down + x], rule)
                plane[at + x] = _chosen(upper, lower, rule)
        at = u64(z // fz * half)
        for i in range(u64(half)):
            out[at + i] = _chosen(plane[i + i], plane[i + i + u64(1)], rule)
