"""The ``demo`` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sepdask.cli.printing import Json, show
from sepdask.display import say, throughput
from sepdask.jobs.declaration.base import Summary
from sepdask.jobs.evaluate.spec import score_lines
from sepdask.storage.local import expand_path


def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where its files go.")] = Path(
        "sepdask-demo"
    ),
    workers: Annotated[
        int | None,
        Option(metavar="N", help="Processes. By default one a core, up to 4."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Train on synthetic vessels, segment others, and save a picture."""
    from sepdask.jobs.demo.job import run_demo

    result = run_demo(expand_path(folder), workers=workers, say=say)
    lines = [
        "Synthetic vessels, not seen in training:",
        *score_lines(result.scores, rounded=True),
        f"Throughput: {throughput(result.voxels_per_second)} (workers: {result.workers})",
        f"Model:      {result.model}",
        f"Output:     {result.output}",
        f"Picture:    {result.picture}",
    ]
    show(Summary(asdict(result), lines), as_json=as_json)
