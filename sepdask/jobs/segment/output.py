"""The arrays, attributes and pyramid of a segmentation."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.task import BlockTask, Groups, OutputSpec
from sepdask.geometry import Shape
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray
from sepdask.io.output.ome import image_attributes, label_attributes, label_list_attributes
from sepdask.kernels.downsample import Rule, highest, lowest, mean, objects_first
from sepdask.models.decisions import Decision
from sepdask.models.instances import SEPARATION, Instances

_LABELS = "segmentation"
_LABEL_GROUP = f"labels/{_LABELS}"


@dataclass(frozen=True)
class SegmentationTask(BlockTask):
    """A task that writes probabilities and labels. ``probabilities`` is their dtype, or "none".

    If it ``has_separation``, that is a last array, in a group of its own.
    """

    decision: Decision
    class_names: Mapping[int, str]
    probabilities: str
    uncertainty: bool
    instances: Instances | None = field(default=None, kw_only=True)
    has_separation: bool = field(default=False, kw_only=True)

    def outputs(self) -> list[OutputSpec]:
        separation = OutputSpec(SEPARATION, np.uint8, rules=[highest], group=SEPARATION)
        return self._classes() + [separation] * self.has_separation

    def _classes(self) -> list[OutputSpec]:
        """In the pyramid, objects win over the background, so that thin ones still show."""
        decision, background = self.decision, self.decision.background
        zero_is_object = background != 0 and 0 in decision.classes
        rule = partial(objects_first, background=background, zero_is_object=zero_is_object)
        labels = OutputSpec(_LABELS, decision.label_dtype, rules=[rule], is_sparse=True)
        if self.probabilities == "none":
            return [labels]
        rules: list[Rule] = [
            lowest if value == background else highest for value in decision.output_classes
        ]
        rules += [mean] * self.uncertainty
        is_rounded = self.probabilities == "uint8"
        return [
            OutputSpec("probabilities", self.probabilities, len(rules), rules, "", is_rounded),
            replace(labels, group=_LABEL_GROUP),
        ]

    def groups(self, arrays: Sequence[OutputArray], like: Image, steps: Sequence[Shape]) -> Groups:
        more = {}
        if self.has_separation:
            more[SEPARATION] = image_attributes(arrays[-1], like, steps, SEPARATION)
        decision, named = self.decision, self.class_names
        coloured = [value for value in decision.classes if value != decision.background]
        if self.probabilities == "none":
            return {"": label_attributes(arrays[0], like, steps, _LABELS, coloured, named)} | more
        names = [named.get(value, f"class {value}") for value in decision.output_classes]
        names += ["uncertainty"] * self.uncertainty
        # napari draws a first channel opaque, which would hide the image beneath it.
        shown = range(1, len(decision.output_classes))
        return {
            "": image_attributes(arrays[0], like, steps, "probabilities", names, shown),
            "labels": label_list_attributes([_LABELS]),
            _LABEL_GROUP: label_attributes(arrays[1], like, steps, _LABELS, coloured, named),
        } | more

    def notes(self) -> dict[str, Any]:
        decision = self.decision
        stored = () if self.probabilities == "none" else decision.output_classes
        optional = {
            "class_names": {str(value): name for value, name in self.class_names.items()},
            "uncertainty": self.uncertainty,
            "instances": self.instances and asdict(self.instances),
            SEPARATION: self.has_separation,
        }
        return {
            "classes": list(decision.classes),
            "background": decision.background,
            "probability_classes": list(stored),
            "probabilities": self.probabilities,
            "threshold": decision.threshold,
        } | {key: value for key, value in optional.items() if value}

    def with_uncertainty(self, results: list[np.ndarray]) -> list[np.ndarray]:
        """Add that channel to the probabilities, if it is wanted."""
        if not self.uncertainty:
            return results
        return [self.decision.with_uncertainty(results[0]), *results[1:]]
