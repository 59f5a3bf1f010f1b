"""Convolution by FFT, in overlapping tiles so that memory does not grow with the image."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy  # which loads its fft at first use

from sepdask.filters.sweeps import DirectConvolution, sweep_on_threads
from sepdask.geometry import Grid, Region, Shape
from sepdask.kernels.borders import gather

_LONGEST = {2: 256, 3: 96}  # longer transforms leave the cache
_SPECTRA_BYTES = 2**28
_LARGEST_VALUE = 1e25  # beyond this, the sums in a transform could overflow float32


@dataclass(frozen=True)
class FourierConvolution:
    """The overlap-save method. ``direct`` applies the same filters, and gives mode and threads."""

    filters: np.ndarray
    direct: DirectConvolution

    def __call__(self, data: np.ndarray, region: Region, out: np.ndarray) -> None:
        def store(tile: Region, responses: Iterable[np.ndarray]) -> None:
            for target, response in zip(out, responses, strict=True):
                target[tile.slices] = response

        self.for_each_tile(data, region, store)

    def for_each_tile(
        self,
        data: np.ndarray,
        region: Region,
        use: Callable[[Region, Iterator[np.ndarray]], None],
    ) -> None:
        """Call ``use`` with each tile, relative to ``region``, and its responses one by one."""
        size, direct = self.filters.shape[1:], self.direct
        lengths = tuple(
            _transform_length(n, taps, _LONGEST[len(size)])
            for n, taps in zip(region.shape, size, strict=True)
        )
        tiles = Grid(region.shape, tuple(m - n + 1 for m, n in zip(lengths, size, strict=True)))
        n_kept = _SPECTRA_BYTES // (4 * math.prod(lengths)) if len(tiles) > 1 else 0
        kept = [_spectrum(taps, lengths) for taps in self.filters[:n_kept]]

        def responses(tile: Region) -> Iterator[np.ndarray]:
            context = direct.program.context(tile)
            block = np.empty((1, *context.shape), np.float32)
            gather(data, context, block, direct.mode, direct.constant)
            if not np.abs(block).max() < _LARGEST_VALUE:  # one NaN would spoil the whole tile
                exact = np.empty((len(self.filters), *tile.shape), np.float32)
                direct(data, tile, exact)
                yield from exact
                return
            image = _spectrum(block[0], lengths)
            valid = [slice(taps - 1, n) for taps, n in zip(size, context.shape, strict=True)]
            for j, taps in enumerate(self.filters):
                spectrum = kept[j] if j < len(kept) else _spectrum(taps, lengths)
                yield _inverse(image * spectrum, lengths, valid)

        def sweep(waiting: Iterable[Region]) -> None:
            for tile in waiting:
                use(tile, responses(tile.shifted(region.start)))

        sweep_on_threads(sweep, tiles, direct.threads)


def _transform_length(length: int, taps: int, longest: int) -> int:
    """The fast FFT length that covers an axis with the fewest transformed samples."""
    most = max(longest, 2 * taps)
    quick = {scipy.fft.next_fast_len(n, real=True) for n in range(taps, most + 1)}
    return min(quick, key=lambda m: (m * -(-length // (m - taps + 1)), m))


def _spectrum(values: np.ndarray, lengths: Shape) -> np.ndarray:
    """The real FFT of ``values``, padded one axis at a time so as not to transform zeros."""
    spectrum = scipy.fft.rfft(values, lengths[-1])
    for axis in reversed(range(len(lengths) - 1)):
        spectrum = scipy.fft.fft(spectrum, lengths[axis], axis, overwrite_x=True)
    return spectrum


def _inverse(spectrum: np.ndarray, lengths: Shape, valid: list[slice]) -> np.ndarray:
    """The ``valid`` part of the inverse FFT, cropped one axis at a time to save work."""
    for axis, part in enumerate(valid[:-1]):
        spectrum = scipy.fft.ifft(spectrum, axis=axis, overwrite_x=True)
        spectrum = spectrum[(slice(None),) * axis + (part,)]
    return scipy.fft.irfft(spectrum, lengths[-1])[..., valid[-1]]
