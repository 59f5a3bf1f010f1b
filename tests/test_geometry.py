import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sepdask.geometry import Grid, Region

AXES = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 14)), min_size=1, max_size=3)


@given(AXES, st.integers(0, 5))
def test_cells_cover_the_image_once_and_are_found_again_inside_their_halo(axes, halo):
    shape, cell = zip(*axes, strict=True)
    image = np.arange(np.prod(shape)).reshape(shape)
    visits = np.zeros(shape, int)
    for region in Grid(shape, cell):
        visits[region.slices] += 1
        outer = region.grown([halo] * len(shape), shape)
        assert image[outer.slices].shape == outer.shape
        assert (image[outer.slices][region.relative_to(outer).slices] == image[region.slices]).all()
    assert (visits == 1).all()


def test_a_huge_grid_costs_nothing():
    grid = Grid((10**6,) * 3, (7, 7, 7))
    assert grid[len(grid) - 1] == Region((999_999,) * 3, (10**6,) * 3)
