"""Recognise constant arrays, such as padding and empty space, which need only one result."""

import numpy as np

_PROBE_STEP = 13


def is_constant(values: np.ndarray) -> bool:
    """Whether all values have the same bits (-0.0 is not 0.0). A sparse check comes first."""
    if values.itemsize > 8:  # a long double has no integer of its size, and bits that are padding
        return False
    bits = values.view(f"u{values.itemsize}")
    probe = bits[(slice(None, None, _PROBE_STEP),) * bits.ndim]
    return bool(probe.min() == probe.max() and bits.min() == bits.max())
