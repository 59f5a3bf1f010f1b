"""The declaration of `learn_dictionary`."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Literal

from sepdask.jobs.declaration import values
from sepdask.jobs.declaration.base import JobSpec, declare
from sepdask.jobs.declaration.groups import ClusterOptions, InputOptions
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Channels, Count, ImageInputs, Masks, Seed, Shape

if TYPE_CHECKING:
    from sepdask.models.denoising.dictionaries import AnyDictionary


class LearnDictionary(JobSpec["AnyDictionary"], InputOptions, ClusterOptions):
    """Learn atoms, a few of which add up to any patch of the images less its mean.

    The dictionary's ``history`` has, for each iteration, the mean number of atoms in a patch, or
    with no ``sigma`` the RMS error of a voxel.
    """

    images: ImageInputs
    """An image of any size, or a list of them."""
    _: KW_ONLY
    method: Literal["ksvd", "rank1", "kronecker"] = "ksvd"
    """Free atoms, outer products of vectors, or all products of one vector from each axis's set."""
    n_atoms: Count = None
    """The number of atoms: 256 in 2D and 343 in 3D by default."""
    size: Shape = None
    """A patch's length, on all spatial axes or on each: 8 in 2D and 5 in 3D by default."""
    sigma: Annotated[float | None, Option("S", check=values.check_not_negative)] = None
    """A patch takes atoms until the rest is noise this strong. Estimated without ``sparsity``."""
    sparsity: Count = None
    """The most atoms that a patch takes."""
    n_patches: Count = None
    """How many patches to learn from. By default 65,536, or fewer if they are large."""
    iterations: Count = None
    """How many times to code the patches and update the atoms. By default 15."""
    update: Literal["exact", "summed"] | None = None
    """Refit each atom with its coefficients on one worker, or use only sums from each worker."""
    masks: Masks = None
    """One for each image. Only finite patches that lie wholly inside are used."""
    channel: Channels = None
    """The channels that give patches, all to the same dictionary. By default all."""
    seed: Seed = 0
    """The seed of every random choice."""

    def execute(self) -> "AnyDictionary":
        from sepdask.jobs.learn_dictionary.job import run

        return run(self)


learn_dictionary = declare(LearnDictionary, "learn_dictionary", command=False)
