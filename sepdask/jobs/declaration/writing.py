"""The base class of the jobs that write OME-Zarr block by block."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from sepdask.cluster.stopping import stoppable
from sepdask.display import say, throughput
from sepdask.engine.task import BlockTask
from sepdask.errors import counted
from sepdask.jobs.declaration.base import JobSpec, Summary
from sepdask.jobs.declaration.groups import (
    ClusterOptions,
    InputOptions,
    OutputOptions,
    ResumeOptions,
)
from sepdask.jobs.declaration.parameters import parameters_of

if TYPE_CHECKING:
    from sepdask.engine.prepared import Destination, PreparedJob
    from sepdask.engine.run import JobReport
    from sepdask.io.image.image import Image

Report = TypeVar("Report", bound="JobReport")


class WritingJob(JobSpec[Report], InputOptions, OutputOptions, ResumeOptions, ClusterOptions):
    """A job whose first field is its input, and whose field ``out`` names its output."""

    keeps_shape: ClassVar[bool] = False
    """Its output is an image like its input, so the next step can be planned before it runs."""
    is_mask: ClassVar[bool] = False
    """Its output is a mask for later steps, so the next one reads the same image as this one."""

    def prepare(self) -> "PreparedJob[Report]":
        """Open and check the inputs, and return the job. Writes nothing."""
        raise TypeError(f"{type(self).__name__} must define prepare.")

    def summarise_results(self, report: Report) -> Summary:
        """What the command line prints besides the usual lines and fields."""
        return Summary({}, [])

    @property
    def inputs(self) -> dict[str, Any]:
        """The values of the fields that name inputs, by name."""
        names = (p.name for p in parameters_of(type(self)) if p.option.place == "input")
        return {name: getattr(self, name) for name in names}

    def destination(self) -> "Destination":
        """Where and how the output is written. Refuses one that overlaps an input."""
        from sepdask.engine.options import RunOptions
        from sepdask.engine.prepared import Destination
        from sepdask.io.output.folder import OutputFolder

        options = RunOptions.parse(
            overwrite=self.overwrite,
            dry_run=self.dry_run,
            part=self.part,
            progress=self.progress,
            **self.cluster,
        )
        folder = OutputFolder.at(self._out)
        for role, item in self.inputs.items():
            if isinstance(item, str | os.PathLike):
                folder.refuse_overlap(role, item)
        return Destination(folder, options, self.chunk, self.shard, self.block, self.ome_version)

    def execute(self) -> Any:
        with stoppable(self._out, lambda: self.overwrite):  # also while the libraries load
            self.check_report_file()
            job = self.prepare()
            if self.dry_run:
                return job.plan()
            report = job.run()
        self.write_report_file(report)
        return report

    def check_report_file(self) -> None:
        """Refuse an HTML report's file before the job, not after it."""
        if self.report is not None:
            from sepdask.report.page import report_destination

            report_destination(self.report, [*self.inputs.values(), self._out])

    def report_image(self) -> Any:
        """The image over which the report draws the result, or None for the recorded one."""
        return next(iter(self.inputs.values()))

    def write_report_file(self, done: Report) -> None:
        """Write the HTML report, if one was asked for."""
        if self.report is not None:
            from sepdask.jobs.inspect.spec import WriteReport

            image = self.report_image()
            page = WriteReport(done, self.report, images=image, axes=self.axes, level=self.level)
            path = page.execute()
            if self.progress:
                say(f"Wrote {path}")

    def summarise(self, result: Any) -> Summary:
        from sepdask.engine.worker import own_attributes

        if self.dry_run:
            return Summary(asdict(result), [str(result)])
        own = own_attributes(result.output)
        provenance = {name: own.get(name) for name in ("version", "libraries", "job")}
        found = self.summarise_results(result)
        fields = report_fields(result) | {"provenance": provenance, **found.fields}
        return Summary(fields, [*_run_lines(result), *found.lines])

    @property
    def _out(self) -> Any:
        return self.out  # type: ignore[attr-defined]


class BlockJob(WritingJob["JobReport"]):
    """A job that is one `BlockTask` on one image."""

    def task(self, image: "Image") -> BlockTask:
        """Check the opened image, and return what is computed from it."""
        raise TypeError(f"{type(self).__name__} must define task.")

    def prepare(self) -> "PreparedJob[JobReport]":
        from sepdask.engine.blockwise import prepare_task
        from sepdask.io.image.opening import as_image

        out = self.destination()
        image = as_image(next(iter(self.inputs.values())), **self.reading)
        return prepare_task(str(self.command), self.task(image), out, self.region)


def report_fields(report: "JobReport") -> dict[str, Any]:
    return asdict(report) | {"voxels_per_second": report.voxels_per_second}


def _run_lines(report: "JobReport") -> list[str]:
    what = f"part {report.part} of {report.output}" if report.part else report.output
    lines = [
        f"Wrote {what}: {report.voxels:,} voxels in {report.seconds:.1f} s, "
        f"{throughput(report.voxels_per_second)}"
    ]
    if report.complete and not report.voxels:
        lines = [f"{report.output} is complete. Its finest level was already done."]
    if report.blocks_skipped:
        lines.append(f"{report.blocks_skipped} of {report.blocks} blocks were already done.")
    if report.doubts:
        lines.append(f"It has {counted(len(report.doubts), 'doubt')}, which `sepdask info` lists.")
    if not report.complete:
        lines.append("After the parts, run the command once without --part to complete the output.")
    return lines
