"""The arrays, attributes and pyramid of a segmentation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.job import Block, Stage
from sepdask.engine.planning.memory import MemoryModel
from sepdask.engine.pyramid import Pyramid
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.ome import image_attributes, label_attributes, label_list_attributes
from sepdask.kernels.downsample import Rule, highest, lowest, mean, objects_first
from sepdask.models.decisions import Decision

_LABELS = "segmentation"


@dataclass(frozen=True)
class Contents:
    """What is stored of each voxel. ``probabilities`` is their dtype, or "none"."""

    decision: Decision
    class_names: Mapping[int, str]
    probabilities: str
    uncertainty: bool

    @property
    def arrays(self) -> list[tuple[int, np.dtype]]:
        """The channels and the type of each array that is written: probabilities, then labels."""
        labels = (1, self.decision.label_dtype)
        if self.probabilities == "none":
            return [labels]
        channels = len(self.decision.output_classes) + self.uncertainty
        return [(channels, np.dtype(self.probabilities)), labels]

    @property
    def voxel_bytes(self) -> int:
        return sum(channels * dtype.itemsize for channels, dtype in self.arrays)

    def completed(self, results: list[np.ndarray]) -> list[np.ndarray]:
        """From any probabilities and the labels, what `arrays` describes."""
        if not self.uncertainty:
            return results
        return [self.decision.with_uncertainty(results[0]), results[1]]

    def with_background(self, results: list[np.ndarray], where: np.ndarray) -> list[np.ndarray]:
        """Any probabilities and the labels, set from 0 to certain background ``where`` is true."""
        decision, (*stored, labels) = self.decision, results
        if decision.background:
            labels = np.where(where, labels.dtype.type(decision.background), labels)
        if stored and decision.background in decision.output_classes:
            stored = [stored[0].copy()]
            certain = 255 if self.probabilities == "uint8" else 1
            stored[0][decision.output_classes.index(decision.background)][where] = certain
        return [*stored, labels]

    def legend(self) -> dict[str, Any]:
        decision = self.decision
        stored = () if self.probabilities == "none" else decision.output_classes
        optional = {
            "class_names": {str(value): name for value, name in self.class_names.items()},
            "uncertainty": self.uncertainty,
        }
        return {
            "classes": list(decision.classes),
            "background": decision.background,
            "probability_classes": list(stored),
            "probabilities": self.probabilities,
            "threshold": decision.threshold,
        } | {key: value for key, value in optional.items() if value}

    def halving_rules(self) -> list[list[Rule]]:
        """Objects win over the background, so that thin ones show at every level."""
        background, classes = self.decision.background, self.decision.output_classes
        zero_is_object = background != 0 and 0 in self.decision.classes
        labels = partial(objects_first, background=background, zero_is_object=zero_is_object)
        if self.probabilities == "none":
            return [[labels]]
        rules: list[Rule] = [lowest if value == background else highest for value in classes]
        return [rules + [mean] * self.uncertainty, [labels]]


@dataclass(frozen=True)
class SegmentationOutput:
    """It lies where ``like`` does. ``notes`` go into the root's attribute "sepdask"."""

    contents: Contents
    like: Image
    pyramid: Pyramid
    notes: Mapping[str, Any]

    def build(
        self,
        stage: str,
        work: MemoryModel,
        compute: Callable[[Block], Iterator[Sequence[np.ndarray]]],
        tiling: ShardLayout,
    ) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        image, contents, steps = self.like, self.contents, self.pyramid.steps
        decision, named = contents.decision, contents.class_names
        time = "t" if "t" in image.axes else ""

        def array(path: str, channel_axis: str, which: int) -> OutputArray:
            axes = time + channel_axis + image.spatial_axes
            channels, dtype = contents.arrays[which]
            shape = image.spatial_shape
            return OutputArray(path, dtype, axes, image.n_frames, channels, shape, tiling)

        if contents.probabilities == "none":
            arrays = [array("0", "", 0)]
            groups = {"": image_attributes(arrays[0], image, steps, _LABELS)}
        else:
            path = f"labels/{_LABELS}"
            arrays = [array("0", "c", 0), array(f"{path}/0", "", 1)]
            names = [named.get(value, f"class {value}") for value in decision.output_classes]
            names += ["uncertainty"] * contents.uncertainty
            coloured = [value for value in decision.classes if value != decision.background]
            groups = {
                "": image_attributes(arrays[0], image, steps, "probabilities", names),
                "labels": label_list_attributes([_LABELS]),
                path: label_attributes(arrays[1], image, steps, _LABELS, coloured, named),
            }
        groups[""]["sepdask"] = contents.legend() | {**self.notes}
        first = Stage(stage, tuple(arrays), work, compute)
        return self.pyramid.stages(first, contents.halving_rules()), groups
