"""The declarations of `segment` and `threshold`."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Literal

from sepdask.jobs.declaration.base import declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Channels, ImageInput, ModelInput, ZarrOutput
from sepdask.jobs.declaration.types import Threshold as OptionalThreshold
from sepdask.jobs.declaration.values import check_threshold
from sepdask.jobs.declaration.writing import WritingJob

if TYPE_CHECKING:
    from sepdask.engine.prepared import PreparedJob
    from sepdask.engine.run import JobReport


class Segment(WritingJob["JobReport"]):
    """Apply a model to an image of any size, and write OME-Zarr.

    The result does not depend on the blocks or the cluster, and a region equals that part of the
    full run. Running the same job again resumes it, or does nothing if it is finished.
    """

    image: ImageInput
    """The image. A time series goes frame by frame, and with a 2D model a stack slice by slice."""
    model: ModelInput
    """A model from train."""
    out: ZarrOutput
    """The OME-Zarr to write."""
    _: KW_ONLY
    mask: ImageInput = None
    """An image of the same field, perhaps coarser. Where it is 0, so is the result."""
    channel: Channels = None
    """The image's channel, by name or by index from 0, for each one that the model reads."""
    threshold: OptionalThreshold = None
    """The probability at which a voxel is no longer background, in place of the model's."""
    probabilities: Literal["uint8", "float32", "none"] = "uint8"
    """How to store probabilities: uint8 is round(255 p). With none, the image is the labels."""
    uncertainty: bool = False
    """Add a channel to the probabilities that is bright where more labels would help."""
    renormalise: bool | None = None
    """Whether to undo another gain or offset than in training. By default that is decided from
    the image, and one that cannot be matched is refused. Either value overrides the refusal."""
    resample: bool = True
    """Fit an image of another voxel size to the model. The result has the image's resolution."""
    skip_background: bool = True
    """Let a network leave out its finest scales where the coarser ones are sure of background."""
    skip_nan: bool = False
    """Voxels within the filters' reach of NaN or infinity count as outside the mask."""

    def prepare(self) -> "PreparedJob[JobReport]":
        from sepdask.jobs.segment.task import prepare

        return prepare(self)


class Threshold(WritingJob["JobReport"]):
    """Label stored probabilities again at another threshold, without filtering again.

    From float32 probabilities, the result equals a fresh run's bit for bit. From uint8, a label
    can differ only where rounding moved a probability across the threshold, or tied two classes.
    """

    image: ImageInput
    """An output that holds probabilities. Its mask still holds."""
    threshold: Annotated[float, Option("P", check=check_threshold)]
    """The new threshold, above 0 and up to 1."""
    out: ZarrOutput
    """The OME-Zarr to write."""
    _: KW_ONLY
    labels_only: bool = False
    """Do not copy the probabilities: the image is the labels."""

    def prepare(self) -> "PreparedJob[JobReport]":
        from sepdask.jobs.segment.threshold import prepare

        return prepare(self)


segment = declare(Segment, "segment")
threshold = declare(Threshold, "threshold")
