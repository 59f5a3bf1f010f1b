"""A job that must first estimate or learn something from its input.

The findings are kept in the output, as another run, on another CPU, might find otherwise.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distributed import Client

from sepdask.engine.job import Job, Stage
from sepdask.engine.worker import on_output
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import ShardLayout
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import attributes_at
from sepdask.io.output.record import RECORDS_GROUP
from sepdask.io.output.state import find_resumable

_ESTIMATES = f"{RECORDS_GROUP}/findings"

Estimates = list[dict[str, Any]]
"""JSON for each channel."""


@dataclass(frozen=True)
class EstimatedJob:
    """``define`` gives the job for some findings, with the fingerprint ``asked``.

    ``find`` may be slow, and is given the means to start the cluster. ``guess`` is quick, and
    gives findings that cost as much to work with.
    """

    asked: dict[str, Any]
    guess: Callable[[], Estimates]
    find: Callable[[Callable[[], Client]], Estimates]
    define: Callable[[Estimates], Job]
    inputs: Sequence[Image | None] = ()

    def sketch(self) -> Job:
        """A job that is good only for planning."""
        return self._job(self.guess())

    def settle(self, cluster: Callable[[], Client]) -> Job:
        return self._job(json.loads(json.dumps(self.find(cluster))))

    def recall(self, folder: OutputFolder) -> Job:
        """The job with the findings that ``folder`` holds, unless that is another job's output."""
        attributes = on_output(folder, lambda: attributes_at(_ESTIMATES, folder.read_json))
        estimates = attributes.get("channels", [])
        find_resumable(folder, self._fingerprint(estimates))
        return self._job(estimates)

    def _job(self, estimates: Estimates) -> Job:
        job = self.define(estimates)

        def build(tiling: ShardLayout) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
            stages, groups = job.build(tiling)
            return stages, groups | {_ESTIMATES: {"channels": estimates}}

        return replace(job, fingerprint=self._fingerprint(estimates), build=build)

    def _fingerprint(self, estimates: Estimates) -> dict[str, Any]:
        """So that neither damaged findings nor those of a racing job are mixed into an output."""
        digest = hashlib.sha256(json.dumps(estimates, sort_keys=True).encode()).hexdigest()
        return self.asked | {"findings": digest}
