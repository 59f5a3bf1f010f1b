"""The ``demo`` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from sepdask.cli.options import Json, Workers
from sepdask.cli.results import score_lines, show, throughput
from sepdask.display import say


def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where its files go.")] = Path(
        "sepdask-demo"
    ),
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Train on synthetic vessels, segment others, and save a picture."""
    from sepdask.jobs.demo.job import run_demo

    result = run_demo(folder.expanduser(), workers=workers, say=say)
    lines = [
        "Synthetic vessels, not seen in training:",
        *score_lines(result.scores, rounded=True),
        f"Throughput: {throughput(result.voxels_per_second)} (workers: {result.workers})",
        f"Model:      {result.model}",
        f"Output:     {result.output}",
        f"Picture:    {result.picture}",
    ]
    show(asdict(result), lines, as_json=as_json)
