"""What the benchmarks share."""

import itertools
import os
import platform
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from sepdask import Model, SeparableBank
from sepdask.kernels.codegen.jit import LANES
from sepdask.learn.network.design import PRESETS
from sepdask.learn.network.initialisation import random_parameters
from sepdask.models.classifiers.dense import DenseClassifier
from sepdask.models.classifiers.network import NetworkClassifier, bank_taps
from sepdask.models.features import Features, Normalisation


def hardware():
    from llvmlite.binding import get_host_cpu_name

    return (
        f"{get_host_cpu_name()}, {32 * LANES}-bit vectors, {os.cpu_count()} cores, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


def data_folder():
    folder = os.environ.get("SEPDASK_DATA")
    if not folder:
        sys.exit("Set SEPDASK_DATA to the folder of public data sets (see docs/results/README.md).")
    return Path(folder)


def timed(function):
    """The result of a call, and its seconds."""
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def best_time(function, repeats=3):
    return min(timed(function)[1] for _ in range(repeats))


def times_in_turn(functions, rounds):
    """Seconds by name and round. Taking turns spreads a shared machine's slow spells evenly."""
    seconds = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            seconds[name].append(timed(function)[1])
    return {name: np.array(values) for name, values in seconds.items()}


def spread(values, form=".1f"):
    """The median, with the least and the greatest."""
    low, middle, high = np.quantile(values, [0, 0.5, 1])
    return f"{middle:{form}}" + f" ({low:{form}} to {high:{form}})" * (len(values) > 1)


def random_bank(size, rank, seed=0):
    rng = np.random.default_rng(seed)
    return SeparableBank([rng.standard_normal((rank, n)) / np.sqrt(n) for n in size])


def with_network(model, preset="multiscale", spacing=None):
    """The model with a preset's network on its bank. The parameters are random."""
    banks, rng = model.features.banks, np.random.default_rng(2)
    first, ndim = (len(banks), len(banks[0]), banks[0].size), banks[0].ndim
    network = PRESETS[preset, ndim].architecture(
        first, len(model.output_classes), spacing or (1,) * ndim, (512,) * ndim, None
    )
    parameters = random_parameters(network, bank_taps(banks), np.eye(len(model.features) + 1), rng)
    _, classifier = NetworkClassifier.from_parameters(network, parameters, preset)
    return replace(model, classifier=classifier)


def random_network(preset):
    """A 3D model of a preset, which costs what a trained one does."""
    sizes = PRESETS[preset, 3]
    return with_network(
        random_model((sizes.bank_size,) * 3, sizes.n_filters, (), 500, 0.01), preset
    )


def random_model(size, rank, hidden=(), offset=0.0, scale=1.0):
    """A two-class model that costs what a trained one of this shape does."""
    rng = np.random.default_rng(1)
    shapes = list(itertools.pairwise((rank, *hidden, 1)))
    weights = tuple(rng.standard_normal(shape) / np.sqrt(shape[0]) for shape in shapes)
    return Model(
        features=Features(Normalisation([offset], [scale]), (random_bank(size, rank),)),
        classifier=DenseClassifier(weights, tuple(np.zeros(n) for _, n in shapes)),
        n_channels=1,
        channels=(0,),
        classes=(0, 1),
        background=0,
        threshold=0.5,
    )
