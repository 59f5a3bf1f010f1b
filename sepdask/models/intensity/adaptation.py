"""Adapts a model to one image: undoes its gain and offset, and fills its zero padding."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sepdask.errors import InputError, SepdaskWarning
from sepdask.geometry import Shape
from sepdask.kernels.padding import Padding
from sepdask.models.features import Normalisation
from sepdask.models.intensity.channel_order import better_order
from sepdask.models.intensity.matching import Change, Comparison, joint_changes
from sepdask.models.intensity.profiles import ChannelSample, IntensitySample
from sepdask.models.intensity.quantiles import compare_quantiles

if TYPE_CHECKING:
    from sepdask.models.model import Model

logger = logging.getLogger(__name__)

Boxes = Sequence[tuple[np.ndarray, np.ndarray]]
"""Sampled data (C, *spatial), each with where it is valid."""

_MIN_TILES = 4  # fewer may all lie inside one object
_INSIST = "To use the image as it is, say renormalise=False (--no-renormalise)."


@dataclass(frozen=True)
class Adaptation:
    """The ``normalisation`` to apply, which undoes ``changes``; and what fills zero padding.

    ``fill`` is None where zeros are real. ``changes`` is None if an earlier version chose it.
    """

    normalisation: Normalisation
    changes: tuple[Change, ...] | None = None
    fill: tuple[float, ...] | None = None

    def padding(self, halo: Shape) -> Padding | None:
        return None if self.fill is None else Padding(halo, self.fill)

    def to_json(self) -> list[dict[str, Any]]:
        """One entry for each channel."""
        columns: dict[str, Any] = {
            "offset": self.normalisation.offset.tolist(),
            "scale": self.normalisation.scale.tolist(),
            "change": self.changes and [vars(change) for change in self.changes],
            "fill": self.fill,
        }
        known = {name: values for name, values in columns.items() if values}
        return [dict(zip(known, row, strict=True)) for row in zip(*known.values(), strict=True)]

    @classmethod
    def from_json(cls, channels: Sequence[dict[str, Any]]) -> Adaptation:
        offset, scale, changes, fill = (
            tuple(channel[name] for channel in channels if name in channel)
            for name in ("offset", "scale", "change", "fill")
        )
        normalisation = Normalisation(np.array(offset), np.array(scale))
        return cls(normalisation, tuple(Change(**each) for each in changes) or None, fill or None)

    def notes(self) -> dict[str, Any]:
        """What an output says was done to its image."""
        used = [{name: row[name] for name in ("offset", "scale")} for row in self.to_json()]
        if self.changes is None:
            return {"normalisation": used}
        done = {
            "gain": [change.gain for change in self.changes],
            "offset": [change.offset for change in self.changes],
            "zeros_are_padding": self.fill is not None,
        }
        is_changed = set(self.changes) != {Change()}
        return {"adaptation": done} | ({"normalisation": used} if is_changed else {})


def adapt(
    model: Model,
    boxes: Boxes,
    *,
    renormalise: bool | None,
    name: str,
    other_channels: Callable[[], dict[int, Boxes]] = dict,
) -> Adaptation:
    """Decide from sampled ``boxes`` of the channels that ``model`` reads.

    ``renormalise`` True always matches the intensities, and False never. None does so where they
    clearly differ, and refuses an image that cannot be matched. ``other_channels`` samples those
    of the image that the model does not read, in case one of them was meant.
    """
    if renormalise and model.profiles is None and model.intensities is None:
        raise InputError(
            "This model does not record the intensities of its training images, so an image "
            "cannot be matched to them. Train it again, or leave renormalise out."
        )
    sample = IntensitySample.of(boxes, len(model.channels), may_pad=may_be_padded(model))
    found = {c: _compare(model, c, own) for c, own in enumerate(sample.channels)}
    compared = {c: comparison for c, comparison in found.items() if comparison}
    wanted = dict(zip(compared, joint_changes(list(compared.values())), strict=True))
    if problem := _problem(model, sample, compared, wanted, other_channels):
        refuse_unless_insisted(f"{name} {problem}", renormalise)
    if renormalise:
        wanted = {c: compared[c].best_change() if w == Change() else w for c, w in wanted.items()}
    elif renormalise is not None:
        wanted = {}
    changes = tuple(wanted.get(c, Change()).rounded() for c in found)
    if set(changes) != {Change()}:
        logger.info("Matching the intensities of %s to the training images: %s", name, changes)
    gains, offsets = np.transpose([(change.gain, change.offset) for change in changes])
    trained = model.features.normalisation
    normalisation = Normalisation(gains * trained.offset + offsets, trained.scale / gains)
    fill = tuple(own.median for own in sample.channels) if sample.zeros_are_padding else None
    return Adaptation(normalisation, changes, fill)


def may_be_padded(model: Model) -> bool:
    """Whether zeros were not an ordinary value in the training images."""
    if model.profiles is not None:
        return not model.profiles.zeros_are_real
    if model.intensities is not None:
        return any(0 not in quantiles[2:-2] for quantiles in model.intensities)
    normalisation = model.features.normalisation
    return bool((np.abs(normalisation.offset) * normalisation.scale > 2).any())


def refuse_unless_insisted(problem: str, renormalise: bool | None) -> None:
    """Raise, unless the user has said what to do about intensities. Then it is a doubt."""
    if renormalise is None:
        raise InputError(f"{problem} {_INSIST} renormalise=True also undoes its gain and offset.")
    warnings.warn(problem, SepdaskWarning, stacklevel=2)


def _compare(model: Model, channel: int, sample: ChannelSample) -> Comparison | None:
    if not len(sample):
        return None
    if model.profiles is not None:
        polarity, trained = model.profiles.polarities[channel], model.profiles.channels[channel]
        found = sample.profile(polarity)
        if len(sample) < _MIN_TILES and not found.contrast:
            side = "high" if polarity > 0 else "low"
            trained = tuple(
                replace(one, **{side: getattr(one, side) + 1.5 * polarity * one.contrast})
                for one in trained
            )
        return Comparison(found, trained) if trained else None
    if model.intensities is not None:
        return compare_quantiles(sample, model.intensities[channel], *_moments(model, channel))
    return None


def _problem(
    model: Model,
    sample: IntensitySample,
    compared: dict[int, Comparison],
    changes: dict[int, Change],
    other_channels: Callable[[], dict[int, Boxes]],
) -> str | None:
    """Why no gain and offset can make the image like the training images, with the remedy."""
    if len(compared) == len(model.channels) > 1 and (order := better_order([*compared.values()])):
        listed = ",".join(str(model.channels[c]) for c in order)
        return (
            "seems to have its channels in another order than the training images. Give the "
            f"image's channel for each of the model's (channel=, --channel {listed})."
        )
    for c, comparison in compared.items():
        if comparison.is_inverted():
            return (
                "seems inverted: structures that were bright in the training images are dark, or "
                "the reverse. Invert the image, or train on images like it."
            )
        if changes[c] != Change() and (meant := _matching_channel(model, c, other_channels())):
            return (
                f"differs from the training images in channel {model.channels[c]}, but its channel "
                f"{meant} looks as that did. Choose the channel (channel=, --channel {meant})."
            )
    if model.profiles is None and model.intensities is None:
        for c, own in enumerate(sample.channels):
            if len(own) and _is_far_from(own, *_moments(model, c), len(model.classes)):
                return (
                    f"has values around {own.median:.4g}, unlike the training images, of which "
                    "this model records too little to match them. Train it again."
                )
    return None


def _matching_channel(model: Model, channel: int, others: dict[int, Boxes]) -> str | None:
    for index, boxes in others.items():
        (sample,) = IntensitySample.of(boxes, 1, may_pad=may_be_padded(model)).channels
        comparison = _compare(model, channel, sample)
        if comparison and comparison.is_close_match():
            return str(index)
    return None


def _moments(model: Model, channel: int) -> tuple[float, float]:
    """The mean and the spread in training, with every class counting equally."""
    normalisation = model.features.normalisation
    return float(normalisation.offset[channel]), 1 / float(normalisation.scale[channel])


def _is_far_from(sample: ChannelSample, mean: float, spread: float, n_classes: int) -> bool:
    """Whether the background is where no class with that mean and spread could have been."""
    side = 1 if sample.profile(1).skew >= 0 else -1
    found = sample.profile(side)
    low, high = sorted(side * (level - mean) / spread for level in (found.low, found.high))
    if found.contrast and abs(found.skew) > 0.3:  # clear objects, whose background is to one side
        return low > 0.25 or high < -1.5 * math.sqrt(n_classes - 1)
    return low > 4 or high < -4
