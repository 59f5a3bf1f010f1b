import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sepdask.kernels.boxes import copy_box

SHAPE = (1, 5, 300, 257)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    dtype=st.sampled_from(["u1", ">u2", "f8"]),
    box=st.tuples(*(st.slices(n) for n in SHAPE)),
    inwards=st.booleans(),
)
def test_any_box_is_copied_and_nothing_else(dtype, box, inwards):
    large = np.random.default_rng(0).integers(1, 200, SHAPE).astype(dtype)
    small, expected = np.zeros(large[box].shape, dtype), large.copy()
    if inwards:
        copy_box(small, large[box])
        expected[box] = 0
    else:
        copy_box(large[box], small)
    np.testing.assert_array_equal(large, expected)
    np.testing.assert_array_equal(small, expected[box])
