"""What a model has learned about single objects, from labels that number each one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from sepdask.errors import InputError, whole_number
from sepdask.models.limits import MAX_REACH

SEPARATION = "separation"
"""The name of a network's output that is 1 at an object's centre and falls to 0 at its border."""


@dataclass(frozen=True)
class Instances:
    """How `objects` splits a segmentation, and what it drops. Sizes are in voxels.

    An object's peak in the separation, which is stored from 0 to 255, reaches ``min_peak`` and
    stands ``depth`` over any pass to a higher voxel within ``reach`` along each axis. ``f1`` is
    what that scored on the training labels.
    """

    min_size: int
    median_size: int
    reach: tuple[int, ...]
    depth: int = 20
    min_peak: int = 0
    f1: float | None = None

    def __post_init__(self) -> None:
        whole_number("the least size", self.min_size, minimum=0, maximum=2**40)
        whole_number("the median size", self.median_size, maximum=2**40)
        whole_number("the depth", self.depth, maximum=255)
        whole_number("the least peak", self.min_peak, minimum=0, maximum=255)
        reach = tuple(whole_number("a reach", n, maximum=MAX_REACH) for n in self.reach)
        object.__setattr__(self, "reach", reach)
        if len(reach) not in (2, 3) or not 0 <= (self.f1 or 0) <= 1:
            raise InputError("the description of the objects is not valid")

    def __str__(self) -> str:
        text = (
            f"usually {self.median_size:,} voxels, and specks under {self.min_size:,} are dropped"
        )
        return text if self.f1 is None else f"{text}; F1 {self.f1:.3f} in the training images"

    def enlarged(self, steps: tuple[float, ...]) -> Instances:
        """For an image that has ``steps`` voxels along each axis for one of the model's."""
        pairs, volume = zip(self.reach, steps, strict=True), math.prod(steps)
        return replace(
            self,
            min_size=round(self.min_size * volume),
            median_size=math.ceil(self.median_size * volume),
            reach=tuple(min(math.ceil(n * step), MAX_REACH) for n, step in pairs),
        )

    @property
    def reach_in_3d(self) -> tuple[int, ...]:
        """Along z, y and x. A 2D model's objects may be taken from a stack."""
        return (max(self.reach), *self.reach)[-3:]
