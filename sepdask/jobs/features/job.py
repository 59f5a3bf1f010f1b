"""A bank's responses to an image of any size, into OME-Zarr."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.job import Block, Job, Stage
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import JobReport
from sepdask.errors import InputError
from sepdask.filters.banks import Bank
from sepdask.filters.convolution import check_bank, direct_convolution
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.ome import image_attributes
from sepdask.jobs.convert.channel_display import plain_windows, sampled_windows, with_display
from sepdask.jobs.convert.copying import SHARD_BYTES
from sepdask.jobs.features.spec import WriteFeatures
from sepdask.jobs.segment.suitability import feeding_channels, warn_of_spacing
from sepdask.kernels.downsample import mean
from sepdask.kernels.separable.program import NUMERICS_VERSION
from sepdask.models.features import Features, Normalisation
from sepdask.models.loading import load
from sepdask.models.model import Model

_FLOAT = np.dtype(np.float32)
_SAMPLE_SIDE = {2: 128, 3: 24}


def prepare(spec: WriteFeatures) -> PreparedJob[JobReport]:
    """Open and check the image and the bank, and return the job."""
    out = spec.destination()
    if str(out.folder).lower().endswith((".tif", ".tiff")):
        raise InputError(
            f"out is {spec.out}, but features are written as OME-Zarr. End it in .ome.zarr, and "
            "convert that if you need a TIFF."
        )
    loaded = load_bank_or_model(spec.bank)
    whole = as_image(spec.image, **spec.reading)
    channels, features = _features_for(whole, loaded, spec.channel)
    if isinstance(loaded, Model):
        warn_of_spacing(loaded, whole)
    source = with_channels(whole, channels)
    filtering = _Filtering(source, OutputRegion.of(source, spec.region), features)
    names = _response_names(whole, channels, len(features.banks[0]))
    content = features.to_archive().to_bytes() + b"%d" % NUMERICS_VERSION
    asked = {
        "kind": "features",
        "image": out.fingerprint(source, "image"),
        "bank": hashlib.sha256(content).hexdigest(),
        **filtering.preview.record,
    }
    pyramid = out.pyramid(filtering.field)

    def define(windows: Estimates) -> Job:
        return Job(asked, filtering.work, partial(filtering.build, pyramid, names, windows))

    guess = partial(plain_windows, len(features))
    job = EstimatedJob(asked, guess, lambda _: filtering.windows(), define, (source,))
    return out.prepare(job, filtering.field)


def load_bank_or_model(bank: Any) -> Bank | Model:
    loaded: Any = load(bank) if isinstance(bank, str | os.PathLike) else bank
    if not isinstance(loaded, Model):
        check_bank(loaded)
    return loaded


def _features_for(
    image: Image, bank: Bank | Model, channel: Any
) -> tuple[tuple[int, ...], Features]:
    """The channels to read, and what to apply to them."""
    if isinstance(bank, Model):
        channels, features = feeding_channels(bank, image, channel), bank.features
    else:
        channels = channel_indices(image, channel)
        unchanged = Normalisation(np.zeros(len(channels)), np.ones(len(channels)))
        features = Features(unchanged, (bank,) * len(channels))
    if len(features.halo) > len(image.spatial_shape):
        raise InputError(
            f"The filters are 3D, but {image.name} is 2D. Use a 2D bank, or name the axes if they "
            "were misread (axes=, --axes)."
        )
    return channels, features


def _response_names(image: Image, channels: Sequence[int], n_filters: int) -> list[str]:
    known = image.channel_names or [f"channel {c}" for c in range(image.n_channels)]
    prefixes = [f"{known[c]} " for c in channels] if image.n_channels > 1 else [""]
    return [f"{prefix}filter {j}" for prefix in prefixes for j in range(n_filters)]


@dataclass(frozen=True)
class _Filtering:
    """The output covers a box of ``image``, and takes its context from around that."""

    image: Image
    preview: OutputRegion
    features: Features

    @property
    def field(self) -> Image:
        return cropped(self.image, self.preview.box)

    @property
    def halo(self) -> Shape:
        return (0, *self.features.halo)[-len(self.image.spatial_shape) :]

    @property
    def work(self) -> MemoryModel:
        def compute_on(sample: Image) -> Any:
            return replace(self, image=sample, preview=OutputRegion.of(sample)).compute

        work = MemoryModel.of(
            TimingSample(self.image, compute_on),
            None,
            self.features,
            channels=range(self.image.n_channels),
            halo=self.halo,
            written_bytes=len(self.features) * _FLOAT.itemsize,
        )
        held = work.read_bytes + _FLOAT.itemsize  # with one channel, normalised
        return self.preview.share_of(replace(work, read_bytes=held, shard_bytes=SHARD_BYTES))

    def build(
        self, pyramid: Pyramid, names: Sequence[str], windows: Estimates, tiling: ShardLayout
    ) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        field, count = self.field, len(self.features)
        axes = "t" * ("t" in field.axes) + "c" + field.spatial_axes
        array = OutputArray("0", _FLOAT, axes, field.n_frames, count, field.spatial_shape, tiling)
        root = image_attributes(array, field, pyramid.steps, "features")
        first = Stage("features", (array,), self.work, self.compute)
        stages = pyramid.stages(first, [[mean] * count])
        return stages, {"": with_display(root, names, windows, ("FFFFFF",))}

    def windows(self) -> Estimates:
        def middle_of(frame: int, cell: Region) -> np.ndarray:
            shape = np.minimum(cell.shape, _SAMPLE_SIDE[len(cell.shape)])
            corner = (cell.start + (cell.shape - shape) // 2).tolist()
            middle = Region.whole(shape.tolist()).shifted(corner)
            return next(self.compute(Block(frame, {0: middle})))[0]

        return sampled_windows(self.field, middle_of, len(self.features), _FLOAT)

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        block = self.preview.in_image(block)
        outer = self._context(block.region)
        data = self.image.read(outer, frame=block.frame)
        for shard in block.shards.values():
            around = self._context(shard)
            wanted = shard.relative_to(around)
            yield [self._responses(data[:, *around.relative_to(outer).slices], wanted)]

    def _context(self, region: Region) -> Region:
        return region.grown(self.halo, self.image.spatial_shape)

    def _responses(self, data: np.ndarray, region: Region) -> np.ndarray:
        """Not by `Features.sweep`, which refuses NaN. Here it spreads, as in `convolve`."""
        banks, normalisation = self.features.banks, self.features.normalisation
        result = np.empty((len(banks), len(banks[0]), *region.shape), _FLOAT)
        for c, bank in enumerate(banks):
            values = data[c].astype(_FLOAT)
            values -= normalisation.offset[c]
            values *= normalisation.scale[c]
            apply = direct_convolution(bank, "reflect", 0.0, threads=1)
            if bank.ndim == values.ndim:
                apply(values[None], region, result[c])
                continue
            for z, plane in enumerate(values):
                apply(plane[None], Region(region.start[1:], region.stop[1:]), result[c, :, z])
        return result.reshape(-1, *region.shape)
