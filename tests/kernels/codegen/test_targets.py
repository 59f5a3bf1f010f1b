"""The kernel as compiled for other CPUs, each in a process of its own."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

FIXTURES = Path(__file__).parents[2] / "fixtures/files_v1"
AVX2 = "+sse2,+sse4.2,+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512dq,+avx512bw"

RESULTS = """
import dataclasses, hashlib, json, sys
import numpy as np
from sepdask.kernels.codegen import jit
if len(sys.argv) > 2:
    jit.LANES = int(sys.argv[2])
import sepdask as sd
from sepdask.kernels.separable.strips import sweep_tile
from sepdask.models.classifiers.dense import DenseClassifier

rng, digest = np.random.default_rng(0), hashlib.sha256()
digest.update(sd.load(sys.argv[1]).predict_proba(rng.uniform(0, 100, (2, 5, 9, 150))).tobytes())
for name in "files_v1/deep.model", "files_v2/multiscale.model":
    network = sd.load(sys.argv[1].replace("files_v1/mlp.model", name))
    digest.update(network.predict_proba(rng.uniform(0, 100, (2, 5, 9, 37))).tobytes())
for size in [(21, 21), (4, 30), (13, 13, 13), (3, 2, 6), (45, 51)]:
    bank = sd.SeparableBank([rng.random((5, n)) - 0.5 for n in size])
    image = rng.random((3, 10, 290)[-len(size):])
    combined = sd.SeparableBank(bank.factors, rng.random((2, 5)))
    for form in bank, combined, sd.FilterBank(rng.random((2, *size))):
        digest.update(sd.convolve(image, form).tobytes())
model = sd.load(sys.argv[1])
one_sum = DenseClassifier((rng.normal(0, 0.1, (len(model.features), 1)),), (np.ones(1),))
model = dataclasses.replace(model, classifier=one_sum, classes=(0, 1), class_names=(), background=0)
for dtype in np.uint8, np.uint16, np.float32:
    digest.update(model.predict_proba(rng.uniform(0, 100, (2, 5, 9, 150)).astype(dtype)).tobytes())
compiled = len(sweep_tile.stats.cache_misses)
print(json.dumps({"lanes": jit.LANES, "digest": digest.hexdigest(), "compiled": compiled}))
"""

ASSEMBLY = """
from sepdask.kernels.codegen.native import machine, optimised
from sepdask.kernels.separable.filter_1d import along_rows
print(machine().emit_assembly(optimised(along_rows, 21, False)))
"""


def run(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def results(*lanes, **environment):
    return json.loads(run(RESULTS, FIXTURES / "mlp.model", *lanes, **environment))


@pytest.fixture(scope="module")
def native():
    return results()


@pytest.mark.parametrize(
    ("name", "features", "lanes"),
    [("generic", "", 4), ("haswell", AVX2, 8), ("skylake-avx512", AVX512, 16)],
    ids=["generic", "avx2", "avx512"],
)
def test_every_target_gives_the_same_bits(native, name, features, lanes):
    host = get_host_cpu_features()
    if not all(host.get(feature[1:]) for feature in features.split(",") if feature):
        pytest.skip(f"this CPU cannot run code for {name}")
    other = results(NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    assert (other["lanes"], other["digest"]) == (lanes, native["digest"])


def test_512_bit_vectors_give_the_same_bits_and_are_compiled_once(native, tmp_path):
    """LLVM splits them where it must, so the layout for AVX-512 runs on any CPU."""
    first, second = (results(16, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first == {"lanes": 16, "digest": native["digest"], "compiled": 1}
    assert second == first | {"compiled": 0}


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 LLVM")
def test_avx512_code_uses_its_full_registers():
    assembly = run(ASSEMBLY, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES=AVX512)
    products = [line for line in assembly.splitlines() if "vfmadd" in line]
    assert products
    assert all("zmm" in line for line in products)
