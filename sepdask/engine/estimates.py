"""A job that must first estimate or learn something from its input.

The estimates are stored in the output, as another run, on another CPU, might get others.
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
    """``job_with`` returns the job for some estimates. ``fingerprint`` is that job's, less them.

    ``estimate`` may be slow, and is given a function that starts the cluster. ``placeholders``
    is quick, and returns estimates that cost as much to compute with.
    """

    fingerprint: dict[str, Any]
    placeholders: Callable[[], Estimates]
    estimate: Callable[[Callable[[], Client]], Estimates]
    job_with: Callable[[Estimates], Job]
    inputs: Sequence[Image | None] = ()

    def for_planning(self) -> Job:
        """Return the job with placeholder estimates."""
        return self._job(self.placeholders())

    def with_new_estimates(self, cluster: Callable[[], Client]) -> Job:
        return self._job(json.loads(json.dumps(self.estimate(cluster))))

    def with_stored_estimates(self, folder: OutputFolder) -> Job:
        """Return the job with the estimates in ``folder``. Another job's output is refused."""
        attributes = on_output(folder, lambda: attributes_at(_ESTIMATES, folder.read_json))
        estimates = attributes.get("channels", [])
        find_resumable(folder, self._fingerprint(estimates))
        return self._job(estimates)

    def _job(self, estimates: Estimates) -> Job:
        job = self.job_with(estimates)

        def build(layout: ShardLayout) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
            stages, groups = job.build(layout)
            return stages, groups | {_ESTIMATES: {"channels": estimates}}

        return replace(job, fingerprint=self._fingerprint(estimates), build=build)

    def _fingerprint(self, estimates: Estimates) -> dict[str, Any]:
        """Include a digest, so that damaged estimates, or a racing job's, are never mixed in."""
        digest = hashlib.sha256(json.dumps(estimates, sort_keys=True).encode()).hexdigest()
        return self.fingerprint | {"findings": digest}
