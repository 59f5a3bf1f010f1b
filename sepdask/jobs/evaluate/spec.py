"""The declaration of `evaluate`."""

from dataclasses import KW_ONLY, asdict
from typing import TYPE_CHECKING, Annotated, Any

from sepdask.jobs.declaration.base import JobSpec, Summary, declare
from sepdask.jobs.declaration.groups import ClusterOptions, InputOptions
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Box, ClassValue, ImageInput, Offsets, StrPath, TraceUnits

if TYPE_CHECKING:
    from sepdask.jobs.evaluate.matching import ObjectScores
    from sepdask.jobs.evaluate.metrics import ClassScores, Scores


class Evaluate(JobSpec["Scores | ObjectScores"], InputOptions, ClusterOptions):
    """Score a prediction against true labels, without loading either whole."""

    prediction: ImageInput
    """An output of segment, whose labels are scored as written; a label image; the foreground's
    probability; or every class's, class axis first."""
    truth: ImageInput
    """A label image of the same shape, or of the whole image if the prediction is of a region.
    It may also be Fiji ROIs, QuPath GeoJSON, a Labkit labeling or an SWC trace.
    Two masks need not use the same non-zero value."""
    _: KW_ONLY
    mask: ImageInput = None
    """Compare only where this is not zero."""
    region: Box = None
    """Compare only this box of the prediction, in voxels, such as "10:20,100:200,:"."""
    label: ClassValue = None
    """Score only this class, against all the others."""
    threshold: Annotated[float | None, Option("P")] = None
    """Score the voxels whose probability is at least this (0 to 1), in place of the labels."""
    cl_dice: bool = False
    """Also score connectivity. This takes a second, much slower pass to find skeletons."""
    curves: Annotated[StrPath | None, Option("FILE.png", place="output")] = None
    """A new PNG, SVG or PDF file in which to draw the ROC and precision-recall curves."""
    objects: bool = False
    """Score objects, not voxels. The truth numbers each one, or is points in CSV or XML. A
    segmentation or a plain mask is first numbered as `objects` would."""
    iou: Annotated[float | None, Option("F")] = None
    """The least intersection over union of objects that match: 0.5, or 0 for any overlap."""
    distance: Annotated[float | None, Option("D")] = None
    """How far a centroid may be from its point: micrometres, or voxels if unknown. By default
    the predicted objects' usual radius, and at least a voxel's diagonal."""
    trace_units: TraceUnits = None
    """The units of an SWC trace, or of points in CSV, which by default are voxels."""
    offset: Offsets = None
    """Shift the trace or the points by this many voxels."""

    @property
    def shift(self) -> Any:
        """The one offset, which the command line gives as a list of them."""
        is_listed = isinstance(self.offset, list) and len(self.offset) == 1
        return self.offset[0] if is_listed else self.offset

    def execute(self) -> "Scores | ObjectScores":
        if self.objects:
            from sepdask.jobs.evaluate.objects import score_objects

            return score_objects(self)
        from sepdask.jobs.evaluate.job import run

        return run(self)

    def numbers(self, result: Any) -> dict[str, Any]:
        if self.objects:
            shown = ("f1", "precision", "recall", "count_error", "seg")
            return {f"object_{name}": getattr(result, name) for name in shown}
        names = ("f1", "precision", "recall", "auc", *["cl_dice"] * self.cl_dice)
        return {name: getattr(result, name) for name in names}

    def summarise(self, result: Any) -> Summary:
        return Summary(asdict(result), result.lines() if self.objects else score_lines(result))


evaluate = declare(Evaluate, "evaluate")


def score_lines(scores: "Scores", *, rounded: bool = False) -> list[str]:
    """Unless ``rounded``, a threshold has every digit, so that --threshold gives its F1 again."""
    lines = [f"{_score_line(scores)}  ({scores.voxels:,} voxels)", *_further_lines(scores, rounded)]
    if len(scores.classes) > 1:
        for value, own in scores.classes.items():
            lines.append(f"  class {value}: {_score_line(own)}")
            lines += [f"    {line}" for line in _further_lines(own, rounded)]
    information, rand_index = scores.variation_of_information, scores.rand_index
    return [*lines, f"Variation of information {information:.4f} bits  Rand index {rand_index:.4f}"]


def _further_lines(scores: "Scores | ClassScores", rounded: bool) -> list[str]:
    lines = []
    if scores.pr_auc is not None:
        best, digits = scores.best_threshold, ".3f" if rounded else ""
        where = "" if best is None else f" at threshold {best:{digits}}"
        lines.append(f"PR-AUC {scores.pr_auc:.4f}  best F1 {scores.best_f1:.4f}{where}")
    if scores.cl_dice is not None:
        lines.append(f"clDice {scores.cl_dice:.4f}")
    return lines


def _score_line(scores: "Scores | ClassScores") -> str:
    auc = "n/a" if scores.auc is None else f"{scores.auc:.4f}"
    return (
        f"F1 {scores.f1:.4f}  AUC {auc}  "
        f"precision {scores.precision:.4f}  recall {scores.recall:.4f}"
    )
