"""Which voxels of a segmentation, a label image or probabilities are to be measured."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from sepdask.engine.fingerprints import input_fingerprint
from sepdask.errors import InputError, SepdaskWarning, whole_number
from sepdask.geometry import Region
from sepdask.io.image.axes import MICROMETRES
from sepdask.io.image.dependencies import stored_behind
from sepdask.io.image.image import Image, RawImage, stored_of
from sepdask.io.image.label_values import counts_without_zero, listed, refuse_intensities
from sepdask.io.image.opening import as_image, find_image, find_labels, holds_probabilities
from sepdask.io.output.folder import OutputFolder
from sepdask.jobs.evaluate.metrics import reaches

_MAX_CLASSES_OF_A_MASK = 8


@dataclass(frozen=True)
class Selection:
    """The voxels to measure: the class ``only``, or else all but 0 and the ``background``.

    With a ``threshold``, ``channel`` of the source holds that class's probabilities.
    """

    source: Image
    only: int | None
    background: int
    names: Mapping[int, str]
    hysteresis: tuple[float, float] | None = None
    channel: int = 0
    segmented: str | None = None  # the output of `segment` that holds the source, if one does
    threshold: float | None = None  # the lower one of ``hysteresis``, if that is given

    @classmethod
    def open(
        cls,
        item: Any,
        *,
        label: Any,
        hysteresis: Any = None,
        axes: str | None,
        level: int | None,
        voxel_size: Sequence[float] | None,
    ) -> Selection:
        label = None if label is None else whole_number("label", label, minimum=0)
        bounds = None if hysteresis is None else _check_hysteresis(hysteresis)
        whole = find_image(item, level)
        legend = stored_of(whole).provenance or {}
        found = whole if bounds else find_labels(item, level)
        if level and not stored_of(found).has_levels:
            raise InputError(f"level is {level}, but {stored_of(found).name} has no pyramid.")
        if isinstance(found, RawImage):
            found = Image(found, axes=None if "classes" in legend else axes)
            axes = None
        source = as_image(found, axes=axes, voxel_size=voxel_size)
        names = {int(value): name for value, name in legend.get("class_names", {}).items()}
        only, channel, threshold = _only_class(source, legend, label), 0, bounds and bounds[0]
        if is_probability := legend.get("is_probability"):
            (only, channel), threshold = _channel_of_class(source, label), threshold or 0.5
        elif bounds:
            only, channel = _probability_channel(source, legend, only)
        if source.n_channels > 1 and not (is_probability or (bounds and "classes" in legend)):
            raise InputError(
                f"{source.name} has {source.n_channels} channels, but must have one. Convert the "
                "one that is wanted (sepdask convert --channel); if those are slices, give --axes."
            )
        if "classes" not in legend and label is None and bounds is None:
            _refuse_part_of_a_segmentation(source)
        segmented = stored_of(whole).location if "classes" in legend else None
        background = legend.get("background", 0)
        return cls(source, only, background, names, bounds, channel, segmented, threshold)

    def fingerprint(self, folder: OutputFolder) -> dict[str, Any]:
        folder.refuse_overlap("segmentation", self.segmented)
        stored = input_fingerprint(self.source, "segmentation", folder)
        return {"image": stored, "label": self.only}

    def check_values(self, *, may_touch: bool) -> None:
        """Refuse intensities, and a mask whose background is not 0, judging by a sample.

        Objects that ``may_touch``, such as the cells of a tissue, need leave no background.
        """
        if self.threshold or self.segmented:
            return
        remedy = "Segment or threshold it first; for probabilities, objects takes --hysteresis."
        refuse_intensities(self.source, remedy)
        counts = counts_without_zero(self.source) if self.only is None else {}
        is_mostly_one = 2 * max(counts.values(), default=0) > sum(counts.values())
        is_mask = len(counts) == 2 or (is_mostly_one and len(counts) <= _MAX_CLASSES_OF_A_MASK)
        if counts and (is_mask or not may_touch):
            raise InputError(
                f"{self.source.name} holds {listed(counts)} but no 0, so its background would be "
                "measured too. Say which value to measure with --label (label=); the rarest is "
                f"{min(counts, key=counts.__getitem__):.0f}."
            )

    def warn_of_absent_label(self) -> None:
        """Warn that the chosen label is nowhere. Call it when nothing was found."""
        if self.only is not None and not (self.segmented or self.threshold):
            message = f"Nothing of the class {self.only} was found in {self.source.name}."
            warnings.warn(f"{message} Check the label.", SepdaskWarning, stacklevel=3)

    def read(self, region: Region, frame: int) -> np.ndarray:
        return self.source.read(region, channels=[self.channel], frame=frame)[0]

    def objects(self, values: np.ndarray) -> np.ndarray:
        """Return 0 outside objects; inside, 1 for the class ``only`` or else their class."""
        if self.threshold:
            if values.dtype.kind == "f" and ((values < 0) | (values > 1)).any():
                raise InputError(
                    f"{self.source.name} holds values outside 0 to 1, so not probabilities. "
                    "Scale it, or leave hysteresis out."
                )
            return self.reaching(values, self.threshold).view(np.uint8)
        if values.dtype.kind == "f":
            values = whole_values(
                values, self.source, "If they are probabilities, give hysteresis."
            )
        if self.only is not None:
            return (values == self.only).view(np.uint8)
        if values.dtype == bool:
            return (values != 0).view(np.uint8)
        return np.where(values == self.background, 0, values) if self.background else values

    @staticmethod
    def reaching(values: np.ndarray, threshold: float) -> np.ndarray:
        if values.dtype.kind == "f":
            return reaches(values, threshold)
        return values >= int(reaches(np.arange(256), threshold).argmax())

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size along each spatial axis, in the ``unit``."""
        return np.array(self.source.voxel_size or [1.0] * len(self.source.spatial_axes))

    @property
    def origin(self) -> np.ndarray:
        image = self.source
        factors = (MICROMETRES.get(image.units.get(axis, ""), 1.0) for axis in image.spatial_axes)
        return np.array([image.origin.get(axis, 0.0) for axis in image.spatial_axes]) * [*factors]

    @property
    def unit(self) -> str:
        image = self.source
        if image.voxel_size is None:
            return "voxel"
        is_known = all(image.units.get(axis) in MICROMETRES for axis in image.spatial_axes)
        return "micrometer" if is_known else "unknown"


