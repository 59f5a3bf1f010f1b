"""The declaration of `write_features`."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated

from sepdask.engine.task import BlockTask
from sepdask.jobs.declaration.base import declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Bank, Channels, ImageInput, Model, StrPath, ZarrOutput
from sepdask.jobs.declaration.writing import BlockJob

if TYPE_CHECKING:
    from sepdask.io.image.image import Image


def _load(path: str) -> object:
    from sepdask.jobs.features.task import load_bank_or_model

    return load_bank_or_model(path)


class WriteFeatures(BlockJob):
    """Write the responses of an image of any size to a bank, as OME-Zarr.

    The output is float32, with a channel for each filter of each of the image's channels in turn.
    """

    image: ImageInput
    """The image. A 2D bank filters a stack slice by slice."""
    bank: Annotated[Bank | Model | StrPath, Option("FILE", place="input", load=_load)]
    """A bank, which gives what convolve does; or a model, which gives what its classifier sees."""
    out: ZarrOutput
    """The OME-Zarr to write."""
    _: KW_ONLY
    channel: Channels = None
    """Only these channels, by name or by index from 0. By default all, or those of a model."""
    renormalise: bool | None = None
    """With a model: whether to undo another gain or offset than in training, as for segment."""

    def task(self, image: "Image") -> BlockTask:
        from sepdask.jobs.features.task import task_for

        return task_for(self, image)


write_features = declare(WriteFeatures, "write_features", command="features")
