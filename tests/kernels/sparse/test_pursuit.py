"""Pursuit and denoising at the vector widths of other CPUs, each in a process of its own."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest

from sepdask.kernels.codegen import jit


def digest():
    import sepdask as sd

    rng, result = np.random.default_rng(0), hashlib.sha256()
    patches = rng.random((40, 3, 5, 7)) - 0.5
    for side in 6, 13:  # with a Gram matrix, and too large for one
        for dictionary in (
            sd.Dictionary(rng.random((side**3, 3, 5, 7)) - 0.5),
            sd.RankOneDictionary([rng.random((side**3, n)) - 0.5 for n in (3, 5, 7)]),
            sd.KroneckerDictionary([rng.random((side, n)) - 0.5 for n in (3, 5, 7)]),
        ):
            codes = dictionary.code(patches, error=2)
            direct = dictionary.coder().approximate(patches, error=2)
            for array in *vars(codes).values(), dictionary.decode(codes), direct:
                result.update(array.tobytes())
    atoms = sd.KroneckerDictionary([[[1, 1], [1, -1]]] * 2)
    result.update(sd.denoise(rng.random((40, 37)), sigma=0.2, dictionary=atoms).tobytes())
    return result.hexdigest()


@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {jit.LANES}))
def test_every_vector_width_gives_the_same_bits(lanes, tmp_path):
    """LLVM splits vectors where it must, so any width runs on any CPU."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    if lanes == 4:
        environment |= {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, __file__, str(lanes)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == [str(lanes), digest()], done.stderr


if __name__ == "__main__":
    jit.LANES = int(sys.argv[1])
    from sepdask.kernels.sparse.rows import LANES

    print(LANES, digest())
