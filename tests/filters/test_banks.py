import numpy as np
import pytest
import tensorly

import sepdask as sd


def test_reconstruction_equals_tensorly():
    rng = np.random.default_rng(0)
    factors, weights = [rng.standard_normal((4, n)) for n in (2, 3, 5, 4)], rng.random((6, 4))
    bank = sd.SeparableBank(factors, weights)
    expected = tensorly.cp_to_tensor((None, [weights, *(factor.T for factor in factors)]))
    np.testing.assert_allclose(bank.reconstruct().filters, expected, atol=1e-5)
    assert (len(bank), len(bank.basis), bank.size) == (6, 4, (2, 3, 5, 4))


def test_a_bank_cannot_be_changed():
    filters = np.ones((1, 2, 2), np.float32)
    bank = sd.FilterBank(filters)
    filters[:] = 5
    assert bank.filters.sum() == 4
    with pytest.raises(ValueError, match="read-only"):
        bank.filters[:] = 5


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sd.FilterBank(np.ones(3)), r"\(J, \*size\)"),
        (lambda: sd.FilterBank(np.ones((0, 3, 3))), "empty"),
        (lambda: sd.FilterBank([np.ones((3, 3)), np.ones((5, 5))]), "differ in shape"),
        (lambda: sd.FilterBank(np.full((1, 3, 3), 1e300)), "finite"),
        (lambda: sd.FilterBank(np.ones((1, 3, 3), complex)), "real"),
        (lambda: sd.SeparableBank([np.ones((2, 3)), np.ones((3, 3))]), "same K"),
        (lambda: sd.SeparableBank([np.ones((2, 3))] * 2, np.ones((2, 5))), r"\(J, 2\)"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(sd.InputError, match=cause):
        make()
