"""Core-hours for a terabyte of uint16, extrapolated from whole jobs on synthetic vessels.

A forest's and a dictionary's costs depend on the data, so the models are trained, with default
settings. Only the networks, whose cost does not, have random weights. Training is not counted.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from dask.system import CPU_COUNT

import sepdask as sd
from benchmarks.common import hardware, random_network, spread
from benchmarks.volumes import LZ4, SHARDED, vessels

TERABYTE_VOXELS = 10**12 / 2
_PATTERN = (128, 128, 128)


def segmenting(model):
    return lambda image, out: sd.segment(image, model, out, overwrite=True, renormalise=False)


def jobs():
    """Each with the repeats of the pattern that keep it busy for ten seconds or more."""
    image, mask = vessels((64, 128, 128), seed=0)
    mlp = sd.train(image, mask, classifier="mlp")
    with_bank = partial(sd.train, image, mask, bank=mlp)
    denoise = partial(sd.denoise, dictionary=sd.learn_dictionary(image), overwrite=True)
    return {
        "`logistic`": (segmenting(with_bank(classifier="logistic")), (4, 8, 8)),
        "`mlp`": (segmenting(mlp), (4, 8, 8)),
        "`multiscale`": (segmenting(random_network("multiscale")), (4, 8, 8)),
        "`deep`": (segmenting(random_network("deep")), (2, 4, 4)),
        "`forest`": (segmenting(with_bank(classifier="forest")), (2, 2, 4)),
        "`denoise`": (lambda image, out: denoise(image, out=out), (2, 2, 4)),
        "`denoise`, `refine=False`": (lambda i, out: denoise(i, out=out, refine=False), (2, 2, 4)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    pattern, _ = vessels(_PATTERN, seed=1)
    print(f"{hardware()}\n\n| job | measured on | core-hours a terabyte |\n|---|---|---|")
    for name, (job, repeats) in jobs().items():
        with tempfile.TemporaryDirectory() as folder:
            source, out = Path(folder, "in.zarr"), Path(folder, "out")
            volume = np.tile(pattern, repeats)
            zarr.create_array(source, data=volume, compressors=LZ4, **SHARDED)
            job(pattern[:32], out)  # loads the kernels
            rates = np.array([job(source, out).voxels_per_second for _ in range(rounds)])
        hours = TERABYTE_VOXELS / rates * CPU_COUNT / 3600
        print(f"| {name} | {'×'.join(map(str, volume.shape))} | {spread(hours)} |", flush=True)


if __name__ == "__main__":
    main()
