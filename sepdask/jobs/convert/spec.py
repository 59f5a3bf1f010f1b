"""The declaration of `convert`."""

import os
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any

from sepdask.errors import InputError
from sepdask.jobs.declaration.base import Summary, declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Channels, ImageInput, StrPath
from sepdask.jobs.declaration.writing import WritingJob, report_fields

if TYPE_CHECKING:
    from sepdask.engine.prepared import PreparedJob
    from sepdask.engine.run import JobReport


def is_tiff(out: object) -> bool:
    """Whether ``out`` asks for OME-TIFF. Refuses the name of a plain TIFF."""
    name = os.fspath(out).lower() if isinstance(out, str | os.PathLike) else ""
    if name.endswith((".tif", ".tiff")) and not name.endswith((".ome.tif", ".ome.tiff")):
        raise InputError(f"out is {out}. End it in .ome.tif for OME-TIFF, or else in .ome.zarr.")
    return name.endswith((".tif", ".tiff"))


def _refuse_tiff(_name: str, out: Any) -> Any:
    if is_tiff(out):
        raise InputError("out is a TIFF, but a step writes OME-Zarr, which resumes.")
    return out


class Convert(WritingJob["JobReport"]):
    """Copy an image of any size to OME-Zarr with a pyramid, or to OME-TIFF.

    Values, type, axes, voxel size, origin, channel names and colours, and label images are kept.
    """

    keeps_shape = True

    image: ImageInput
    """The image."""
    out: Annotated[StrPath, Option("OUT.ome.zarr", place="output", toml=_refuse_tiff)]
    """The OME-Zarr to write; or an .ome.tif file, which one process writes in one go."""
    _: KW_ONLY
    channel: Channels = None
    """Only these channels, by name or by index from 0, in this order."""
    labels: bool = False
    """The values are labels, so coarser levels pick one of them in place of the mean."""

    def prepare(self) -> "PreparedJob[JobReport]":
        from sepdask.jobs.convert.job import prepare

        return prepare(self)

    def summarise(self, result: Any) -> Summary:
        if not is_tiff(self.out):
            return super().summarise(result)
        line = f"Wrote {result.output}: {result.voxels:,} voxels in {result.seconds:.1f} s"
        return Summary(report_fields(result), [line])


convert = declare(Convert, "convert")
