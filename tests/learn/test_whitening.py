import numpy as np

from sepdask.learn.whitening import Whitening


def test_damping_keeps_only_the_faint_directions_small():
    spreads = np.array([100, 10, 0.1, 0.1, 0.1])
    features = np.random.default_rng(0).normal(3, spreads, (20_000, 5)).astype(np.float32)
    plain = Whitening.of(features, floor=1e-9)(features)
    np.testing.assert_allclose(np.cov(plain.T), np.eye(5), atol=0.01)
    damped = Whitening.of(features, damped=True)(features)
    np.testing.assert_allclose(damped.var(axis=0), [1, 1, 1 / 11, 1 / 11, 1 / 11], rtol=0.05)
