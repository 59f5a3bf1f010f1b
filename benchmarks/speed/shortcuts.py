"""What pyramids add to `segment`, and what masked and constant blocks save, in CPU time.

The model is the cheapest kind, so these are the least favourable ratios.
"""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import zarr

import sepdask as sd
from benchmarks.common import hardware
from benchmarks.volumes import CHUNK, LZ4, logistic_model, write_noisy_volume
from sepdask.cluster.connect import connect
from sepdask.engine import pyramid

SHAPE = (256, 512, 1024)
ROUNDS = 3


def main() -> None:
    with tempfile.TemporaryDirectory() as name, connect(None) as client:
        noisy, constant, out = (Path(name, n) for n in ("noisy.zarr", "constant.zarr", "out"))
        write_noisy_volume(noisy, SHAPE)
        padding = np.broadcast_to(np.uint16(2100), SHAPE)
        zarr.create_array(constant, data=padding, chunks=CHUNK, compressors=LZ4)
        nowhere = np.zeros([n // 16 for n in SHAPE], bool)
        model = logistic_model()

        def seconds(image: Path, mask: np.ndarray | None, levels: bool) -> float:
            with patch.dict(pyramid._MAX_LAST_SIDE, {} if levels else {3: max(SHAPE)}):
                started = time.process_time()
                sd.segment(image, model, out, mask=mask, overwrite=True, client=client)
                return time.process_time() - started

        cases = {
            "noise, one level": (noisy, None, False),
            "noise, with pyramids": (noisy, None, True),
            "constant, one level": (constant, None, False),
            "outside a coarse mask, one level": (noisy, nowhere, False),
        }
        best = np.min([[seconds(*case) for case in cases.values()] for _ in range(ROUNDS)], axis=0)
    print(f"{hardware()}; {SHAPE} uint16\n\n| job | CPU seconds | ratio |\n|---|---|---|")
    for label, taken in zip(cases, best, strict=True):
        print(f"| {label} | {taken:.2f} | {taken / best[0]:.2f} |")


if __name__ == "__main__":
    main()
