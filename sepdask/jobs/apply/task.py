"""The task of `apply`, and the trial call that finds the function's result and checks its halo."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from distributed import Client

from sepdask.engine.estimates import Estimates
from sepdask.engine.planning.layout import parse_shape
from sepdask.engine.planning.memory import MemoryModel
from sepdask.engine.task import BlockTask, OutputSpec, Piece
from sepdask.errors import InputError, SepdaskWarning, whole_number
from sepdask.geometry import Region, Shape, round_up
from sepdask.io.image.image import Image
from sepdask.io.image.opening import open_aligned
from sepdask.io.image.sampling import sample_boxes
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.jobs.apply.caller import Caller
from sepdask.jobs.apply.fingerprint import function_digest
from sepdask.jobs.apply.network import OnnxNetwork
from sepdask.jobs.apply.spec import Apply
from sepdask.kernels.downsample import first_object

# By the number of axes. A network holds tens of channels of floats for each voxel.
_FUNCTION_TILE, _NETWORK_TILE = {2: 4096, 3: 256}, {2: 1024, 3: 96}
_FUNCTION_VOXEL_BYTES, _NETWORK_VOXEL_BYTES = 24, 384
_SAMPLE_SIDE = {2: 128, 3: 32}
# Shares of the result's range by which it may change at a block's border.
_DOUBTFUL_SEAM, _VISIBLE_SEAM = 0.002, 0.05


def task_for(spec: Apply, image: Image) -> ApplyTask:
    """Check the function, the halo and the tile against the image."""
    mask = None
    if spec.mask is not None:
        mask = open_aligned(spec.mask, image, "mask", axes=spec.axes, level=spec.level)
    image = with_channels(image, channel_indices(image, spec.channel))
    function: Any = spec.model
    if isinstance(function, str | os.PathLike):
        function = OnnxNetwork.load(function)
        caller = _network_caller(function, image, spec)
    elif callable(function):
        ndim = len(image.spatial_shape) if np.ndim(spec.halo) == 0 else np.size(spec.halo)
        halo = _parse_halo(spec.halo, min(max(ndim, 2), len(image.spatial_shape)))
        ndim = len(halo)
        tile = parse_shape("tile", spec.tile, "zyx"[-ndim:]) or (_FUNCTION_TILE[ndim],) * ndim
        caller = Caller(function, halo, (1,) * ndim, (None,) * ndim, tile, spec.activation)
    else:
        raise InputError(
            f"model is a {type(function).__name__}, but must be a function or the path of an "
            "ONNX file. For a sepdask model, use segment."
        )
    identity = spec.version or (
        function.digest() if isinstance(function, OnnxNetwork) else function_digest(function)
    )
    return ApplyTask(image, caller, identity, spec.labels, spec.check_halo, mask=mask)


def _parse_halo(given: Any, ndim: int) -> Shape:
    lengths = [given] * ndim if np.ndim(given) == 0 else list(given)
    if len(lengths) != ndim:
        axes = ", ".join("zyx"[-ndim:])
        raise InputError(f"halo is {given!r}, but must be one length, or one for each of {axes}.")
    return tuple(whole_number("halo", length, minimum=0) for length in lengths)


def _network_caller(network: OnnxNetwork, image: Image, spec: Apply) -> Caller:
    ndim = len(network.shape)
    if ndim > len(image.spatial_shape):
        raise InputError(f"{network.name} is 3D, but {image.name} is 2D. Use a 2D network.")
    if network.n_channels not in (None, image.n_channels):
        raise InputError(
            f"{network.name} takes {network.n_channels} channels, on its second axis, but "
            f"{image.name} has {image.n_channels}. Choose them with --channel (channel=), or "
            "export the network with channels first."
        )
    halo = _parse_halo(spec.halo, ndim)
    wanted = parse_shape("tile", spec.tile, "zyx"[-ndim:]) or (_NETWORK_TILE[ndim],) * ndim
    tile = []
    for length, reach, step, fixed in zip(wanted, halo, network.step, network.shape, strict=True):
        room = length if fixed is None else (fixed - 2 * round_up(reach, step)) // step * step
        if room <= 0:
            raise InputError(
                f"{network.name} takes only blocks of {network.shape}, of which a halo of {halo} "
                "leaves nothing. Export it with dynamic or larger spatial axes."
            )
        tile.append(round_up(room, step))
    return Caller(network, halo, network.step, network.shape, tuple(tile), spec.activation)


@dataclass(frozen=True)
class ApplyTask(BlockTask):
    """Applies the function to a block. ``result`` is the description that `estimate` made."""

    caller: Caller
    identity: str
    is_labels: bool
    checks_halo: bool
    result: Mapping[str, Any] | None = None

    @property
    def halo(self) -> Shape:
        return self.caller.reach

    def fingerprint(self) -> dict[str, Any]:
        caller = self.caller
        settings = {"halo": caller.halo, "tile": caller.tile, "activation": caller.activation}
        return {"function": self.identity, "labels": self.is_labels, **settings}

    def outputs(self) -> list[OutputSpec]:
        assert self.result is not None
        dtype, count = np.dtype(self.result["dtype"]), self.result["channels"]
        rules = [first_object] * count if self.is_labels or dtype.kind == "b" else None
        stored = np.dtype(np.uint8) if dtype.kind == "b" else dtype
        return [OutputSpec("result", stored, count if count > 1 else None, rules)]

    def notes(self) -> dict[str, Any]:
        assert self.result is not None
        return {"is_probability": True} if self.result["is_probability"] else {}

    def parameters(self) -> Any:
        return self.caller

    def memory(self, usual: MemoryModel) -> MemoryModel:
        caller = self.caller
        is_network = isinstance(caller.function, OnnxNetwork)
        voxel_bytes = _NETWORK_VOXEL_BYTES if is_network else _FUNCTION_VOXEL_BYTES
        lengths = zip(caller.tile, caller.reach, usual.shape[-len(caller.tile) :], strict=True)
        voxels = math.prod(min(tile + 2 * reach, n) for tile, reach, n in lengths)
        return replace(usual, scratch_bytes=usual.scratch_bytes + voxels * voxel_bytes)

    def compute(self, piece: Piece) -> list[np.ndarray]:
        assert self.result is not None
        expected = self.result["dtype"], self.result["channels"]
        result = np.zeros((expected[1], *piece.region.shape), self.outputs()[0].dtype)
        for tile in self.caller.tiles(piece.region):
            inside = None if piece.mask is None else piece.mask[tile.relative_to(piece.box).slices]
            if inside is not None and not inside.any():
                continue
            values = self.caller(replace(piece, region=tile))
            if len(values) != expected[1] or not np.can_cast(values.dtype, expected[0]):
                raise InputError(
                    f"The function returned {len(values)} channels of {values.dtype} for the "
                    f"region {tile}, but {expected[1]} of {expected[0]} elsewhere. "
                    "Make it always return the same."
                )
            here = result[:, *tile.relative_to(piece.region).slices]
            np.copyto(here, values, where=True if inside is None else inside)
        return [result]

    @property
    def needs_estimates(self) -> bool:
        return True

    def with_estimates(self, estimates: Estimates) -> Self:
        return replace(self, result=estimates[0])

    def placeholder_estimates(self) -> Estimates:
        return [_describe(self.caller(self._sample(Region.whole(self.image.spatial_shape))))]

    def estimate(self, cluster: Callable[[], Client], region: Region) -> Estimates:
        sample = self._sample(region)
        whole = self.caller(sample)
        if self.checks_halo:
            self._check_halo(sample, whole)
        return [_describe(whole)]

    def _sample(self, within: Region) -> Piece:
        """A small piece of the image that is not constant, if there is any such."""
        caller, image, ndim = self.caller, self.image, len(self.halo)
        side = [
            min(round_up(_SAMPLE_SIDE[ndim], s), t)
            for s, t in zip(caller.step, caller.tile, strict=True)
        ]
        shape = (1, *side)[-len(image.spatial_shape) :]
        mask = self.mask and cropped(self.mask, within)
        found = next(sample_boxes(cropped(image, within), shape, mask=mask, tries=16), None)
        first = Region.whole(tuple(map(min, shape, within.shape)))
        frame, region = (found.frame, found.region) if found else (0, first)
        region = region.shifted(within.start)
        box = region.grown((0, *self.halo)[-len(shape) :], image.spatial_shape)
        data = image.read(box, frame=frame)
        z = None if ndim == len(shape) else box.start[0]
        box, region = (Region(r.start[-ndim:], r.stop[-ndim:]) for r in (box, region))
        region = max(caller.tiles(region), key=lambda tile: tile.size)
        return Piece(data.reshape(-1, *box.shape), box, region, frame, z=z)

    def _check_halo(self, sample: Piece, whole: np.ndarray) -> None:
        """Compare the result of one call with that of a call for the middle of its region."""
        quarter = [n // 4 for n in sample.region.shape]
        middle = sample.region.padded([-n for n in quarter])
        part = self.caller(replace(sample, region=middle))
        change = _relative_change(whole, whole[:, *middle.relative_to(sample.region).slices], part)
        text = (
            f"With a halo of {self.caller.halo}, the result changes by {change:.1%} of its range "
            "with where a block ends. The function looks further than that, or uses statistics "
            "of the whole block, such as its mean."
        )
        if change > _VISIBLE_SEAM:
            raise InputError(
                f"{text} The blocks' borders would show. Give a larger halo, use fixed numbers "
                "for such statistics, or insist with --no-check-halo (check_halo=False)."
            )
        if change > _DOUBTFUL_SEAM:
            warnings.warn(f"{text} A larger halo may be more exact.", SepdaskWarning, stacklevel=2)


def _relative_change(whole: np.ndarray, before: np.ndarray, after: np.ndarray) -> float:
    """The largest change, as a share of the range. For a mask, the share of voxels that change."""
    if whole.dtype.kind == "b":
        return float(np.mean(before != after))
    whole, before, after = (
        np.nan_to_num(each.astype(float), posinf=0, neginf=0) for each in (whole, before, after)
    )
    rounding = 1e-4 * np.abs(whole).max()
    change = np.abs(before - after).max()
    return 0.0 if change <= rounding else float(change / max(np.ptp(whole), change))


def _describe(result: np.ndarray) -> dict[str, Any]:
    return {
        "dtype": result.dtype.name,
        "channels": len(result),
        "is_probability": _are_probabilities(result),
    }


def _are_probabilities(values: np.ndarray) -> bool:
    """Whether the result is one channel from 0 to 1, or several that add up to 1."""
    if values.dtype.kind != "f" or not 0 <= values.min() <= values.max() <= 1:
        return False
    return len(values) == 1 or bool(np.allclose(values.sum(axis=0), 1, atol=0.01))
