"""What `denoise` computes in each block, on a worker or in memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from distributed import Client

from sepdask.engine.blockwise import prepare_task
from sepdask.engine.estimates import Estimates
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.planning.memory import MemoryModel
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.run import JobReport
from sepdask.engine.task import BlockTask, OutputSpec, Piece
from sepdask.engine.worker import own_attributes
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import read_mask
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.image.views import channel_indices, with_channels
from sepdask.io.output.state import holds_output
from sepdask.jobs.denoise.settings import Settings
from sepdask.jobs.denoise.spec import Denoise
from sepdask.models.denoising.denoiser import SCRATCH_BYTES, ChannelData, Denoiser
from sepdask.overlap import is_xarray


def prepare(spec: Denoise) -> PreparedJob[JobReport]:
    """Open and check the image and the settings, and return the job."""
    out = spec.destination()
    task = task_for(spec)
    if not spec.overwrite and holds_output(out.folder):
        recorded = own_attributes(out.folder.location)["job"]
        task = replace(task, settings=task.settings.continuing(recorded))
    return prepare_task("denoise", task, out, spec.region)


def task_for(spec: Denoise) -> DenoiseTask:
    """Open the inputs and check the settings. An image in memory is checked for NaN at once."""
    declared = as_image(spec.image, axes=spec.axes, level=spec.level)
    mask = None
    if spec.mask is not None:
        mask = open_aligned(spec.mask, declared, "mask", axes=spec.axes, level=spec.level)
    image = as_image(declared, voxel_size=spec.voxel_size)
    image = with_channels(image, channel_indices(image, spec.channel))
    settings = Settings.parse(image, spec)
    task = DenoiseTask(image, settings, spec.skip_nan, spec.dry_run, spec.progress, mask=mask)
    if isinstance(spec.image.data if is_xarray(spec.image) else spec.image, np.ndarray):
        task.check_finite(OutputRegion.of(image, spec.region).box)
    return task


@dataclass(frozen=True)
class DenoiseTask(BlockTask):
    """Denoises a block. ``denoisers`` has one for each channel, once they are estimated."""

    settings: Settings
    skip_nan: bool
    dry_run: bool
    progress: bool
    denoisers: tuple[Denoiser, ...] = ()

    is_zero_outside_mask = False

    @property
    def dtype(self) -> np.dtype:
        return self.image.dtype if self.settings.dtype is None else self.settings.dtype

    @property
    def halo(self) -> Shape:
        return tuple(map(max, zip(*(denoiser.halo for denoiser in self.denoisers), strict=True)))

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec("denoised", self.dtype, self.image.sizes.get("c"))]

    def fingerprint(self) -> dict[str, Any]:
        skipping = {"skip_nan": True} if self.skip_nan else {}
        return {"dtype": self.dtype.name, **self.settings.fingerprint(), **skipping}

    def notes(self) -> dict[str, Any]:
        return {"noise": [asdict(denoiser.noise) for denoiser in self.denoisers]}

    def parameters(self) -> tuple[Denoiser, ...]:
        return self.denoisers

    def memory(self, usual: MemoryModel) -> MemoryModel:
        flags = self.skip_nan * (self.image.n_channels + 1)
        scratch = SCRATCH_BYTES[len(self.halo)]
        return replace(usual, read_bytes=usual.read_bytes + flags, scratch_bytes=scratch)

    @property
    def needs_estimates(self) -> bool:
        return True

    def placeholder_estimates(self) -> Estimates:
        return self.settings.placeholders(self.image, self.mask, for_timing=self.dry_run)

    def estimate(self, cluster: Callable[[], Client], region: Region) -> Estimates:
        return self.settings.estimate(self.image, self.mask, cluster, self.progress)

    def with_estimates(self, estimates: Estimates) -> Self:
        return replace(self, denoisers=self.settings.denoisers(estimates))

    def compute(self, piece: Piece) -> list[np.ndarray]:
        result = np.empty((len(piece.data), *piece.region.shape), self.dtype)
        self.fill(piece.around(self.halo), result)
        return [result]

    def fill(self, piece: Piece, out: np.ndarray, first_channel: int = 0, threads: int = 1) -> None:
        """Write the result to ``out``, for a piece that may hold only some of the channels."""
        for number, data in enumerate(self._channels(piece, first_channel)):
            self.denoisers[first_channel + number].fill(data, piece.region, out[number], threads)

    def check_finite(self, box: Region) -> None:
        """Refuse NaN or infinity in ``box``, unless it is masked or skipped."""
        for frame in range(self.image.n_frames):
            self._channels(self.piece(self.image.read(box, frame=frame), box, box, frame), 0)

    def piece(self, data: np.ndarray, box: Region, region: Region, frame: int) -> Piece:
        """The piece with this ``data`` in ``box``, and with the mask read there."""
        inside = None if self.mask is None else read_mask(self.mask, box, frame)
        return Piece(data, box, region, frame, inside)

    def _channels(self, piece: Piece, first: int) -> list[ChannelData]:
        image = self.image
        channels = [ChannelData(v, piece.mask, piece.box, image.spatial_shape) for v in piece.data]
        if self.skip_nan:
            return [data.where_finite() for data in channels]
        for number, data in enumerate(channels, first):
            place = {a: i for a, i in (("t", piece.frame), ("c", number)) if a in image.axes}
            data.check_finite(image.name, place)
        return channels
