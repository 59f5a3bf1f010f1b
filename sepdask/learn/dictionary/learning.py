"""Learn a dictionary: code the patches, update the atoms, replace the idle ones, and repeat."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from distributed import Client

from sepdask.cluster.executor import Partitions
from sepdask.cluster.progress import progress as progress_bar
from sepdask.geometry import Shape
from sepdask.io.image.image import Image
from sepdask.learn.dictionary.atoms import default_size, first_dictionary, replace_idle
from sepdask.learn.dictionary.partitions import Coding, ExactRounds, SummedRounds
from sepdask.learn.dictionary.samples import PatchCriteria, Transform, sample_partitions
from sepdask.learn.dictionary.updates import assemble
from sepdask.models.denoising.dictionaries import AnyDictionary

METHODS = ("ksvd", "rank1", "kronecker")
UPDATES: dict[str, type[ExactRounds | SummedRounds]] = {
    "exact": ExactRounds,
    "summed": SummedRounds,
}
# Summed statistics grow with the square of the number of atoms.
MAX_SUMMED_ATOMS = 2048
_PATCHES, _SAMPLE_VOXELS = 2**16, 2**24
_ITERATIONS = 15
_NOISE_GAIN = 1.15


def fit_dictionary(
    client: Client | None,
    sources: Sequence[Image],
    masks: Sequence[Image | None],
    *,
    channels: Sequence[int],
    method: str,
    sigma: float | None,
    seed: int,
    size: Shape | None = None,
    n_atoms: int | None = None,
    sparsity: int | None = None,
    n_patches: int | None = None,
    iterations: int | None = None,
    update: str | None = None,
    transform: Transform | None = None,
    progress: bool = False,
) -> AnyDictionary:
    """Learn a dictionary from images, each with a mask or None. Without a client, run here.

    ``transform`` is applied to each value first, and ``sigma`` is the noise after it. If no patch
    rises above the noise, the result is the overcomplete DCT, with an empty history.
    """
    size = size or default_size([source.spatial_shape for source in sources])
    voxels = math.prod(size)
    error = voxels * (_NOISE_GAIN * (sigma or 0.0)) ** 2
    # Any dictionary explains a patch with as many atoms as voxels, and so learns nothing.
    sparsity = sparsity or max(voxels // (2 if error else 8), 1)
    start = first_dictionary(method, size, n_atoms)
    partitions = sample_partitions(
        client,
        sources,
        masks,
        channels=channels,
        criteria=PatchCriteria(size, sigma or 0.0, error, transform),
        count=n_patches or min(_PATCHES, _SAMPLE_VOXELS // voxels),
        rng=np.random.default_rng(seed),
    )
    if not partitions:
        return start
    return refine(
        partitions,
        Coding(start, min(sparsity, len(start)), error or None),
        update=update or ("summed" if len(start) <= MAX_SUMMED_ATOMS else "exact"),
        iterations=iterations or _ITERATIONS,
        progress=progress,
    )


def refine(
    partitions: Partitions,
    coding: Coding,
    *,
    update: str,
    iterations: int,
    progress: bool = False,
) -> AnyDictionary:
    """Improve ``coding.dictionary`` on ``partitions``, which are arrays of patches."""
    rounds = UPDATES[update](partitions)
    dictionary, history = coding.dictionary, []
    method, size = dictionary.method, dictionary.size
    with progress_bar("Learning atoms", iterations, show=progress) as advance:
        for iteration in range(1, iterations + 1):
            factors, stats = rounds.improve(Coding(dictionary, coding.sparsity, coding.error))
            if coding.error:
                history.append(stats.usage.sum() / stats.n_patches)
            else:
                history.append(math.sqrt(stats.squared_error / stats.n_patches / math.prod(size)))
            if iteration < iterations:  # a new atom needs an update to shed its patch's noise
                factors = replace_idle(method, factors, stats.usage, stats.spares)
            dictionary = assemble(method, size, factors, history)
            advance(1)
    return dictionary
