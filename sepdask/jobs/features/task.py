"""What `write_features` computes in each block."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from distributed import Client

from sepdask.engine.blockwise import TaskRunner
from sepdask.engine.estimates import Estimates
from sepdask.engine.job import Block
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.planning.memory import MemoryModel
from sepdask.engine.task import BlockTask, Groups, OutputSpec, Piece
from sepdask.errors import InputError
from sepdask.filters.banks import Bank
from sepdask.filters.convolution import check_bank, direct_convolution
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.io.output.arrays import OutputArray
from sepdask.jobs.convert.channel_display import plain_windows, sampled_windows, with_display
from sepdask.jobs.convert.copying import SHARD_BYTES
from sepdask.jobs.features.spec import WriteFeatures
from sepdask.kernels.separable.program import NUMERICS_VERSION
from sepdask.learn.adaptation import ImageAdapter, input_channels
from sepdask.models.features import Features, Normalisation
from sepdask.models.intensity.adaptation import Adaptation, refuse_unless_insisted
from sepdask.models.loading import load
from sepdask.models.model import Model
from sepdask.models.spacing import resampling_steps

_FLOAT = np.dtype(np.float32)
_SAMPLE_SIDE = {2: 128, 3: 24}


def task_for(spec: WriteFeatures, image: Image) -> FeaturesTask:
    """Check the bank against the image."""
    loaded = load_bank_or_model(spec.bank)
    channels, features = _features_for(image, loaded, spec.channel)
    adapter = None
    if isinstance(loaded, Model):
        given = None if spec.channel is None else channels
        adapter = ImageAdapter(loaded, image, None, given, spec.renormalise)
    elif spec.renormalise:
        raise InputError("renormalise needs a model: a bank has no training images to match.")
    names = _response_names(image, channels, len(features.banks[0]))
    return FeaturesTask(with_channels(image, channels), features, names, adapter)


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
        channels, features = input_channels(bank, image, channel), bank.features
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


def _check_spacing(adapter: ImageAdapter) -> None:
    """Refuse an image that `segment` would resample, as the classifier would see other values."""
    image = adapter.image
    with suppress(InputError):  # too different even for that
        if resampling_steps(adapter.model, image.voxel_size, image.name) is None:
            return
    sizes = " x ".join(f"{size:.4g}" for size in image.voxel_size or ()) or "unknown size"
    refuse_unless_insisted(
        f"{image.name} has voxels of {sizes}, and the model's filters are for others. "
        "Read a level that fits (--level), or correct the spacing (--voxel-size).",
        adapter.renormalise,
    )


def _response_names(image: Image, channels: Sequence[int], n_filters: int) -> list[str]:
    known = image.channel_names or [f"channel {c}" for c in range(image.n_channels)]
    prefixes = [f"{known[c]} " for c in channels] if image.n_channels > 1 else [""]
    return [f"{prefix}filter {j}" for prefix in prefixes for j in range(n_filters)]


@dataclass(frozen=True)
class FeaturesTask(BlockTask):
    """Filters a block. ``windows`` are the responses' default display ranges."""

    features: Features
    names: Sequence[str]
    adapter: ImageAdapter | None
    windows: Estimates | None = None
    adaptation: Adaptation | None = None

    @property
    def halo(self) -> Shape:
        return self.features.halo

    def fingerprint(self) -> dict[str, Any]:
        content = self.features.to_archive().to_bytes() + b"%d" % NUMERICS_VERSION
        renormalise = self.adapter and self.adapter.renormalise
        chosen = {} if renormalise is None else {"renormalise": renormalise}
        return {"bank": hashlib.sha256(content).hexdigest(), **chosen}

    @property
    def padding_fill(self) -> tuple[float, ...] | None:
        return self.adaptation.fill if self.adaptation else None

    def notes(self) -> dict[str, Any]:
        return self.adaptation.notes() if self.adaptation else {}

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec("features", _FLOAT, len(self.features))]

    def groups(self, arrays: Sequence[OutputArray], like: Image, steps: Sequence[Shape]) -> Groups:
        root = super().groups(arrays, like, steps)[""]
        return {"": with_display(root, self.names, self.windows or [], ("FFFFFF",))}

    def parameters(self) -> Features:
        return self.features

    def memory(self, usual: MemoryModel) -> MemoryModel:
        held = usual.read_bytes + _FLOAT.itemsize  # with one channel, normalised
        return replace(usual, read_bytes=held, shard_bytes=SHARD_BYTES)

    @property
    def needs_estimates(self) -> bool:
        return True

    def placeholder_estimates(self) -> Estimates:
        """A window for each response, and then with a model its adaptation to each channel."""
        windows = plain_windows(len(self.features))
        if self.adapter is None:
            return windows
        _check_spacing(self.adapter)
        return windows + self.adapter.adaptation.to_json()

    def estimate(self, cluster: Callable[[], Client], region: Region) -> Estimates:
        count, first = len(self.features), self.placeholder_estimates()
        runner = TaskRunner(self.with_estimates(first), OutputRegion.of(self.image, region))

        def middle_of(frame: int, cell: Region) -> np.ndarray:
            shape = np.minimum(cell.shape, _SAMPLE_SIDE[len(cell.shape)])
            corner = (cell.start + (cell.shape - shape) // 2).tolist()
            middle = Region.whole(shape.tolist()).shifted(corner)
            return next(runner.compute(Block(frame, {0: middle})))[0]

        return (
            sampled_windows(cropped(self.image, region), middle_of, count, _FLOAT) + first[count:]
        )

    def with_estimates(self, estimates: Estimates) -> Self:
        windows, rest = estimates[: len(self.features)], estimates[len(self.features) :]
        task = replace(self, adapter=None, windows=windows)
        if not rest:
            return task
        adaptation = Adaptation.from_json(rest)
        features = replace(self.features, normalisation=adaptation.normalisation)
        return replace(task, features=features, adaptation=adaptation)

    def compute(self, piece: Piece) -> list[np.ndarray]:
        """Filter each channel. NaN spreads, as in `convolve`; `Features.sweep` would refuse it."""
        piece = piece.around(self.halo)
        banks, normalisation = self.features.banks, self.features.normalisation
        result = np.empty((len(banks), len(banks[0]), *piece.region.shape), _FLOAT)
        for c, bank in enumerate(banks):
            values = piece.data[c].astype(_FLOAT)
            values -= normalisation.offset[c]
            values *= normalisation.scale[c]
            apply = direct_convolution(bank, "reflect", 0.0, threads=1)
            apply(values[None], piece.inner, result[c])
        if piece.padding is not None:
            result[:, :, piece.padding[piece.inner.slices]] = 0
        return [result.reshape(-1, *piece.region.shape)]