def _check_hysteresis(given: Any) -> tuple[float, float]:
    pair = list(given) if isinstance(given, list | tuple | np.ndarray) else []
    are_numbers = all(isinstance(value, Real) and not isinstance(value, bool) for value in pair)
    if not (len(pair) == 2 and are_numbers and 0 < pair[0] <= pair[1] <= 1):
        raise InputError(
            f"hysteresis is {given!r}, but must be a low and a high probability, above 0 and up "
            "to 1, such as 0.3 and 0.8."
        )
    return float(pair[0]), float(pair[1])


def whole_values(values: np.ndarray, source: Image, remedy: str) -> np.ndarray:
    """Convert labels that were stored as floats to integers, or refuse fractions."""
    wrong = ~((np.abs(values, dtype=float) < 2**63) & (values == np.floor(values)))
    if wrong.any():
        raise InputError(
            f"{source.name} holds the value {values[wrong][0]}, but labels are whole numbers. "
            f"{remedy}"
        )
    return values.astype(np.int64)


def _refuse_part_of_a_segmentation(source: Image) -> None:
    """Refuse a lazy array made from a segmentation, as it no longer says what its values mean."""
    for stored in stored_behind(source) if source.dtype != bool else ():
        if holds_probabilities(stored) or (stored.provenance or {}).get("background"):
            raise InputError(
                f"This array is made from {stored.name}, whose probabilities or background would "
                "be taken for objects. Give that output itself, a boolean array, or a label."
            )


def _only_class(source: Image, legend: Mapping[str, Any], label: int | None) -> int | None:
    if "classes" not in legend:
        largest = 1 if source.dtype == bool else 2**63 - 1
        if source.dtype.kind in "ui":
            largest = int(np.iinfo(source.dtype).max)
        return None if label is None else whole_number("label", label, minimum=0, maximum=largest)
    classes = legend["classes"]
    objects = [value for value in classes if value != legend["background"]]
    if label is not None and label not in classes:
        raise InputError(f"label is {label}, but the classes of {source.name} are {classes}.")
    if label is None and len(objects) > 1 and 0 in objects:
        raise InputError(f"In {source.name}, 0 is an object. Choose one of {objects} (--label).")
    return objects[0] if label is None and len(objects) == 1 else label


def _channel_of_class(source: Image, label: int | None) -> tuple[int, int]:
    """The class and its channel, in the probabilities that `apply` wrote."""
    count = source.n_channels
    if label is None and count > 2:
        raise InputError(
            f"{source.name} holds the probabilities of {count} classes. Choose one from 1 to "
            f"{count - 1} with --label (label=)."
        )
    lowest, highest = (1, 1) if count == 1 else (0, count - 1)
    label = whole_number("label", 1 if label is None else label, minimum=lowest, maximum=highest)
    return label, label - lowest


def _probability_channel(
    source: Image, legend: Mapping[str, Any], only: int | None
) -> tuple[int, int]:
    """The class that hysteresis is for, and the channel that holds its probabilities."""
    if "classes" not in legend and source.dtype.kind == "f":
        return 1 if only is None else only, 0
    if not holds_probabilities(source.stored):
        raise InputError(
            f"hysteresis needs probabilities, but {source.name} is neither an output of segment "
            "that kept them, nor of a floating-point type. Leave hysteresis out."
        )
    stored = legend["probability_classes"]
    if only not in stored:
        raise InputError(f"hysteresis is for one class. Choose one of {stored} (--label).")
    return only or 0, stored.index(only)
