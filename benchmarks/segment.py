"""`segment`, zarr to zarr, beside the same model in dask, scipy.ndimage and scikit-learn.

Both read one store, use the same cores, and write uint8 probabilities and labels with the
same compression. sepdask's time includes starting its cluster and syncing its files to disk.
"""

import argparse
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import zarr
from dask.system import CPU_COUNT
from scipy import ndimage
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import sepdask as sd
from benchmarks.common import best_time, hardware
from benchmarks.volumes import CHUNK, LZ4, logistic_model, write_noisy_volume

# Small enough for 16 float32 responses to fit in memory; large enough to keep the halo cheap.
PEER_BLOCK = 128


def peer_segment(source: Path, model: sd.Model, out: Path, threads: int, block: int) -> None:
    factors = model.features.banks[0].factors
    offset, scale = model.features.normalisation.offset, model.features.normalisation.scale
    classifier = LogisticRegression()
    classifier.classes_ = np.array(model.classes)
    classifier.coef_ = np.asarray(model.classifier.weights[0], np.float32).T
    classifier.intercept_ = np.asarray(model.classifier.biases[0], np.float32)
    inner = [slice(h, -h) for h in model.halo]

    def probability(padded):
        values = (padded.astype(np.float32) - np.float32(offset[0])) * np.float32(scale[0])
        shape = values[tuple(inner)].shape
        responses = np.empty((len(factors[0]), *shape), np.float32)
        for response, taps in zip(responses, zip(*factors, strict=True), strict=True):
            partial = values
            for axis, tap in enumerate(taps):  # each pass drops the halo that it has used up
                partial = ndimage.convolve1d(partial, tap, axis)
                partial = partial[(slice(None),) * axis + (inner[axis],)]
            response[...] = partial
        samples = responses.reshape(len(responses), -1).T
        return classifier.predict_proba(samples)[:, 1].astype(np.float32).reshape(shape)

    image = da.from_zarr(source, chunks=block)
    probabilities = image.map_overlap(
        probability,
        depth=model.halo,
        boundary="reflect",
        trim=False,
        chunks=image.chunks,
        meta=np.empty((0, 0, 0), np.float32),
    )
    results = {
        "probabilities": da.round(probabilities * 255).astype(np.uint8),
        "labels": (probabilities >= model.threshold).astype(np.uint8),
    }
    options = {"shape": image.shape, "dtype": "uint8", "chunks": CHUNK, "compressors": LZ4}
    targets = [zarr.create_array(out / name, overwrite=True, **options) for name in results]
    with threadpool_limits(1), dask.config.set(scheduler="threads", num_workers=threads):
        da.store(list(results.values()), targets, lock=False)


def check_agreement(ours: Path, peer: Path) -> str:
    """The two differ only where float32 rounding crosses a step."""
    mine = da.from_zarr(ours / "0")[0].astype(np.int16)
    labels = da.from_zarr(ours / "labels/segmentation/0")
    largest, differing, foreground = dask.compute(
        abs(mine - da.from_zarr(peer / "probabilities")).max(),
        (labels != da.from_zarr(peer / "labels")).mean(),
        labels.mean(),
    )
    summary = (
        f"probabilities differ by at most {largest}/255, and {differing:.1e} of the labels "
        f"differ ({foreground:.0%} are foreground)"
    )
    if largest > 1 or differing > 1e-4 or not 0.01 < foreground < 0.99:
        raise SystemExit(f"The comparison is not valid: {summary}.")
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help="a multiple of 128")
    parser.add_argument("--peer-block", type=int, default=PEER_BLOCK, help="a multiple of 64")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    model, voxels = logistic_model(), options.size**3
    print(hardware())
    print(f"{options.size}³ uint16, 16 filters of 13³, logistic classifier, {CPU_COUNT} cores")
    with tempfile.TemporaryDirectory() as folder:
        source, ours, peer = (Path(folder, name) for name in ("in.zarr", "ours", "peer"))
        write_noisy_volume(source, (options.size,) * 3)
        started = time.perf_counter()
        sd.segment(np.ones((16, 16, 16), np.uint16), model, ours)
        print(
            f"loading or compiling the kernel, not counted: {time.perf_counter() - started:.1f} s"
        )
        runs = {
            "map_overlap + scipy + scikit-learn, threads": lambda: peer_segment(
                source, model, peer, CPU_COUNT, options.peer_block
            ),
            "sepdask, threads (the default)": lambda: sd.segment(
                source, model, ours, overwrite=True
            ),
            "sepdask, new worker processes": lambda: sd.segment(
                source, model, ours, overwrite=True, workers=CPU_COUNT
            ),
        }
        peer_seconds = None
        for name, run in runs.items():
            seconds = best_time(run, repeats=options.repeats)
            peer_seconds = peer_seconds or seconds
            print(
                f"{name:45}{seconds:7.2f} s{voxels / seconds / 1e6:8.1f} Mvox/s"
                f"{peer_seconds / seconds:7.1f}×"
            )
        print(check_agreement(ours, peer))


if __name__ == "__main__":
    main()
