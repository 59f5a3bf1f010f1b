"""Timing a stage on a few small samples, in this process and writing nothing.

Masked and constant regions cost almost nothing, so a sample of them would promise too much.
The stage is timed without its mask, on the samples that vary most, or on noise if none varies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from sepdask.cluster.threads import single_threaded
from sepdask.engine.job import Block, Stage
from sepdask.engine.planning.memory import MemoryModel
from sepdask.errors import InputError
from sepdask.geometry import Grid, Region, Shape, random_boxes, round_up
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image
from sepdask.io.output.arrays import ShardLayout

_SAMPLE_VOXELS, _FIRST_TRIAL_VOXELS = 2**21, 2**14
_MAX_SAMPLES, _SAMPLES_TIMED = 24, 3
_READING_SECONDS, _TRIAL_SECONDS = 1.5, 0.1
# An input in huge chunks must not make a plan decode gigabytes.
_MAX_DECODED_VOXELS = 2**27


@dataclass(frozen=True)
class Rates:
    """CPU seconds per voxel. ``on_noise`` says that no sample of the image could be timed."""

    decode: float
    compute: float
    encode: float
    on_noise: bool


@dataclass(frozen=True)
class _Sample:
    values: np.ndarray
    variety: float
    decode: float


def time_stage(stage: Stage) -> Rates:
    """Measure how fast a stage decodes, computes and encodes."""
    work = stage.work
    assert work.timing_sample is not None
    image, compute_on = work.timing_sample.image, work.timing_sample.compute_on
    with single_threaded():
        samples = _busiest_samples(image, work)
        varied = [sample for sample in samples if sample.variety]
        shape = (image.n_channels, *_box_of(work.shape, _SAMPLE_VOXELS))
        arrays = [sample.values for sample in varied] or [_noise(shape, image.dtype)]
        trials = []
        for values in arrays:
            sample = as_image(_repeated(values, shape), axes="c" + image.spatial_axes)
            trials.append(_trial(stage, compute_on(sample), sample.spatial_shape))
    compute, encode = np.mean(trials, axis=0).tolist()
    decode = float(np.median([sample.decode for sample in varied or samples]))
    return Rates(decode, compute, encode, on_noise=not varied)


def _busiest_samples(image: Image, work: MemoryModel) -> list[_Sample]:
    box = _box_of(work.shape, _SAMPLE_VOXELS)
    while _decoded(Region.whole(box), work) > _MAX_DECODED_VOXELS and box[0] > 1:
        box = (box[0] // 2, *box[1:])
    grid = Grid(work.shape, box)
    samples: list[_Sample] = []
    failure: Exception | None = None
    started = perf_counter()
    for frame, region in random_boxes(grid, _MAX_SAMPLES, n_frames=work.n_frames):
        before = perf_counter()
        try:
            values = image.read(region, frame=frame)
        except (InputError, OSError) as error:  # the job itself goes on past a damaged chunk
            failure = error
            continue
        decode = (perf_counter() - before) / _decoded(region, work)
        values = np.nan_to_num(values, posinf=0, neginf=0)  # such values may lie outside the mask
        variety = np.count_nonzero(values[..., 1:] != values[..., :-1]) / math.prod(box)
        samples = sorted([*samples, _Sample(values, variety, decode)], key=lambda s: -s.variety)
        # A sample with only an edge of the specimen would be mostly skipped.
        samples = [s for s in samples[:_SAMPLES_TIMED] if 2 * s.variety >= samples[0].variety]
        if perf_counter() - started > _READING_SECONDS:
            break
    if failure is not None and not samples:
        raise failure
    return samples


def _decoded(region: Region, work: MemoryModel) -> int:
    spans = zip(region.start, region.stop, work.input_chunk, strict=True)
    return math.prod(round_up(stop, chunk) - start // chunk * chunk for start, stop, chunk in spans)


def _box_of(shape: Shape, voxels: int) -> Shape:
    """Halve the longest side until it holds at most ``voxels``."""
    box = [min(n, voxels) for n in shape]
    while math.prod(box) > voxels:
        axis = box.index(max(box))
        box[axis] = 1 << (box[axis] - 1).bit_length() - 1
    return tuple(box)


def _noise(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return (
        np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 100, shape).astype(dtype)
    )


def _repeated(values: np.ndarray, shape: Shape) -> np.ndarray:
    return np.pad(values, [(0, n - m) for n, m in zip(shape, values.shape, strict=True)], "wrap")


def _trial(stage: Stage, compute: Callable[..., Any], shape: Shape) -> tuple[float, float]:
    """Return the seconds per voxel to compute and to encode, from a brief run on a sample."""
    voxels = _FIRST_TRIAL_VOXELS
    _time(stage, compute, _middle(shape, voxels))  # compiles, or loads what was compiled
    while True:
        region = _middle(shape, voxels := 4 * voxels)
        computing, encoding = _time(stage, compute, region)
        if computing > _TRIAL_SECONDS or region.shape == shape:
            return computing / region.size, encoding / region.size


def _middle(shape: Shape, voxels: int) -> Region:
    box = _box_of(shape, voxels)
    return Region.whole(box).shifted([(n - b) // 2 for n, b in zip(shape, box, strict=True)])


def _time(stage: Stage, compute: Callable[..., Any], region: Region) -> tuple[float, float]:
    started = thread_time()
    results = next(compute(Block(0, {0: region})))
    computed = thread_time()
    chunk = tuple(map(min, stage.arrays[0].layout.chunk, region.shape))
    # As a shard in either format: the same chunks are compressed.
    layout = ShardLayout(chunk, tuple(map(round_up, region.shape, chunk)))
    for array, values in zip(stage.arrays, results, strict=False):
        replace(array, n_frames=1, spatial_shape=region.shape, layout=layout).encode(0, values)
    return computed - started, thread_time() - computed
