"""Learn a dictionary of patches from images, without labels."""

from __future__ import annotations

import itertools
import math
import statistics
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

from distributed import Client

from sepdask.cluster.connect import check_cluster, connect
from sepdask.errors import InputError, SepdaskWarning, check_bool, one_of, whole_number
from sepdask.geometry import Shape
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.learn.dictionary.atoms import count_atoms, default_size
from sepdask.learn.dictionary.learning import MAX_SUMMED_ATOMS, METHODS, UPDATES, fit_dictionary
from sepdask.learn.noise import estimate_sigma
from sepdask.models.denoising.dictionaries import AnyDictionary

_MAX_ATOMS = 2**16
_MAX_VOXELS = 4096
_MAX_ESTIMATES = 9


def learn_dictionary(
    images: Any,
    *,
    method: str = "ksvd",
    n_atoms: int | None = None,
    size: int | Sequence[int] | None = None,
    sigma: float | None = None,
    sparsity: int | None = None,
    n_patches: int | None = None,
    iterations: int | None = None,
    update: str | None = None,
    masks: Any = None,
    channel: int | Sequence[int] | None = None,
    axes: str | None = None,
    level: int | None = None,
    seed: int = 0,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> AnyDictionary:
    """Learn atoms, a few of which add up to any patch of ``images`` less its mean.

    ``images`` and ``masks`` are one item or a list, paired in order; an item is a path, a URL or
    an array of any size. Only finite patches that lie wholly inside the mask are used. Every
    ``channel`` (by default all) gives patches to the same dictionary.

    ``method`` is "ksvd" (free atoms), "rank1" (each atom an outer product of vectors) or
    "kronecker" (every product of one vector from each axis's set). ``size`` is one length or one
    for each spatial axis. The default is 256 atoms of 8² in 2D and 343 of 5³ in 3D.

    A patch takes atoms until what remains looks like noise of standard deviation ``sigma``, or
    it has ``sparsity`` of them. With neither given, ``sigma`` is estimated.

    ``update`` is "exact", which refits each atom with its coefficients on one worker, or
    "summed", which needs only sums from each worker. The dictionary's ``history`` has, for each
    iteration, the mean number of atoms in a patch, or with no ``sigma`` the RMS error of a voxel.
    """
    method = one_of("method", method, METHODS)
    update = None if update is None else one_of("update", update, tuple(UPDATES))
    inputs = TrainingImages.open(images, masks, channel=channel, axes=axes, level=level)
    sides = _patch_size(inputs, size)
    n_atoms = _optional("n_atoms", n_atoms, _MAX_ATOMS)
    count = count_atoms(method, sides, n_atoms)
    if update == "summed" and count > MAX_SUMMED_ATOMS:
        raise InputError(
            f"The dictionary has {count} atoms, but update='summed' takes at most "
            f"{MAX_SUMMED_ATOMS}, as its sums grow with their square. Use update='exact'."
        )
    sparsity = _optional("sparsity", sparsity, min(count, math.prod(sides)))
    n_patches, iterations = _optional("n_patches", n_patches), _optional("iterations", iterations)
    seed, progress = whole_number("seed", seed, minimum=0), check_bool("progress", progress)
    if sigma is not None and (
        isinstance(sigma, bool) or not isinstance(sigma, Real) or not 0 <= float(sigma) < math.inf
    ):
        raise InputError(
            f"sigma is {sigma!r}, but must be a finite number of at least 0, in the images' units."
        )
    check_cluster(client, workers=workers, scheduler=scheduler, memory=memory)
    if sigma is None and sparsity is None:
        sigma = _typical_sigma(inputs)

    read = [*inputs.sources, *inputs.masks]
    with connect(
        client, workers=workers, scheduler=scheduler, memory=memory, inputs=read
    ) as cluster:
        dictionary = fit_dictionary(
            cluster,
            inputs.sources,
            inputs.masks,
            channels=inputs.channels,
            method=method,
            sigma=None if sigma is None else float(sigma),
            seed=seed,
            size=sides,
            n_atoms=n_atoms,
            sparsity=sparsity,
            n_patches=n_patches,
            iterations=iterations,
            update=update,
            progress=progress,
        )
    if not len(dictionary.history):
        warnings.warn(
            "Every patch that was sampled is constant, within the noise, masked or not finite, so "
            "the atoms are cosines and were not learned. Check sigma, the channel and the masks, "
            "or give a crop that holds the specimen.",
            SepdaskWarning,
            stacklevel=2,
        )
    return dictionary


def _optional(name: str, value: object, maximum: int | None = None) -> int | None:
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
    """The median over the channels of a few images, evenly spaced."""
    step = math.ceil(len(inputs.sources) / _MAX_ESTIMATES)
    images = zip(inputs.sources[::step], inputs.masks[::step], strict=True)
    pairs = itertools.product(images, inputs.channels)
    sigmas = [estimate_sigma(source, mask, channel) for (source, mask), channel in pairs]
    return statistics.median([sigma for sigma in sigmas if sigma > 0] or [0.0])
