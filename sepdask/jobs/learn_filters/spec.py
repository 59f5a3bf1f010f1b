"""The declaration of `learn_filters`."""

from dataclasses import KW_ONLY
from typing import Annotated

from sepdask.jobs.declaration.base import JobSpec, declare
from sepdask.jobs.declaration.groups import ClusterOptions, InputOptions
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Bank, Channels, ImageInputs, Masks, Seed, Shape, StrPath


class LearnFilters(JobSpec[Bank], InputOptions, ClusterOptions):
    """Learn filters by convolutional sparse coding of patches sampled from the images.

    The filters are centred, have norm 1 and come most used first. The bank's ``history`` is the
    objective at each iteration.
    """

    images: ImageInputs
    """An image of any size, or a list of them."""
    _: KW_ONLY
    n_filters: int | None = None
    """How many filters to learn. By default 121 in 2D and 49 in 3D."""
    size: Shape = None
    """The filters' size. By default 21 in 2D and 13 in 3D, and less where voxels are longer."""
    separable: bool = False
    """Drive the filters to rank one while they are learned, and return a `SeparableBank`."""
    masks: Masks = None
    """For each image, learn only where this is not zero."""
    channel: Channels = None
    """The channels that give patches, all to the same bank. By default all."""
    seed: Seed = 0
    """The seed of every random choice."""
    checkpoint: Annotated[StrPath | None, Option("FILE", place="output")] = None
    """A file that keeps the progress of learning, from which the same call resumes."""

    def execute(self) -> Bank:
        from sepdask.jobs.learn_filters.job import run

        return run(self)


learn_filters = declare(LearnFilters, "learn_filters", command=False)
