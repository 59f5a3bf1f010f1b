"""How an image must be resampled for its objects to have the size that a model knows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sepdask.errors import InputError

if TYPE_CHECKING:
    from sepdask.models.model import Model

# Below the factor of 2 between pyramid levels, and above what differs between like objectives.
_TOLERANCE = 1.4
# Beyond these, the detail is lost, or more likely a unit is wrong.
_MAX_COARSER, _MAX_FINER = 4.2, 33


def resampling_steps(
    model: Model, voxel_size: Sequence[float] | None, name: str
) -> tuple[float, ...] | None:
    """The image's voxels for each of the model's, along the model's axes. None if that is 1.

    An image whose ``voxel_size`` is None is taken to be like the training images.
    """
    steps = np.array(model.downsampling or (1,) * len(model.axes), float)
    if model.voxel_size is not None and voxel_size is not None and all(voxel_size):
        found = np.abs(voxel_size[-len(model.axes) :])
        sizes = np.array(model.voxel_size_range or [model.voxel_size])
        finer, coarser = sizes.min(axis=0) / found, found / sizes.max(axis=0)
        if finer.max() > _MAX_FINER or coarser.max() > _MAX_COARSER:
            now, then = (" x ".join(f"{v:.4g}" for v in size) for size in (found, model.voxel_size))
            raise InputError(
                f"{name} has voxels of {now}, but the model was trained on {then}, which is too "
                "different to resample. If the file's spacing is wrong, give the right one "
                "(--voxel-size), or use its voxels as they are (resample=False, --no-resample). "
                "Otherwise train at this spacing."
            )
        steps *= np.where(np.maximum(finer, coarser) > _TOLERANCE, model.voxel_size / found, 1)
    rounded = tuple(steps.round(3).tolist())
    return None if set(rounded) == {1} else rounded
