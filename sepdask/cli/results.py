"""What the commands print."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sepdask.jobs.metrics import ClassScores, Scores


def show(fields: Mapping[str, Any], lines: Iterable[str], *, as_json: bool) -> None:
    print(json.dumps(fields, default=str) if as_json else "\n".join(lines))


def say(message: str) -> None:
    """Progress goes to stderr, so that stdout is only the result."""
    print(message, file=sys.stderr, flush=True)


def score_lines(scores: "Scores") -> list[str]:
    lines = [f"{_score_line(scores)}  ({scores.voxels:,} voxels)"]
    if len(scores.classes) > 1:
        lines += [f"  class {value}: {_score_line(s)}" for value, s in scores.classes.items()]
    return lines


def throughput(voxels_per_second: float) -> str:
    return f"{voxels_per_second / 1e6:.1f} million voxels a second"


def _score_line(scores: "Scores | ClassScores") -> str:
    auc = "n/a" if scores.auc is None else f"{scores.auc:.4f}"
    return (
        f"F1 {scores.f1:.4f}  AUC {auc}  "
        f"precision {scores.precision:.4f}  recall {scores.recall:.4f}"
    )
