"""A logistic model, zarr to zarr, in dask's map_overlap, scipy.ndimage and scikit-learn."""

from pathlib import Path

import dask
import dask.array as da
import numpy as np
import zarr
from scipy import ndimage
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import sepdask as sd
from benchmarks.volumes import CHUNK, LZ4

# Small enough for 16 float32 responses to fit in memory; large enough to keep the halo cheap.
_BLOCK = 128


def peer_segment(source: Path, model: sd.Model, out: Path, threads: int) -> None:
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

    image = da.from_zarr(source, chunks=_BLOCK)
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
        f"differ ({foreground:.1%} are foreground)"
    )
    if largest > 1 or differing > 1e-4 or not 0.001 < foreground < 0.999:
        raise SystemExit(f"The comparison is not valid: {summary}.")
    return summary
