"""One thread for each task in BLAS, OpenMP, numba and Blosc, on any cluster.

The caps last only while our tasks run, so that a user's workers are left as they were,
even by a job that is killed.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any

from numcodecs import blosc
from threadpoolctl import ThreadpoolController


@lru_cache(maxsize=1)
def _libraries(n_modules: int) -> list[Any]:
    """Find the loaded thread pools. That takes milliseconds, so is cached until an import."""
    return ThreadpoolController().lib_controllers


def _cap(library: Any, undo: ExitStack) -> None:
    if (threads := library.num_threads) not in (1, None):
        undo.callback(_set_threads, library, threads)
        _set_threads(library, 1)


def _set_threads(library: Any, threads: int) -> None:
    # Newer threadpoolctl ignores all threads but the first that set OpenBLAS, until it lets go.
    let_go = getattr(library, "clear_controlling_thread", lambda force: None)
    let_go(force=True)
    library.set_num_threads(threads)
    let_go(force=False)


def _counts_by_thread(library: Any) -> bool:
    layer = getattr(library, "threading_layer", None)
    return library.internal_api in ("openmp", "mkl") or layer == "openmp"


class _ProcessCaps:
    """Settings of the whole process, which the last task to finish restores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks = 0
        self._undo = ExitStack()

    def enter(self, libraries: list[Any]) -> None:
        with self._lock:
            if not self._tasks:
                self._undo.callback(setattr, blosc, "use_threads", blosc.use_threads)
                blosc.use_threads = False
            self._tasks += 1
            for library in libraries:
                _cap(library, self._undo)

    def leave(self) -> None:
        with self._lock:
            self._tasks -= 1
            if not self._tasks:
                self._undo.close()


_PROCESS = _ProcessCaps()


@contextmanager
def single_threaded() -> Iterator[None]:
    """Limit each library to one thread inside the ``with`` block."""
    libraries = _libraries(len(sys.modules))
    with ExitStack() as undo:
        for library in filter(_counts_by_thread, libraries):
            _cap(library, undo)
        if numba := sys.modules.get("numba"):
            # Asking for the count would start a pool, which our own kernels never need.
            with suppress(ValueError, AttributeError):
                numba.threading_layer()
                undo.callback(numba.set_num_threads, numba.get_num_threads())
                numba.set_num_threads(1)
        undo.callback(_PROCESS.leave)
        _PROCESS.enter([library for library in libraries if not _counts_by_thread(library)])
        yield
