import itertools

import numpy as np
import scipy.ndimage as ndi
from hypothesis import given, settings
from hypothesis import strategies as st

from sepdask.geometry import Grid, Region
from sepdask.kernels.morphology.basins import Watershed
from sepdask.kernels.morphology.distances import STEPS, distances


@st.composite
def fields(draw):
    """Heights with many ties, in a mask of two classes."""
    shape = tuple(draw(st.integers(1, n)) for n in (5, 9, 12))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    heights = rng.integers(0, draw(st.sampled_from([1, 3, 8, 256])), shape, np.uint8)
    return heights, rng.choice(3, shape, p=(0.2, 0.7, 0.1)).astype(np.uint8)


def by_persistence(heights, classes, depth, connectivity):
    """The textbook way: lower the water over the whole image, and join basins that are shallow."""
    moves = [m for m in itertools.product((-1, 0, 1), repeat=3) if sum(map(abs, m)) <= connectivity]
    owners, heights = {}, heights.astype(int)

    def rank(voxel):
        return -heights[voxel], voxel

    def peak(voxel):
        return voxel if owners[voxel] == voxel else peak(owners[voxel])

    for voxel in sorted(zip(*np.nonzero(classes), strict=True), key=rank):
        near = (tuple(np.add(voxel, move)) for move in moves)
        near = [other for other in near if other in owners and classes[other] == classes[voxel]]
        owners[voxel] = voxel
        for other in sorted(near, key=rank):
            high, low = sorted([peak(voxel), peak(other)], key=rank)
            if heights[low] - heights[voxel] < depth:
                owners[low] = high
    return {peak(voxel) for voxel in owners}


@settings(max_examples=40)
@given(fields(), st.sampled_from([1, 2, 40]), st.integers(1, 3))
def test_peaks_are_those_that_persist(field, depth, connectivity):
    heights, classes = field
    watershed = Watershed(depth, 0, heights.shape, connectivity)
    numbers, ends, _ = watershed.basins(heights, classes, Region.whole(heights.shape))
    assert set(map(tuple, ends)) == by_persistence(heights, classes, depth, connectivity)
    np.testing.assert_array_equal(np.r_[0, classes[*ends.T]][numbers], classes)


@settings(max_examples=60)
@given(fields(), st.integers(1, 3), st.integers(1, 3), st.tuples(*[st.integers(2, 6)] * 3))
def test_a_basin_of_any_box_lies_in_the_object_of_its_end(field, reach, connectivity, cell):
    heights, classes = field
    watershed = Watershed(2, 0.1, (reach,) * 3, connectivity)
    whole, peaks, _ = watershed.basins(heights, classes, Region.whole(heights.shape))
    found = []
    for region in Grid(heights.shape, cell):
        box = region.grown(watershed.halo, heights.shape)
        inner = region.relative_to(box)
        numbers, ends, _ = watershed.basins(heights[box.slices], classes[box.slices], inner)
        ends += box.start
        np.testing.assert_array_equal(np.r_[0, whole[*ends.T]][numbers], whole[region.slices])
        found += ends[((ends >= region.start) & (ends < region.stop)).all(axis=1)].tolist()
    assert sorted(found) == sorted(peaks.tolist())


@settings(max_examples=30)
@given(
    st.integers(0, 999), st.sampled_from([(1, 1, 1), (2.5, 1, 1), (1, 1.5, 1)]), st.integers(2, 9)
)
def test_distances_are_scipys_for_each_value_up_to_the_limit(seed, spacing, limit):
    rng = np.random.default_rng(seed)
    field = ndi.gaussian_filter(rng.random((rng.integers(1, 9), 14, 40)), 2)
    values = np.digitize(field, np.quantile(field, [0.1, 0.7])).astype(np.uint8)
    expected = sum(ndi.distance_transform_edt(values == value, spacing) for value in (1, 2))
    found = distances(values, spacing, limit) / STEPS
    np.testing.assert_allclose(found, np.minimum(expected, limit), atol=1 / STEPS)
