"""The ``evaluate`` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import sepdask as sd
from sepdask.cli.options import Axes, Json, Level, Memory, Scheduler, Workers
from sepdask.cli.results import score_lines, show
from sepdask.errors import InputError, OutputExistsError
from sepdask.storage.local import is_writable_folder


def evaluate(
    prediction: Annotated[
        str, Argument(metavar="PREDICTION", help="A sepdask output, labels or probabilities.")
    ],
    truth: Annotated[str, Option(metavar="PATH", help="The true labels.")],
    mask: Annotated[
        str | None, Option(metavar="PATH", help="Compare only where this is not zero.")
    ] = None,
    label: Annotated[
        int | None, Option(metavar="V", help="Score only this class, against the rest.")
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="P", help="Score the probabilities cut here, from 0 to 1.")
    ] = None,
    cl_dice: Annotated[bool, Option("--cl-dice", help="Also score connectivity (slow).")] = False,
    curves: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw ROC and precision-recall curves.")
    ] = None,
    axes: Axes = None,
    level: Level = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory: Memory = None,
    as_json: Json = False,
) -> None:
    """Score a prediction against true labels."""
    if curves is not None:
        curves = curves.expanduser()
        _check_curves_destination(curves)
    scores = sd.evaluate(
        prediction,
        truth,
        mask=mask,
        label=label,
        threshold=threshold,
        cl_dice=cl_dice,
        axes=axes,
        level=level,
        workers=workers,
        scheduler=scheduler,
        memory=memory,
        progress=True,
    )
    show(asdict(scores), score_lines(scores), as_json=as_json)
    if curves is not None:
        sd.plot_curves(scores).savefig(curves, dpi=110)


def _check_curves_destination(path: Path) -> None:
    """Refuse before scoring. No file is replaced, since inputs are often PNG files too."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--curves is {path}, but must end in .png, .svg or .pdf.")
    if path.exists():
        raise OutputExistsError(f"--curves is {path}, which exists. Delete it or use another name.")
    if not is_writable_folder(path.parent):
        raise InputError(f"--curves is {path}, but {path.parent} is not a writable folder.")
