import ctypes

import numpy as np
import pytest

from sepdask.kernels.codegen import native
from sepdask.kernels.codegen.jit import LANES


@pytest.fixture
def run_anew(tmp_path, monkeypatch):
    """Runs a small loop as a new process would. It gives the number of compilations so far."""
    compilations, optimised = [], native.optimised
    monkeypatch.setattr(native, "cache_folder", lambda emit: tmp_path / "cache")
    monkeypatch.setattr(native, "optimised", lambda *a: compilations.append(a) or optimised(*a))

    def run():
        def repeat(e, index, address):
            e.store(e.splat(address, index), address)

        values = np.arange(LANES, dtype=np.float32)
        ctypes.CFUNCTYPE(None, ctypes.c_int64)(native.address_of(repeat, 3))(values.ctypes.data)
        assert values.tolist() == [3] * LANES
        return len(compilations)

    return run


def test_code_is_compiled_once(run_anew):
    assert [run_anew(), run_anew()] == [1, 1]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"?"])
def test_damaged_code_is_replaced_and_never_run(run_anew, tmp_path, damage):
    run_anew()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [run_anew(), run_anew()] == [2, 2]


def test_without_a_place_to_keep_it_code_is_compiled_each_time(run_anew, tmp_path):
    (tmp_path / "cache").touch()
    assert [run_anew(), run_anew()] == [1, 2]
