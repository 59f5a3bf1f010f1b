"""The declaration of `write_features`."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated

from sepdask.jobs.declaration.base import declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Bank, Channels, ImageInput, Model, StrPath, ZarrOutput
from sepdask.jobs.declaration.writing import WritingJob

if TYPE_CHECKING:
    from sepdask.engine.prepared import PreparedJob
    from sepdask.engine.run import JobReport


def _load(path: str) -> object:
    from sepdask.jobs.features.job import load_bank_or_model

    return load_bank_or_model(path)


class WriteFeatures(WritingJob["JobReport"]):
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

    def prepare(self) -> "PreparedJob[JobReport]":
        from sepdask.jobs.features.job import prepare

        return prepare(self)


write_features = declare(WriteFeatures, "write_features", command="features")
