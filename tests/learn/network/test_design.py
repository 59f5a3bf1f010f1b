import numpy as np
import pytest

from sepdask.learn.network.design import PRESETS


def network(spacing, extent=(512, 512, 512), size=10, name="multiscale"):
    preset = PRESETS[name, len(spacing)]
    return preset.architecture((1, 8, (5,) * len(spacing)), 1, spacing, extent, size)


def test_coarse_axes_are_pooled_later():
    assert network((1, 1, 1)).pooling == ((2, 2, 2),) * 3
    assert network((5, 1, 1)).pooling == ((1, 2, 2), (1, 2, 2), (2, 2, 2))


def test_the_reach_follows_the_objects_size():
    reaches = [network((1, 1), (4096, 4096), size).halo[0] for size in (1, 10, 60, 120)]
    assert (np.diff(reaches) > 0).all()
    assert (np.array(reaches) > (1, 10, 60, 120)).all()


@pytest.mark.parametrize(("name", "ndim"), PRESETS)
@pytest.mark.parametrize("extent", [(1, 1, 1), (1, 3, 900), (2, 40, 40), (900, 7, 9), (99, 99, 99)])
def test_any_image_gets_a_network_and_patches_of_whole_cells(name, ndim, extent):
    made = network((3, 1, 1)[-ndim:], extent[-ndim:], name=name)
    shape, count = PRESETS[name, ndim].patches(made, extent[-ndim:], 1e6)
    cell = made.cell(len(made.pooling))
    assert made.is_u_shaped()
    assert count >= 1
    assert not np.remainder(shape, cell).any()
    assert (np.subtract(shape, cell) < extent[-ndim:]).all()
