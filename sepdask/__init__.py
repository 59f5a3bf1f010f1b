"""Segment very large microscopy images with learned separable filters.

The names in ``__all__`` are public; every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sepdask._version import __version__

if TYPE_CHECKING:
    from sepdask.engine.planning.plan import Plan
    from sepdask.errors import InputError, SepdaskError, SepdaskWarning, StoppedError
    from sepdask.filters.approximation import approximate
    from sepdask.filters.banks import FilterBank, SeparableBank
    from sepdask.filters.convolution import convolve, count_multiplications
    from sepdask.filters.designed import flux_bank, gabor_bank, gaussian_bank
    from sepdask.filters.flux import oriented_flux
    from sepdask.filters.transformer import BankTransformer
    from sepdask.io.image.opening import open_image
    from sepdask.jobs.convert.job import convert
    from sepdask.jobs.denoise.job import denoise
    from sepdask.jobs.evaluate.job import evaluate
    from sepdask.jobs.evaluate.quality import psnr, ssim
    from sepdask.jobs.features import write_features
    from sepdask.jobs.inspect.verify import verify
    from sepdask.jobs.inspect.write_report import write_report
    from sepdask.jobs.measure.objects.job import label_objects
    from sepdask.jobs.measure.tubes.job import measure_tubes
    from sepdask.jobs.segment.job import segment
    from sepdask.jobs.segment.threshold import threshold
    from sepdask.jobs.train.job import train
    from sepdask.jobs.train.learn_dictionary import learn_dictionary
    from sepdask.jobs.train.learn_filters import learn_filters
    from sepdask.jobs.train.separate_network import separate_network
    from sepdask.learn.dictionary.similarity import dictionary_similarity
    from sepdask.models.denoising.dictionaries import (
        Dictionary,
        KroneckerDictionary,
        RankOneDictionary,
    )
    from sepdask.models.loading import load
    from sepdask.models.model import Model
    from sepdask.report.banks import plot_bank, plot_error_by_rank
    from sepdask.report.curves import plot_curves

__all__ = [
    "BankTransformer",
    "Dictionary",
    "FilterBank",
    "InputError",
    "KroneckerDictionary",
    "Model",
    "Plan",
    "RankOneDictionary",
    "SeparableBank",
    "SepdaskError",
    "SepdaskWarning",
    "StoppedError",
    "__version__",
    "approximate",
    "convert",
    "convolve",
    "count_multiplications",
    "denoise",
    "dictionary_similarity",
    "evaluate",
    "flux_bank",
    "gabor_bank",
    "gaussian_bank",
    "label_objects",
    "learn_dictionary",
    "learn_filters",
    "load",
    "measure_tubes",
    "open_image",
    "oriented_flux",
    "plot_bank",
    "plot_curves",
    "plot_error_by_rank",
    "psnr",
    "segment",
    "separate_network",
    "ssim",
    "threshold",
    "train",
    "verify",
    "write_features",
    "write_report",
]

# Imported on first use, so that the command line starts without numba, dask or zarr.
_HOMES = {
    "BankTransformer": "filters.transformer",
    "Dictionary": "models.denoising.dictionaries",
    "FilterBank": "filters.banks",
    "InputError": "errors",
    "KroneckerDictionary": "models.denoising.dictionaries",
    "Model": "models.model",
    "Plan": "engine.planning.plan",
    "RankOneDictionary": "models.denoising.dictionaries",
    "SeparableBank": "filters.banks",
    "SepdaskError": "errors",
    "SepdaskWarning": "errors",
    "StoppedError": "errors",
    "approximate": "filters.approximation",
    "convert": "jobs.convert.job",
    "convolve": "filters.convolution",
    "count_multiplications": "filters.convolution",
    "dictionary_similarity": "learn.dictionary.similarity",
    "denoise": "jobs.denoise.job",
    "evaluate": "jobs.evaluate.job",
    "flux_bank": "filters.designed",
    "gabor_bank": "filters.designed",
    "gaussian_bank": "filters.designed",
    "label_objects": "jobs.measure.objects.job",
    "learn_dictionary": "jobs.train.learn_dictionary",
    "learn_filters": "jobs.train.learn_filters",
    "load": "models.loading",
    "measure_tubes": "jobs.measure.tubes.job",
    "open_image": "io.image.opening",
    "oriented_flux": "filters.flux",
    "plot_bank": "report.banks",
    "plot_curves": "report.curves",
    "plot_error_by_rank": "report.banks",
    "psnr": "jobs.evaluate.quality",
    "segment": "jobs.segment.job",
    "separate_network": "jobs.train.separate_network",
    "ssim": "jobs.evaluate.quality",
    "threshold": "jobs.segment.threshold",
    "train": "jobs.train.job",
    "verify": "jobs.inspect.verify",
    "write_features": "jobs.features",
    "write_report": "jobs.inspect.write_report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sepdask' has no attribute {name!r}")
    return getattr(import_module(f"sepdask.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
