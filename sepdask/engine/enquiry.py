"""A job that must first estimate or learn something from its input.

The findings are kept in the output, as another run, on another CPU, might find otherwise.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distributed import Client

from sepdask.engine.record import RECORDS_GROUP
from sepdask.engine.stages import Job, Stage
from sepdask.engine.task import on_output
from sepdask.io.output import find_resumable
from sepdask.io.output_arrays import Tiling
from sepdask.io.output_folder import OutputFolder
from sepdask.io.output_formats import attributes_at
from sepdask.io.source import Source

_FINDINGS = f"{RECORDS_GROUP}/findings"

Findings = list[dict[str, Any]]
"""JSON for each channel."""


@dataclass(frozen=True)
class Enquiry:
    """``define`` gives the job for some findings, with the fingerprint ``asked``.

    ``find`` may be slow, and is given the means to start the cluster. ``guess`` is quick, and
    gives findings that cost as much to work with.
    """

    asked: dict[str, Any]
    guess: Callable[[], Findings]
    find: Callable[[Callable[[], Client]], Findings]
    define: Callable[[Findings], Job]
    inputs: Sequence[Source | None] = ()

    def sketch(self) -> Job:
        """A job that is good only for planning."""
        return self._job(self.guess())

    def settle(self, cluster: Callable[[], Client]) -> Job:
        return self._job(json.loads(json.dumps(self.find(cluster))))

    def recall(self, folder: OutputFolder) -> Job:
        """The job with the findings that ``folder`` holds, unless that is another job's output."""
        attributes = on_output(folder, lambda: attributes_at(_FINDINGS, folder.read_json))
        findings = attributes.get("channels", [])
        find_resumable(folder, self._fingerprint(findings))
        return self._job(findings)

    def _job(self, findings: Findings) -> Job:
        job = self.define(findings)

        def build(tiling: Tiling) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
            stages, groups = job.build(tiling)
            return stages, groups | {_FINDINGS: {"channels": findings}}

        return replace(job, fingerprint=self._fingerprint(findings), build=build)

    def _fingerprint(self, findings: Findings) -> dict[str, Any]:
        """So that neither damaged findings nor those of a racing job are mixed into an output."""
        digest = hashlib.sha256(json.dumps(findings, sort_keys=True).encode()).hexdigest()
        return self.asked | {"findings": digest}
