"""The declaration of `denoise`."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, Literal

from sepdask.jobs.declaration import values
from sepdask.jobs.declaration.base import Summary, declare
from sepdask.jobs.declaration.parameters import Check, Option
from sepdask.jobs.declaration.types import (
    Channels,
    DType,
    ImageInput,
    Seed,
    Shape,
    StrPath,
    load_saved,
)
from sepdask.jobs.declaration.writing import WritingJob

if TYPE_CHECKING:
    from sepdask.engine.prepared import PreparedJob
    from sepdask.engine.run import JobReport


def _for_each_channel(metavar: str, check: Check) -> Option:
    each = values.one_or_list(check)
    return Option(metavar, parse=values.parse_floats, is_repeated=True, toml=each)


class Denoise(WritingJob[Any]):
    """Denoise each channel of each frame of an image of any size.

    With ``out``, it writes OME-Zarr and returns a report. Without it, it returns the same kind of
    array as ``image``: NumPy (denoised on ``workers`` threads), lazy dask or xarray. Chunks and
    blocks never change the result. For a region, the noise and the dictionary still come from
    the whole image.
    """

    keeps_shape = True

    image: ImageInput
    """The image."""
    _: KW_ONLY
    out: Annotated[
        StrPath | None, Option("OUT.ome.zarr", place="output", is_required_flag=True)
    ] = None
    """The OME-Zarr to write."""
    noise: Literal["auto", "gaussian", "poisson"] = "auto"
    """The kind of noise, by default chosen from the image. Poisson noise grows with brightness."""
    sigma: Annotated[Any, _for_each_channel("S", values.check_not_negative)] = None
    """Gaussian noise's standard deviation, for all channels or for each. Estimated by default."""
    gain: Annotated[Any, _for_each_channel("G", values.check_not_negative)] = None
    """Photon noise's levels for each photon, for all channels or each. Estimated by default."""
    offset: Annotated[Any, _for_each_channel("V", values.check_number)] = None
    """The level at which photon noise has no variance. Estimated by default."""
    dictionary: Annotated[Any, Option("FILE", place="input", load=load_saved)] = None
    """A dictionary, or a separable bank that approximates one. By default one is learned."""
    method: Literal["ksvd", "rank1", "kronecker"] | None = None
    """How to learn the dictionary. By default ksvd."""
    stride: Shape = None
    """The step between patches: 1 in 2D and 2 in 3D by default. Larger is faster and less exact."""
    refine: bool = True
    """Add coarser scales and a Wiener filter to the papers' method. Slower, and more exact."""
    mask: ImageInput = None
    """Where this is 0, values are neither used nor changed, and may be NaN."""
    skip_nan: bool = False
    """NaN and infinity count as outside the mask."""
    channel: Channels = None
    """Denoise and write only these channels, by name or by index from 0."""
    dtype: DType = None
    """The result's type, if not the image's. It must hold the values, which are not rescaled."""
    seed: Seed = 0
    """The seed of every random choice."""

    def execute(self) -> Any:
        if self.out is not None:
            return super().execute()
        from sepdask.jobs.denoise.arrays import denoise_array

        return denoise_array(self)

    def prepare(self) -> "PreparedJob[JobReport]":
        from sepdask.jobs.denoise.task import prepare

        return prepare(self)

    def summarise_results(self, report: "JobReport") -> Summary:
        from sepdask.engine.worker import own_attributes

        noise = own_attributes(report.output)["noise"]
        described = (", ".join(f"{name} {n:.5g}" for name, n in each.items()) for each in noise)
        lines = [f"Noise in channel {number}: {text}" for number, text in enumerate(described)]
        return Summary({"noise": noise}, lines)


denoise = declare(Denoise, "denoise")
