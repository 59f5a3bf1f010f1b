"""A job whose inputs have been opened and checked, ready to be planned or run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Generic, Literal, TypeVar, cast

from distributed import Client

from sepdask.engine.estimates import EstimatedJob
from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.job import Job
from sepdask.engine.options import RunOptions
from sepdask.engine.planning.layout import LayoutOptions, ShapeLike
from sepdask.engine.planning.plan import Plan
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import JobReport, run_job, with_doubts
from sepdask.engine.worker import own_attributes
from sepdask.io.image.differences import GEOMETRY_FROM
from sepdask.io.image.image import Image
from sepdask.io.image.label_values import refuse_mask_without_zero
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.state import holds_output

Report = TypeVar("Report", bound=JobReport)
State = Literal["new", "unfinished", "finished"]


def output_state(folder: OutputFolder) -> State:
    """How far the output in ``folder`` has got, whichever job it belongs to."""
    if not holds_output(folder):
        return "new"
    return "finished" if own_attributes(folder.location)["complete"] else "unfinished"


@dataclass(frozen=True)
class PreparedJob(Generic[Report]):
    """``execute`` plans or runs the job. ``finish`` then adds its tables and totals."""

    folder: OutputFolder
    options: RunOptions
    execute: Callable[[RunOptions], JobReport | Plan]
    finish: Callable[[JobReport], Report]

    @property
    def state(self) -> State:
        return output_state(self.folder)

    def plan(self, **cluster: Any) -> Plan:
        """Estimate the job's memory, time and output. ``cluster`` overrides where it would run."""
        options = replace(self.options, dry_run=True, cluster=self.options.cluster | cluster)
        return cast(Plan, self.execute(options))

    def run(self, client: Client | None = None) -> Report:
        """Create or resume the output. A finished one is only compared with this job."""
        cluster = self.options.cluster | ({} if client is None else {"client": client})
        options = replace(self.options, dry_run=False, cluster=cluster)
        return with_doubts(self.finish(cast(JobReport, self.execute(options))))


@dataclass(frozen=True)
class Destination:
    """The output's folder, with the user's options for its layout and for the run."""

    folder: OutputFolder
    options: RunOptions
    chunk: ShapeLike
    shard: ShapeLike
    block: ShapeLike
    ome_version: str | None

    def fingerprint(self, image: Image | None, role: str) -> dict[str, Any] | None:
        """The fingerprint of an input, which is refused if the output could harm it."""
        if image is None:
            return None
        fingerprint = input_fingerprint(image, role, self.folder)
        if role == "mask" and self.recorded_job is None:
            refuse_mask_without_zero(image)
        return fingerprint

    @cached_property
    def recorded_job(self) -> dict[str, Any] | None:
        """The fingerprint in the output that would be resumed, or None for a new output."""
        if self.options.overwrite or not holds_output(self.folder):
            return None
        job = own_attributes(self.folder.location)["job"]
        return job if isinstance(job, dict) else {}

    @property
    def is_from_first_release(self) -> bool:
        """Whether sepdask 0.1 began the output, which then keeps to that release's method."""
        image = (self.recorded_job or {}).get("image")
        return isinstance(image, dict) and GEOMETRY_FROM not in image

    def layout(self, like: Image) -> LayoutOptions:
        """The user's shapes, checked for an output that covers ``like``."""
        shapes = self.chunk, self.shard, self.block
        return LayoutOptions.parse(like.spatial_axes, like.spatial_shape, *shapes, self.ome_version)

    def pyramid(self, like: Image) -> Pyramid:
        return Pyramid.of(like)

    def prepare(self, job: Job | EstimatedJob, like: Image) -> PreparedJob[JobReport]:
        """Return ``job``, ready to write an output that covers ``like``."""
        return self.prepare_with(job, like, lambda report: report)

    def prepare_with(
        self, job: Job | EstimatedJob, like: Image, finish: Callable[[JobReport], Report]
    ) -> PreparedJob[Report]:
        """As `prepare`, for a job that adds tables or totals to its report."""
        execute = partial(run_job, job, self.folder, self.layout(like))
        return PreparedJob(self.folder, self.options, execute, finish)
