"""Learn a dictionary of patches from images, without labels."""

import itertools
import math
import statistics
from typing import Any

from sepdask.cluster.connect import check_cluster
from sepdask.errors import InputError, whole_number
from sepdask.geometry import Shape
from sepdask.jobs.learn_dictionary.spec import LearnDictionary
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.learn.dictionary.atoms import count_atoms, default_size
from sepdask.learn.dictionary.learning import MAX_SUMMED_ATOMS, fit_dictionary
from sepdask.learn.noise import NoiseSample
from sepdask.models.denoising.dictionaries import AnyDictionary

_MAX_ATOMS = 2**16
_MAX_VOXELS = 4096
_MAX_ESTIMATES = 9


def run(spec: LearnDictionary) -> AnyDictionary:
    """Check the images and the settings, and learn the dictionary."""
    inputs = TrainingImages.open(spec.images, spec.masks, channel=spec.channel, **spec.reading)
    size = _patch_size(inputs, spec.size)
    n_atoms = _optional("n_atoms", spec.n_atoms, _MAX_ATOMS)
    count = count_atoms(spec.method, size, n_atoms)
    if spec.update == "summed" and count > MAX_SUMMED_ATOMS:
        raise InputError(
            f"The dictionary has {count} atoms, but update='summed' takes at most "
            f"{MAX_SUMMED_ATOMS}, as its sums grow with their square. Use update='exact'."
        )
    sparsity = _optional("sparsity", spec.sparsity, min(count, math.prod(size)))
    check_cluster(**spec.cluster)
    sigma = _typical_sigma(inputs) if spec.sigma is None and sparsity is None else spec.sigma
    read = [*inputs.sources, *inputs.masks]
    with spec.connect(read) as client:
        dictionary = fit_dictionary(
            client,
            inputs.sources,
            inputs.masks,
            channels=inputs.channels,
            method=spec.method,
            sigma=None if sigma is None else float(sigma),
            seed=spec.seed,
            size=size,
            n_atoms=n_atoms,
            sparsity=sparsity,
            n_patches=spec.n_patches,
            iterations=spec.iterations,
            update=spec.update,
            progress=spec.progress,
        )
    if not dictionary.history:
        raise InputError(
            "There is nothing to learn from: every patch that was sampled is constant, within the "
            "noise, masked or not finite. Check sigma, the channel and the masks, or give a crop "
            "that holds the specimen. Values below 1e-15 or above 1e15 must be rescaled."
        )
    return dictionary


def _optional(name: str, value: object, maximum: int) -> int | None:
    return None if value is None else whole_number(name, value, maximum=maximum)


def _patch_size(inputs: TrainingImages, size: Any) -> Shape:
    if size is None:
        return default_size([source.spatial_shape for source in inputs.sources])
    sides = inputs.bank_shape("n_atoms", None, size)[1]
    if not 2 <= math.prod(sides) <= _MAX_VOXELS:
        raise InputError(f"size is {size!r}, but a patch must have 2 to {_MAX_VOXELS} voxels.")
    for source in inputs.sources:
        if any(side > extent for side, extent in zip(sides, source.spatial_shape, strict=True)):
            raise InputError(
                f"size is {size!r}, but {source.name} is only {source.spatial_shape}. "
                "Give a size that fits, or leave it out."
            )
    return sides


def _typical_sigma(inputs: TrainingImages) -> float:
    """The median noise over the channels of a few images, evenly spaced in the list."""
    step = math.ceil(len(inputs.sources) / _MAX_ESTIMATES)
    images = zip(inputs.sources[::step], inputs.masks[::step], strict=True)
    pairs = itertools.product(images, inputs.channels)
    sigmas = [NoiseSample.of(source, mask, channel).sigma() for (source, mask), channel in pairs]
    return statistics.median([sigma for sigma in sigmas if sigma > 0] or [0.0])
