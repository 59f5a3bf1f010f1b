"""The groups of options that jobs share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, Literal

from sepdask.jobs.declaration import values
from sepdask.jobs.declaration.base import Fields
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Box, Client, Shape, StrPath

if TYPE_CHECKING:
    from sepdask.io.image.image import Image

_IN_CLUSTER = "The cluster is in [cluster]."
_NO_OVERWRITE = "A job file replaces an output only when it is stale, with sepdask run --redo."
_VOXEL_SIZE = Option(
    "Z,Y,X", parse=values.parse_voxel_size, toml=values.one_or_list(values.check_not_negative)
)

Overwrite = Annotated[bool, Option(not_in_step=_NO_OVERWRITE)]


class InputOptions(Fields):
    """How to read the input."""

    _: KW_ONLY
    axes: Annotated[str | None, Option("LETTERS", toml=values.check_axes)] = None
    """A letter from tczyx for each stored axis, such as zyx, in place of what the file declares."""
    level: Annotated[int | None, Option("N", minimum=0)] = None
    """The pyramid level to read. By default 0, the finest."""
    voxel_size: Annotated[Sequence[float] | None, _VOXEL_SIZE] = None
    """Micrometres along each spatial axis, in place of what the file declares."""

    @property
    def reading(self) -> dict[str, Any]:
        """These options, as the keywords of `open_image`."""
        return {"axes": self.axes, "level": self.level, "voxel_size": self.voxel_size}


class OutputOptions(Fields):
    """What to write, and how to store it."""

    _: KW_ONLY
    region: Box = None
    """Only this box of the input, in voxels, such as "10:20,100:200,:". It keeps its place."""
    chunk: Shape = None
    """The output's chunks: one length, or one for each spatial axis. Chosen by default."""
    shard: Shape = None
    """The output's files, each a whole number of chunks. Chosen by default."""
    ome_version: Literal["0.4", "0.5"] | None = None
    """The version of OME-Zarr: 0.5 by default, or 0.4 (no shards) for older viewers."""
    report: Annotated[StrPath | None, Option("FILE.html", place="output")] = None
    """An HTML report to write when the output is finished."""


class ResumeOptions(Fields):
    """How to run a job that can be resumed. None of these changes the result."""

    _: KW_ONLY
    block: Shape = None
    """One task's work, a whole number of shards. Chosen from the cluster's memory by default."""
    overwrite: Overwrite = False
    """Replace an earlier sepdask output, in place of resuming it. Nothing else is replaced."""
    dry_run: Annotated[bool, Option(not_in_step="Use sepdask run --dry-run.")] = False
    """Give the job's plan, and write nothing."""
    part: Annotated[str | None, Option("I/N", not_in_step="Use sepdask run --part.")] = None
    """Do only part I (from 0) of N. Parts may run at once; a last run without this finishes."""


class ClusterOptions(Fields):
    """Where to run. By default on the current Dask client, or else on threads."""

    _: KW_ONLY
    client: Annotated[Client | None, Option(has_flag=False, not_in_step=_IN_CLUSTER)] = None
    """A Dask client to run on."""
    workers: Annotated[int | None, Option("N", not_in_step=_IN_CLUSTER)] = None
    """Start this many single-threaded worker processes on this machine."""
    scheduler: Annotated[str | None, Option("ADDRESS", not_in_step=_IN_CLUSTER)] = None
    """Run on the Dask scheduler at this address, or in this scheduler file."""
    memory: Annotated[str | int | None, Option("SIZE", not_in_step=_IN_CLUSTER)] = None
    """The memory of each worker that is started on this machine, such as 2GiB."""
    progress: Annotated[bool, Option(has_flag=False, not_in_step="It is always shown.")] = False
    """Show progress on stderr."""

    @property
    def cluster(self) -> dict[str, Any]:
        """These options, as the keywords of `connect`."""
        return {name: getattr(self, name) for name in ("client", "workers", "scheduler", "memory")}

    @contextmanager
    def connect(self, inputs: Sequence["Image | None"] = ()) -> Iterator[Client]:
        """Find or start the cluster. Its workers must see ``inputs``, which must not change."""
        from sepdask.cluster.connect import connect
        from sepdask.engine.fingerprints import unchanged_inputs

        with unchanged_inputs(inputs), connect(**self.cluster, inputs=inputs) as client:
            yield client


GROUPS = (InputOptions, OutputOptions, ResumeOptions, ClusterOptions)
