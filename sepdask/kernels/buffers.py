"""Large arrays whose memory one block leaves to the next.

The system clears each page that is new to the process, which can cost more than decoding it.
"""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sepdask.geometry import Shape

_LEAST_BYTES = 32 * 2**20  # malloc reuses smaller arrays by itself

_spares: ContextVar[list[np.ndarray] | None] = ContextVar("spares", default=None)


class Buffers:
    """Keeps each thread's freed arrays until it is itself freed. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._by_thread: dict[int, list[np.ndarray]] = {}

    def __reduce__(self) -> Any:
        return Buffers, ()

    @contextmanager
    def reusing(self) -> Iterator[None]:
        """Make `empty` and `zeros` reuse memory in this thread."""
        token = _spares.set(self._by_thread.setdefault(threading.get_ident(), []))
        try:
            yield
        finally:
            _spares.reset(token)


def empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """As `numpy.empty`."""
    found = _recycled(shape, np.dtype(dtype))
    return np.empty(shape, dtype) if found is None else found


def zeros(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """As `numpy.zeros`."""
    if (found := _recycled(shape, np.dtype(dtype))) is None:
        return np.zeros(shape, dtype)
    found.view(np.uint8).fill(0)
    return found


def _recycled(shape: Shape, dtype: np.dtype) -> np.ndarray | None:
    spares, count = _spares.get(), math.prod(shape)
    if spares is None or (size := count * dtype.itemsize) < _LEAST_BYTES:
        return None
    fitting = [(len(spare), i) for i, spare in enumerate(spares) if size <= len(spare) < 2 * size]
    if fitting:
        memory = spares.pop(min(fitting)[1])
    else:
        spares.clear()  # so that no more is held than was once in use together
        memory = np.empty(size, np.uint8)
    # Through a memoryview, so that every view of the result keeps this very array alive.
    owner = np.frombuffer(memory.data, dtype, count)
    weakref.finalize(owner, spares.append, memory).atexit = False
    return owner.reshape(shape)
