"""The declaration of `find_tissue`."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, Literal

from sepdask.jobs.declaration.base import Summary, declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Channels, ImageInput, ZarrOutput
from sepdask.jobs.declaration.writing import WritingJob

if TYPE_CHECKING:
    from sepdask.engine.prepared import PreparedJob
    from sepdask.jobs.tissue.job import TissueReport


class FindTissue(WritingJob["TissueReport"]):
    """Make a coarse mask of the specimen, with which other jobs skip empty space.

    It needs no labels, and reads a coarse level if there is one. Only what looks like even
    background around the specimen is left out. If there is none, the mask keeps everything.
    """

    is_mask = True

    image: ImageInput
    """The image. Each frame of a time series gets its own mask."""
    out: ZarrOutput
    """The OME-Zarr to write, which is 1 in the tissue."""
    _: KW_ONLY
    channel: Channels = None
    """Only these channels, by name or by index from 0. By default, tissue in any is kept."""
    background: Literal["dark", "bright"] = "dark"
    """Whether empty space is darker than tissue, as in fluorescence, or brighter."""
    threshold: Annotated[float | None, Option("INTENSITY")] = None
    """The intensity between empty space and tissue. By default just beyond the background's."""
    margin: Annotated[int, Option("N", minimum=0)] = 1
    """How many of the mask's voxels to add around the tissue."""

    def prepare(self) -> "PreparedJob[TissueReport]":
        from sepdask.jobs.tissue.job import prepare

        return prepare(self)

    def numbers(self, result: "TissueReport") -> dict[str, Any]:
        return {"tissue_fraction": result.fraction}

    def summarise_results(self, report: "TissueReport") -> Summary:
        found = [] if report.fraction is None else [f"Tissue: {report.fraction:.1%} of the image"]
        return Summary({}, found)


find_tissue = declare(FindTissue, "find_tissue", command="tissue")
