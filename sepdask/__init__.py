"""Segment very large microscopy images with learned separable filters.

The names in ``__all__`` are public; every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sepdask._version import __version__

if TYPE_CHECKING:
    from sepdask.errors import InputError, SepdaskError, SepdaskWarning, StoppedError
    from sepdask.filters.approximation import approximate
    from sepdask.filters.banks import FilterBank, SeparableBank
    from sepdask.filters.convolution import convolve
    from sepdask.io.images import open_image
    from sepdask.jobs.evaluate import evaluate
    from sepdask.jobs.learn_filters import learn_filters
    from sepdask.jobs.segment import segment
    from sepdask.jobs.train import train
    from sepdask.models.loading import load
    from sepdask.models.model import Model

__all__ = [
    "FilterBank",
    "InputError",
    "Model",
    "SeparableBank",
    "SepdaskError",
    "SepdaskWarning",
    "StoppedError",
    "__version__",
    "approximate",
    "convolve",
    "evaluate",
    "learn_filters",
    "load",
    "open_image",
    "segment",
    "train",
]

# Imported on first use, so that the command line starts without numba, dask or zarr.
_HOMES = {
    "FilterBank": "filters.banks",
    "InputError": "errors",
    "Model": "models.model",
    "SeparableBank": "filters.banks",
    "SepdaskError": "errors",
    "SepdaskWarning": "errors",
    "StoppedError": "errors",
    "approximate": "filters.approximation",
    "convolve": "filters.convolution",
    "evaluate": "jobs.evaluate",
    "learn_filters": "jobs.learn_filters",
    "load": "models.loading",
    "open_image": "io.images",
    "segment": "jobs.segment",
    "train": "jobs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sepdask' has no attribute {name!r}")
    return getattr(import_module(f"sepdask.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
