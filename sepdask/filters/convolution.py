"""Convolution of an array with a bank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from sepdask.errors import InputError, one_of, whole_number
from sepdask.filters.banks import Bank, FilterBank, SeparableBank, full_filters
from sepdask.filters.fourier import FourierConvolution
from sepdask.filters.sweeps import DirectConvolution
from sepdask.geometry import axis_letter
from sepdask.kernels.borders import parse_mode
from sepdask.kernels.separable.program import Layer, Program
from sepdask.overlap import Stencil, is_dask, is_xarray, like, real_array

METHODS = ("direct", "fft")


def convolve(
    array: Any,
    bank: Bank,
    *,
    method: str = "direct",
    mode: str = "reflect",
    cval: float = 0.0,
    out: np.ndarray | None = None,
    threads: int = 1,
) -> Any:
    """Convolve with each filter of a 2D or 3D bank, as ``scipy.ndimage.convolve`` does.

    Returns float32 ``(len(bank), *array.shape)`` of the same kind as ``array``: NumPy, lazy dask
    or xarray. A DataArray with dims named ``z``, ``y`` and ``x`` is filtered along the bank's
    axes, for each index of its other dims. ``mode`` and ``cval`` are SciPy's. ``out`` is a
    float32 NumPy array to write to. ``method="fft"`` applies the full filters in the frequency
    domain, which is quicker for large ones that are not separable.
    """
    check_bank(bank)
    one_of("method", method, METHODS)
    direct = direct_convolution(bank, mode, cval, threads)
    data = real_array(array)
    dims = array.dims if is_xarray(array) else ()
    order = filtered_axes_last(dims, data.shape, bank.ndim)
    moved = (0, *(axis + 1 for axis in order))
    if out is not None:
        _check_out(out, (len(bank), *data.shape), data)
    halo = tuple(n // 2 for n in bank.size)
    job = direct if method == "direct" else FourierConvolution(full_filters(bank), direct)
    stencil = Stencil("convolve", job, halo, len(bank), periodic=direct.mode == "wrap")
    result = stencil(data.transpose(order)[None], out=None if out is None else out.transpose(moved))
    result = result.transpose(np.argsort(moved).tolist()) if out is None else out
    return like(array, result, "filter", range(len(bank)), dims)


def count_multiplications(bank: Bank, shape: Sequence[int], *, method: str = "direct") -> int:
    """Count the multiplications that applying ``bank`` to an image of ``shape`` takes.

    This is the filter paper's Eq. 10 for a FilterBank, Eq. 12 for a SeparableBank without weights,
    Eq. 13 for one with weights, and Eq. 11 (one transform of the whole image, c = 2) for
    ``method="fft"``.
    """
    check_bank(bank)
    if not isinstance(shape, Sequence) or len(shape) != bank.ndim:
        raise InputError(f"shape is {shape!r}, but must be {bank.ndim} lengths, as the bank has.")
    lengths = [whole_number("a length in shape", n) for n in shape]
    if one_of("method", method, METHODS) == "fft":
        bits = sum((n + taps - 2).bit_length() for n, taps in zip(lengths, bank.size, strict=True))
        transform = 2 * bits * 2**bits
        return 3 * (transform + len(bank) * (2**bits + transform))
    if isinstance(bank, FilterBank):
        return math.prod(lengths) * bank.filters.size
    combining = 0 if bank.weights is None else bank.weights.size
    return math.prod(lengths) * (bank.rank * sum(bank.size) + combining)


def direct_convolution(bank: Bank, mode: str, cval: float, threads: int) -> DirectConvolution:
    """Check the options, and compile the bank for the kernel."""
    if not isinstance(cval, Real):
        raise InputError(f"cval is {cval!r}, but must be a number.")
    return DirectConvolution(
        program_for([bank]), parse_mode(mode), float(cval), whole_number("threads", threads)
    )


def check_bank(bank: object) -> None:
    """Refuse anything that the kernel cannot apply."""
    if not isinstance(bank, FilterBank | SeparableBank):
        raise InputError(
            f"bank is a {type(bank).__name__}, but must be a FilterBank or a SeparableBank. "
            "Wrap an array (J, *size) in sepdask.FilterBank, or read a file with sepdask.load."
        )
    if bank.ndim not in (2, 3):
        raise InputError(
            f"The bank's filters are {bank.ndim}D, but must be 2D or 3D to be applied."
        )


def program_for(banks: Sequence[Bank], layers: Sequence[Layer] = ()) -> Program:
    """The program that applies one bank to each channel, then ``layers`` to all the responses."""
    separable = [bank for bank in banks if isinstance(bank, SeparableBank)]
    if not separable:
        filters = [bank.filters for bank in banks if isinstance(bank, FilterBank)]
        return Program.full(np.stack(filters), layers)
    factors = [np.stack(axis) for axis in zip(*(bank.factors for bank in separable), strict=True)]
    weights = [bank.weights for bank in separable if bank.weights is not None]
    if not weights:
        return Program.separable(factors, layers)
    (n, rank), channels = weights[0].shape, range(len(weights))
    mixing = np.zeros((len(weights) * rank, len(weights) * n), np.float32)
    for c in channels:
        mixing[c * rank : (c + 1) * rank, c * n : (c + 1) * n] = weights[c].T
    combine = Layer(mixing, np.zeros(mixing.shape[1], np.float32), rectify=False)
    return Program.separable(factors, [combine, *layers])


def filtered_axes_last(dims: Sequence[Any], shape: Sequence[int], ndim: int) -> list[int]:
    """The order of axes that puts the ``ndim`` filtered ones last."""
    dims = [axis_letter(d) or d for d in dims]
    names = list("zyx"[-ndim:])
    if set(names) <= set(dims):
        return [i for i, d in enumerate(dims) if d not in names] + [dims.index(n) for n in names]
    if len(shape) != ndim or {"t", "c"} & set(dims):
        described = f"dims {tuple(dims)}" if dims else f"shape {tuple(shape)}"
        raise InputError(
            f"The bank is {ndim}D, but the array has {described}. Pass a {ndim}D array, "
            f"or an xarray.DataArray whose dims include {', '.join(names)}."
        )
    return list(range(ndim))


def _check_out(out: object, shape: tuple[int, ...], data: Any) -> None:
    if is_dask(data):
        raise InputError("out cannot be used with a lazy array. Store the result with dask.")
    wanted = f"a writable float32 NumPy array of shape {shape}"
    if not isinstance(out, np.ndarray):
        raise InputError(f"out is a {type(out).__name__}, but must be {wanted}.")
    if out.shape != shape or out.dtype != np.float32 or not out.flags.writeable:
        state = "" if out.flags.writeable else "read-only "
        raise InputError(f"out is {state}{out.dtype} of shape {out.shape}, but must be {wanted}.")
    if np.shares_memory(out, data):
        raise InputError("out shares memory with the input. Give it an array of its own.")
