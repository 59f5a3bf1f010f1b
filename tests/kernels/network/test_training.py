import numpy as np
import pytest

from sepdask.kernels.network.training import Backpropagation
from tests.kernels.network.reference import random_network, reference


@pytest.mark.parametrize(("ndim", "n_scales"), [(2, 1), (2, 3), (3, 2), (3, 3)])
def test_outputs_and_gradients_match_the_reference(ndim, n_scales):
    rng = np.random.default_rng([ndim, n_scales])
    network, parameters = random_network(rng, ndim, n_scales)
    shape = (4, 8, 20)[-ndim:]
    run = Backpropagation(network, shape)
    run.parameters[...] = parameters
    for _ in range(2):  # the second patch must not see anything of the first
        run.take_gradient()
        image, errors = (rng.normal(size=a.shape).astype("f4") for a in (run.image, run.errors))
        run.image[...] = image
        run.forward()
        expected = reference(network, parameters, image)
        np.testing.assert_allclose(run.outputs, expected, atol=1e-4 * np.abs(expected).max())
        run.errors[...] = errors
        run.backward()
    gradient = run.take_gradient()
    for k in range(len(network.stages)):
        direction = np.zeros(network.size)
        for view in (*network.factors(direction, k).values(), network.mixing(direction, k)):
            view[...] = rng.normal(size=view.shape)
        low, high = (reference(network, parameters + h * direction, image) for h in (-1e-7, 1e-7))
        slope = ((high - low) * errors).sum() / 2e-7
        assert gradient @ direction == pytest.approx(slope, rel=2e-3, abs=1e-3), k


def test_a_patch_must_be_whole_cells():
    network, _ = random_network(np.random.default_rng(0), 2, 4)
    with pytest.raises(ValueError, match="whole cells"):
        Backpropagation(network, (7, 7))
