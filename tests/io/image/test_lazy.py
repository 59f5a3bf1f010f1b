import numpy as np
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import sepdask as sd
from sepdask.io.image import lazy
from sepdask.io.image.opening import as_image

VALUES = xr.DataArray(np.arange(2 * 3 * 4 * 5 * 6).reshape(2, 3, 4, 5, 6), dims=tuple("tczyx"))


def index_into(n):
    one = st.integers(-n, n - 1)
    steps = st.builds(slice, st.none() | one, st.none() | one, st.sampled_from([None, 2, -1, -2]))
    return one | steps | st.lists(one, min_size=1, max_size=3)


@given(st.tuples(*map(index_into, VALUES.shape)))
def test_any_indexing_gives_what_it_does_in_memory(monkeypatch, key):
    monkeypatch.setattr(lazy, "_CHUNK_VOXELS", 32)
    np.testing.assert_array_equal(sd.open_image(VALUES)[key], VALUES[key])
    np.testing.assert_array_equal(lazy._Sliceable(as_image(VALUES))[key], VALUES[key])
