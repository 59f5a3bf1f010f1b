"""Compilation: the vector width of the target CPU, and a disk cache that cannot go stale."""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import config
from numba.core.registry import cpu_target

TARGET = cpu_target.target_context.codegen().magic_tuple()  # triple, CPU name, features

_CACHES = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
_KERNELS = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from sepdask\.kernels([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def _lanes(features: list[str]) -> int:
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


LANES = _lanes(TARGET[2].split(","))
"""How many float32 values one vector register holds. Results never depend on it."""


@cache
def _source_digest(path: Path) -> str:
    """A digest of a kernel module and of the kernel modules that it imports."""
    source = path.read_text(encoding="utf-8")
    parts = [source, *map(_source_digest, _imported_files(source))]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _imported_files(source: str) -> Iterator[Path]:
    """The files under ``kernels`` that ``source`` imports, or imports names from."""
    for module, names in _IMPORT.findall(source):
        stem = _KERNELS.joinpath(*module.split("."))
        for candidate in (stem, *(stem / name for name in re.findall(r"\w+", names))):
            if (path := candidate.with_suffix(".py")).is_file():
                yield path


def cache_folder(function: Callable[..., Any]) -> Path:
    """Where the compiled code of ``function`` is kept."""
    # numba notices changes to a function's own file only, and nodes with different CPUs can
    # race for one index. So each version of the code gets a folder for each CPU.
    key = f"{_source_digest(Path(inspect.getfile(function)))} {TARGET} {numba.__version__}"
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(_CACHES)  # noqa: PTH111
    root = getattr(config, "CACHE_DIR", "") or home
    return Path(root, "sepdask", hashlib.sha256(key.encode()).hexdigest()[:16])


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, without the GIL or fast-math, and cache on disk where possible."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    settings = vars(config)
    usual = settings["CACHE_DIR"]
    settings["CACHE_DIR"] = str(cache_folder(function))
    try:
        with suppress(RuntimeError):  # nowhere is writable, so each process compiles
            compiled.enable_caching()
    finally:
        settings["CACHE_DIR"] = usual
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call; it is compiled and cached as part of them."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", **options)(function)
