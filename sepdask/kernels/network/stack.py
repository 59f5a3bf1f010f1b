"""Runs a stack of separable stages over a tile, as a wavefront of slabs.

A slab is a row in 2D and a plane in 3D. A stage makes one as soon as its taps' slabs exist, so
only a short ring of them is kept between stages, and nothing is computed twice within a tile::

    slabs --first axis--> plane --middle axis--> line --last axis--> filtered --mix--> slab
      '------------------------------- if residual -------------------------------'

Nothing is padded: each stage's output is smaller than its input by the span of its filters.
"""

from typing import Any, NamedTuple

import numpy as np

from sepdask.kernels.codegen.jit import helper, kernel
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.network.pixels import filter_channels, product
from sepdask.kernels.sparse.rows import read

STAGE = np.dtype(
    [
        ("n_channels", "i8"),  # of the image, for the first stage; else 0
        ("width_in", "i8"),
        ("width_out", "i8"),
        ("taps", "i8", 3),  # an axis with one tap is not filtered, except the image's first
        ("dilations", "i8", 3),
        ("factors", "i8", 3),  # bytes into the parameters; each (taps, width_in)
        ("mixing", "i8"),  # likewise; (width_in + 1, width_out), ending with the biases
        ("residual", "i8"),
        ("rectify", "i8"),
        ("ring", "i8"),  # the address of the output's slabs
        ("pitch", "i8"),
        ("depth", "i8"),
    ]
)


class Places(NamedTuple):
    """Addresses of the numbers and of scratch space."""

    parameters: int
    image: int  # (channel, slab, y, x), without gaps
    zeros: int
    plane: int
    line: int
    filtered: int


@helper
def span(stage: Any, axis: int) -> int:
    return (stage.taps[axis] - 1) * stage.dilations[axis]


@helper
def locate_taps(stages: np.ndarray, k: int, index: int, nx: int, offsets: np.ndarray) -> None:
    """Where stage ``k``'s taps lie on each axis, for its slab ``index`` and rows of ``nx``."""
    stage, before = stages[k], stages[max(k - 1, 0)]
    pixel = stage.width_in * FLOAT_BYTES
    for tap in range(stage.taps[0]):
        offsets[0, tap] = (index + tap * stage.dilations[0]) % before.depth * before.pitch
    for tap in range(stage.taps[1]):
        offsets[1, tap] = tap * stage.dilations[1] * nx * pixel
    for tap in range(stage.taps[2]):
        offsets[2, tap] = tap * stage.dilations[2] * pixel


@helper
def filter_image(stage: Any, at: Places, shape: tuple[int, int, int], index: int) -> int:
    """The first stage's first axis, on which a channel's filters share each load."""
    count, pixel = shape[1] * shape[2], stage.width_in * FLOAT_BYTES
    each = stage.width_in // stage.n_channels
    for channel in range(stage.n_channels):
        column = channel * each * FLOAT_BYTES
        source = at.image + (channel * shape[0] + index) * count * FLOAT_BYTES
        product(
            (at.plane + column, pixel),
            (at.zeros, np.int64(0), at.zeros),
            (source, np.int64(FLOAT_BYTES), count * FLOAT_BYTES),
            (at.parameters + stage.factors[0] + column, pixel),
            (count, stage.taps[0], each),
            np.int64(0),
        )
    return at.plane


@helper
def filter_axis(
    stage: Any, axis: int, at: Places, offsets: np.ndarray, source: int, target: int, count: int
) -> int:
    """The address of the filtered pixels: ``target``, unless there is nothing to do."""
    if stage.taps[axis] == 1:
        return source + offsets[axis, 0]
    table = np.int64(offsets.ctypes.data) + axis * offsets.strides[0]
    weights = at.parameters + stage.factors[axis]
    filter_channels(target, source, table, stage.taps[axis], weights, count, stage.width_in)
    return target


@helper
def centre(stage: Any, offsets: np.ndarray) -> int:
    """From an input's first slab to the pixel under the first output's middle taps."""
    total = 0
    for axis in range(3):
        total += offsets[axis, stage.taps[axis] // 2]
    return total


@kernel
def run_stack(
    stages: np.ndarray,
    at: Places,
    shape: tuple[int, int, int],
    offsets: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Fill ``logits`` (output, slab, y * x) from an image of ``shape``."""
    last, none = stages[len(stages) - 1], np.int64(0)
    for step in range(shape[0]):
        index, ny, nx, source = step, shape[1], shape[2], none
        for k in range(len(stages)):
            stage = stages[k]
            index -= span(stage, none)
            if index < 0:
                break
            locate_taps(stages, k, index, nx, offsets)
            if k:
                plane = filter_axis(stage, none, at, offsets, source, at.plane, ny * nx)
            else:
                plane = filter_image(stage, at, shape, index)
            pixel_in, pixel_out = stage.width_in * FLOAT_BYTES, stage.width_out * FLOAT_BYTES
            rows, length = ny - span(stage, none + 1), nx - span(stage, none + 2)
            weights = at.parameters + stage.mixing
            biases = weights + stage.width_in * pixel_out
            slab = stage.ring + index % stage.depth * stage.pitch
            for y in range(rows):
                row = y * nx * pixel_in
                line = filter_axis(stage, none + 1, at, offsets, plane + row, at.line, nx)
                filtered = filter_axis(stage, none + 2, at, offsets, line, at.filtered, length)
                start = (at.zeros, none, biases)
                if stage.residual:
                    start = (source + centre(stage, offsets) + row, pixel_in, biases)
                product(
                    (slab + y * length * pixel_out, pixel_out),
                    start,
                    (filtered, pixel_in, none + FLOAT_BYTES),
                    (weights, pixel_out),
                    (length, stage.width_in, stage.width_out),
                    stage.rectify,
                )
            ny, nx, source = rows, length, stage.ring
        if index >= 0:
            for output in range(len(logits)):
                for pixel in range(ny * nx):
                    logits[output, index, pixel] = read(last.ring, pixel * last.width_out + output)
