"""ROC and precision-recall curves."""

from collections.abc import Iterator, Mapping
from typing import Any

from matplotlib.figure import Figure

from sepdask.errors import InputError


def plot_curves(scores: Any) -> Figure:
    """Draw the ROC and precision-recall curves of a result of `evaluate`.

    ``scores`` may also map names to several results. Each class gets a curve, and a dot marks the
    labels that were scored. A result without probabilities, such as an observer's, is only a dot.
    """
    entries = list(_entries(scores))
    if not any(score.curve for _, score in entries):
        raise InputError(
            "There is no curve to draw. That needs a prediction with probabilities, and a truth "
            "that has voxels both inside and outside the class."
        )
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    roc, pr = figure.subplots(1, 2)
    for number, (name, score) in enumerate(entries):
        colour, curve = f"C{number}", score.curve
        if curve:
            line = {"color": colour, "linestyle": ("-", "--", ":")[number // 10 % 3]}
            label = f"{name}AUC {score.auc:.3f}"
            roc.plot(curve.false_positive_rate, curve.recall, label=label, **line)
            label = f"{name}PR-AUC {score.pr_auc:.3f}, best F1 {score.best_f1:.3f}"
            pr.plot(curve.recall, curve.precision, label=label, drawstyle="steps-pre", **line)
        label = "" if curve else f"{name}F1 {score.f1:.3f}"
        roc.plot(score.false_positive_rate, score.recall, "o", color=colour, label=label)
        pr.plot(score.recall, score.precision, "o", color=colour, label=label)
    roc.set(title="ROC", xlabel="False positive rate", ylabel="True positive rate")
    pr.set(title="Precision and recall", xlabel="Recall", ylabel="Precision")
    for axes, corner in ((roc, "lower right"), (pr, "lower left")):
        axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), aspect="equal")
        axes.grid(alpha=0.3)
        for text in axes.legend(loc=corner, fontsize=9).get_texts():
            text.set_parse_math(False)
    return figure


def _entries(scores: Any) -> Iterator[tuple[str, Any]]:
    """Return each class's scores, with the prefix of its entry in the legend."""
    for name, result in (scores if isinstance(scores, Mapping) else {"": scores}).items():
        if not isinstance(getattr(result, "classes", None), dict):
            raise InputError(
                f"scores has a {type(result).__name__}, but must be a result of evaluate, "
                "or a mapping of names to such results."
            )
        for value, score in result.classes.items():
            parts = [str(name), f"class {value}" if len(result.classes) > 1 else ""]
            title = ", ".join(filter(None, parts))
            yield f"{title}: " if title else "", score
