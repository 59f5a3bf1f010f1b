"""The declaration of `apply`."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from sepdask.engine.task import BlockTask
from sepdask.errors import whole_number
from sepdask.jobs.declaration import values
from sepdask.jobs.declaration.base import declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Channels, ImageInput, Shape, StrPath, ZarrOutput
from sepdask.jobs.declaration.writing import BlockJob

if TYPE_CHECKING:
    from sepdask.io.image.image import Image


def _load(path: str) -> object:
    from sepdask.jobs.apply.network import OnnxNetwork

    return OnnxNetwork.load(path)


_HALO = Option(
    "N|Z,Y,X", parse=values.parse_shape, toml=values.one_or_list(partial(whole_number, minimum=0))
)


class Apply(BlockJob):
    """Run an ONNX network, or in Python any function, over an image of any size.

    The function gets a NumPy array: a block with its halo, as far as the image goes, in the
    image's type. That has the spatial axes, after a channel axis if several channels are read.
    It returns an array of the same spatial shape, perhaps with channels first. Floats from 0 to 1
    count as probabilities, which `threshold` and `label_objects` accept.
    """

    image: ImageInput
    """The image. A time series goes frame by frame."""
    model: Annotated[Callable[[Any], Any] | StrPath, Option("NET.onnx", place="input", load=_load)]
    """An ONNX file, which gets the image's values unscaled. In Python, also a function."""
    out: ZarrOutput
    """The OME-Zarr to write."""
    _: KW_ONLY
    halo: Annotated[int | Sequence[int], _HALO]
    """How far the function looks from each voxel. With two lengths, or a 2D network, a stack
    goes slice by slice."""
    mask: ImageInput = None
    """An image of the same field, perhaps coarser. Where it is 0, so is the result."""
    channel: Channels = None
    """Give the function only these channels, by name or by index from 0."""
    activation: Literal["sigmoid", "softmax"] | None = None
    """Turn the result, which is logits, into probabilities."""
    labels: bool = False
    """The result is labels, so coarser levels pick one of them in place of the mean."""
    tile: Shape = None
    """The most that is computed in one call, less the halo. Smaller takes less memory."""
    check_halo: bool = True
    """Refuse a halo with which the blocks' borders would show, as found on a sample."""
    version: Annotated[str | None, Option("TEXT")] = None
    """What identifies the function when the job is resumed, in place of its code and data."""

    def task(self, image: "Image") -> BlockTask:
        from sepdask.jobs.apply.task import task_for

        return task_for(self, image)


apply = declare(Apply, "apply")
