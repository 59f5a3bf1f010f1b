"""The ``threshold`` command."""

from typing import Annotated

from typer import Argument, Option

import sepdask as sd
from sepdask.cli.flag_groups import JobFlags
from sepdask.cli.options import Json, Out
from sepdask.cli.results import job_result, show
from sepdask.cluster.stopping import stoppable


def threshold(
    image: Annotated[str, Argument(metavar="SEGMENTED", help="An output of 'sepdask segment'.")],
    threshold: Annotated[float, Option(metavar="P", help="The new threshold, from 0 to 1.")],
    out: Out,
    labels_only: Annotated[
        bool, Option("--labels-only", help="Do not copy the probabilities.")
    ] = False,
    *,
    job: JobFlags,
    as_json: Json = False,
) -> None:
    """Label stored probabilities again at another threshold."""
    with stoppable(out, lambda: job.overwrite):  # also while the libraries load
        report = sd.threshold(image, threshold, out, labels_only=labels_only, **job.keywords())
    show(*job_result(report), as_json=as_json)
