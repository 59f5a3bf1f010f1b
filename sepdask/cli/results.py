"""What the commands print."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sepdask.engine.planning.plan import Plan
    from sepdask.engine.run import JobReport
    from sepdask.jobs.evaluate.metrics import ClassScores, Scores


def show(fields: Mapping[str, Any], lines: Iterable[str], *, as_json: bool) -> None:
    print(json.dumps(fields, default=str) if as_json else "\n".join(lines))


def score_lines(scores: "Scores", *, rounded: bool = False) -> list[str]:
    """Unless ``rounded``, a threshold has every digit, so that --threshold gives its F1 again."""
    lines = [f"{_score_line(scores)}  ({scores.voxels:,} voxels)", *_further_lines(scores, rounded)]
    if len(scores.classes) > 1:
        for value, own in scores.classes.items():
            lines.append(f"  class {value}: {_score_line(own)}")
            lines += [f"    {line}" for line in _further_lines(own, rounded)]
    information, rand_index = scores.variation_of_information, scores.rand_index
    return [*lines, f"Variation of information {information:.4f} bits  Rand index {rand_index:.4f}"]


def job_result(report: "JobReport | Plan") -> tuple[dict[str, Any], list[str]]:
    """The fields and the lines to show for a job that wrote an output, or for a dry run."""
    from sepdask.engine.planning.plan import Plan
    from sepdask.engine.worker import own_attributes

    if isinstance(report, Plan):
        return asdict(report), [str(report)]
    what = f"part {report.part} of {report.output}" if report.part else report.output
    lines = [
        f"Wrote {what}: {report.voxels:,} voxels in {report.seconds:.1f} s, "
        f"{throughput(report.voxels_per_second)}"
    ]
    if report.complete and not report.voxels:
        lines = [f"{report.output} is complete. Its finest level was already done."]
    if report.blocks_skipped:
        lines.append(f"{report.blocks_skipped} of {report.blocks} blocks were already done.")
    if not report.complete:
        lines.append("After the parts, run the command once without --part to complete the output.")
    own = own_attributes(report.output)
    provenance = {name: own.get(name) for name in ("version", "libraries", "job")}
    return report_fields(report) | {"provenance": provenance}, lines


def report_fields(report: "JobReport") -> dict[str, Any]:
    return asdict(report) | {"voxels_per_second": report.voxels_per_second}


def throughput(voxels_per_second: float) -> str:
    if voxels_per_second < 1e6:
        return f"{voxels_per_second:,.0f} voxels a second"
    return f"{voxels_per_second / 1e6:.1f} million voxels a second"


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
