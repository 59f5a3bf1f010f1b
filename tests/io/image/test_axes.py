import pytest

import sepdask as sd
from sepdask.io.image.axes import MICROMETRES, choose_axes, standard_unit


@pytest.mark.parametrize(
    ("spelling", "unit"),
    [
        ("\\u03BCm", "micrometer"),
        ("\\u00C5", "angstrom"),
        ("\u212b", "angstrom"),
        ("MM", "millimeter"),
        ("('cm',)", "centimeter"),
        ("inches", "inch"),
        ("dm", "decimeter"),
        ("femtometres", "femtometer"),
        ("ms", "millisecond"),
        ("μs", "microsecond"),
        ("hrs", "hour"),
        ("pixels", None),
        ("null", None),
        (None, None),
    ],
)
def test_spellings_of_units(spelling, unit):
    assert standard_unit(spelling) == unit


def test_lengths():
    assert [MICROMETRES[f"{p}meter"] for p in ("nano", "micro", "", "kilo")] == [1e-3, 1, 1e6, 1e9]


@pytest.mark.parametrize("rest", [("y", "x"), ("row", "col")])
def test_only_an_axis_that_claims_nothing_else_becomes_z(rest):
    for name in (None, "", "dim_0", "phony_dim_3", "slice", "Plane"):
        assert choose_axes((5, 8, 9), (name, *rest), None, "a") == {"z": 0, "y": 1, "x": 2}
    for name in ("lifetime", "angle", "position", "wavelength", "frame"):
        with pytest.raises(sd.InputError, match=f"{name}.*--axes"):
            choose_axes((5, 8, 9), (name, *rest), None, "a")
        assert choose_axes((5, 8, 9), (name, *rest), "cyx", "a")["c"] == 0
        assert "z" not in choose_axes((1, 8, 9), (name, *rest), None, "a")
