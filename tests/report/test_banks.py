import io

import numpy as np
import pytest

import sepdask as sd


@pytest.mark.parametrize("size", [(4, 5), (3, 4, 5)])
@pytest.mark.parametrize(("arguments", "n_panels"), [({"rank": 2}, 3), ({"method": "svd"}, 2)])
def test_a_bank_is_drawn_beside_its_approximation(size, arguments, n_panels):
    filters = np.random.default_rng(0).standard_normal((5, *size))
    filters[-1] = 0
    filters[0, 2].flat[0] = 9
    separable = sd.approximate(filters, **arguments)
    figure = sd.plot_bank(filters, separable)
    assert len(figure.axes) == n_panels
    assert f"{separable.error:.1%}" in figure.axes[-1].get_title()
    for axes, taps in [(0, filters[0]), (-1, separable.reconstruct().filters[0])]:
        plane = (taps if len(size) == 2 else taps[2]) / np.abs(filters[0]).max()
        drawn = figure.axes[axes].images[0].get_array()[1:5, 1:6]
        np.testing.assert_allclose(drawn.filled(np.nan), plane, atol=1e-6)
    figure.savefig(io.BytesIO(), dpi=20)


def test_errors_fall_with_rank_and_stay_above_their_bound():
    filters = np.random.default_rng(0).standard_normal((4, 5, 5))
    errors, bound = sd.plot_error_by_rank(filters, [6, 1]).axes[0].lines
    assert list(errors.get_xdata()) == [1, 6]
    assert list(errors.get_ydata()) == [sd.approximate(filters, rank=k).error for k in (1, 6)]
    assert (bound.get_ydata() < errors.get_ydata()).all()


def test_refusals():
    filters = np.ones((2, 3, 3))
    with pytest.raises(sd.InputError, match="rebuilds 2 filters"):
        sd.plot_bank(filters, sd.SeparableBank([[[1, 1, 1]]] * 2))
    with pytest.raises(sd.InputError, match="2D or 3D"):
        sd.plot_bank(filters[0])
    with pytest.raises(sd.InputError, match="td, comb"):
        sd.plot_error_by_rank(filters, [1], methods="svd")
