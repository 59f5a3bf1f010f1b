"""Recognises padding and empty space, where one voxel's result is that of all."""

import numpy as np

_PROBE_STEP = 13


def is_constant(values: np.ndarray) -> bool:
    """Whether all have the same bits, so -0.0 is not 0.0. A probe turns most images away."""
    if values.itemsize > 8:  # a long double has no integer of its size, and bits that are padding
        return False
    bits = values.view(f"u{values.itemsize}")
    probe = bits[(slice(None, None, _PROBE_STEP),) * bits.ndim]
    return bool(probe.min() == probe.max() and bits.min() == bits.max())
