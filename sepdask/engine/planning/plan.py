"""Estimate a job's blocks, memory, output size and time before it starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from dask.utils import format_bytes

from sepdask.cluster.resources import Capacity, limit_for
from sepdask.display import card
from sepdask.engine.job import Stage
from sepdask.engine.planning.layout import LayoutOptions, choose_block, fitting_blocks
from sepdask.engine.planning.memory import MemoryModel
from sepdask.engine.planning.timing import time_stage
from sepdask.errors import InputError, counted
from sepdask.geometry import Grid, Shape
from sepdask.io.output.formats import FORMATS

_MAX_DECODING = 3.0
_CUBE_SIDE = {2: 512, 3: 64}
_METADATA_BYTES = 4096
_MANY_FILES = 10**6


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What ``dry_run=True`` returns. ``str(plan)`` is for people, ``dataclasses.asdict`` for JSON.

    Attributes
    ----------
    shape, chunk, shard, block
        Along the spatial axes: of the image, of the output's storage, and of the main stage's task.
    ome_version
        Of the output. In 0.4 a file is one chunk, so ``shard`` equals ``chunk``.
    blocks, block_counts
        The shape and number of the blocks of each stage, by name, in the order that they run.
    halo_overhead, decode_overhead
        The voxels that the main stage reads, and those that it decodes, for each in the image.
    threads, worker_memory
        The tasks that run at once, and the most bytes that one worker holds.
    output_bytes, output_files
        The most for all stages and their records, before compression.
    core_hours
        For the whole job, if no voxel is masked or constant. None if nothing was timed.
    advice
        Sentences on what would make the job faster, or makes these figures less sure.
    """

    shape: Shape
    chunk: Shape
    shard: Shape
    ome_version: str
    block: Shape
    blocks: dict[str, Shape]
    block_counts: dict[str, int]
    halo_overhead: float
    decode_overhead: float
    threads: int
    worker_memory: int
    output_bytes: int
    output_files: int
    core_hours: float | None
    advice: tuple[str, ...]

    def __str__(self) -> str:
        rows = (f"{name:9}{text}" for name, text in self._rows().items())
        return "\n".join([*rows, *self.advice])

    def _repr_html_(self) -> str:
        advice = {"advice": " ".join(self.advice)} if self.advice else {}
        return card("Plan", self._rows() | advice)

    def _rows(self) -> dict[str, str]:
        first, *later = self.block_counts.values()
        more = f", then {sum(later):,} in {counted(len(later), 'later stage')}" if later else ""
        files = f" in shards of {_box(self.shard)}"
        if not FORMATS[self.ome_version].has_shards:
            files = f", each a file, as OME-Zarr {self.ome_version} has no shards"
        rows = {
            "image": _box(self.shape),
            "storage": f"chunks of {_box(self.chunk)}{files}",
            "blocks": f"{first:,} of {_box(self.block)}{more}",
            "overhead": f"{self.halo_overhead:.2f} times the image is read, with halos, "
            f"and {self.decode_overhead:.2f} times is decoded",
            "memory": f"at most {format_bytes(self.worker_memory)} a worker",
            "output": f"at most {format_bytes(self.output_bytes)} before compression, "
            f"in {self.output_files:,} files",
        }
        if self.core_hours is not None:
            at_once = min(self.threads, first)
            rows["time"] = (
                f"{_duration(self.core_hours, 'core-')}, or {_duration(self.core_hours / at_once)} "
                f"on {counted(at_once, 'core')}; less where the image is masked or constant"
            )
        return rows


def make_plan(
    stages: Sequence[Stage], layout_options: LayoutOptions, cluster: Capacity, *, timed: bool
) -> Plan:
    """Choose each stage's blocks, or refuse the budget. ``timed`` computes a few samples here."""
    blocks = {stage.name: _block_of(stage, layout_options, cluster) for stage in stages}
    first = stages[0]
    work, block = first.work, blocks[first.name]
    layout = next((s for s in stages if s.arrays[0].path == "0"), first).arrays[0].layout
    advice = _decoding_advice(work, block, _shard(first), cluster)
    core_hours = None
    if timed:
        rates = time_stage(first)
        decoded = work.n_frames * work.decoded(block)
        # A later stage decodes what an earlier one encoded, which takes about as long.
        later = sum(_later_voxels(stage) for stage in stages[1:]) * rates.encode
        once = decoded * rates.decode + work.voxels * (rates.compute + rates.encode)
        seconds = later + once * max(sum(stage.work.read_bytes > 0 for stage in stages), 1)
        core_hours = seconds / 3600
        if rates.on_noise:
            advice.append("Every sample of the image was constant, so the time is that for noise.")
    metadata_files = _count_metadata(stages)
    files = sum(len(s.arrays[0].shards) * (len(s.arrays) + 1) for s in stages) + metadata_files
    if files > _MANY_FILES and not layout.form.has_shards:
        advice.append(
            "So many files strain a file system. A larger --chunk makes fewer, and so does "
            "OME-Zarr 0.5, which packs chunks into shards."
        )
    return Plan(
        shape=work.shape,
        chunk=layout.chunk,
        shard=layout.shard,
        ome_version=layout.form.ome_version,
        block=block,
        blocks=blocks,
        block_counts={
            s.name: s.work.n_frames * len(Grid(s.arrays[0].spatial_shape, blocks[s.name]))
            for s in stages
        },
        halo_overhead=work.read(block) / math.prod(work.shape),
        decode_overhead=work.decode_overhead(block),
        threads=cluster.threads,
        worker_memory=max(s.work.worker_memory(blocks[s.name], _shard(s), cluster) for s in stages),
        output_bytes=sum(map(_stored_bytes, stages)) + _METADATA_BYTES * metadata_files,
        output_files=files,
        core_hours=core_hours,
        advice=tuple(advice),
    )


def _shard(stage: Stage) -> Shape:
    return stage.arrays[0].layout.shard


def _block_of(stage: Stage, layout_options: LayoutOptions, cluster: Capacity) -> Shape:
    work, shard = stage.work, _shard(stage)
    block = choose_block(work, shard, stage.wanted_block(layout_options.block), cluster)
    if work.memory(block, shard) <= work.budget(cluster):
        return block
    peak, budget = work.worker_memory(block, shard, cluster), work.budget(cluster)
    mebibytes = 64 * math.ceil(limit_for(peak) / 2**26)
    remedies = [f"give each worker at least {mebibytes}MiB (--memory, memory=)"]
    if cluster.worker_threads > 1:
        remedies.append(f"run fewer than {cluster.worker_threads} threads in each (--workers)")
    tiny = (1,) * len(shard)
    if work.memory(shard, shard) <= budget:
        remedies.append("give a smaller --block, or none")
    elif work.is_conversion and work.memory(work.input_chunk, shard) > budget:
        remedies.append("save the input in strips or tiles, as each is decoded whole")
    elif work.memory(tiny, tiny) <= budget:
        remedies.append(f"give a --shard below {_box(shard)} (with --overwrite if it has begun)")
    elif 2 * work.decoding_memory > work.memory(shard, shard):
        remedies.append(_conversion(work))
    if work.array_bytes > peak // 4 and not cluster.in_process:
        remedies.append("give the image as a file, since every worker holds a copy of an array")
    raise InputError(
        f"The workers have too little memory: blocks of {_box(block)} in the stage "
        f"{stage.name!r} would take {format_bytes(peak)} in each, and a fifth of the limit is "
        f"kept free. To run it, {'; or '.join(remedies)}."
    )


def _decoding_advice(work: MemoryModel, block: Shape, shard: Shape, cluster: Capacity) -> list[str]:
    overhead = work.decode_overhead(block)
    if overhead <= _MAX_DECODING or work.is_conversion:
        return []
    fact = f"Each voxel is decoded {overhead:.1f} times"
    options = [block, *fitting_blocks(work, shard, cluster)]
    best = min(options, key=work.decoded)
    if work.decode_overhead(best) <= _MAX_DECODING:
        return [f"{fact}. Blocks of {_box(best)} would decode less, but keep fewer cores busy."]
    cubes = replace(work, input_chunk=(_CUBE_SIDE[len(block)],) * len(block))
    if math.prod(work.input_chunk) <= math.prod(cubes.input_chunk):
        return [f"{fact}, because the blocks are small. More memory would allow larger ones."]
    return [
        f"{fact}, and no block of a workable size brings that down to {_MAX_DECODING:g}, because "
        f"the input is stored in chunks of {_box(work.input_chunk)}. For a faster job, first "
        f"{_conversion(work)}."
    ]


def _conversion(work: MemoryModel) -> str:
    side, n = _CUBE_SIDE[len(work.shape)], len(work.shape)
    kind = "cubic" if n == 3 else "square"
    return (
        f"convert the input to zarr with {kind} chunks, such as {_box((side,) * n)} "
        "(sepdask convert IMAGE --out NEW.ome.zarr)"
    )


def _later_voxels(stage: Stage) -> int:
    """The number of voxels that a later stage reads and writes."""
    return stage.work.voxels * (math.prod(stage.factors or ()) + 1)


def _stored_bytes(stage: Stage) -> int:
    """An upper bound on the bytes that a stage stores, with padding, checksums and indices."""
    total = len(stage.arrays[0].shards) * (16 * len(stage.arrays) + 4)
    for array in stage.arrays:
        chunk, shard = array.layout.chunk, array.layout.shard
        n_chunks = array.n_frames * array.n_channels * len(Grid(array.spatial_shape, chunk))
        index = 16 * array.n_channels * len(Grid(shard, chunk)) + 4
        total += n_chunks * (math.prod(chunk) * array.dtype.itemsize + 20)
        total += len(array.shards) * index
    return total


def _count_metadata(stages: Sequence[Stage]) -> int:
    """The number of metadata files: those of each array and group, and a few to spare."""
    names = [a.path for s in stages for a in s.arrays] + [s.record.path for s in stages]
    paths = map(PurePosixPath, names)
    nodes = len({node for path in paths for node in (path, *path.parents)}) + 4
    return nodes * len(stages[0].record.documents())


def _box(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def _duration(hours: float, prefix: str = "") -> str:
    units = (("hours", hours), ("minutes", 60 * hours), ("seconds", 3600 * hours))
    unit, count = next((pair for pair in units if pair[1] >= 1), units[-1])
    return f"{count:,.1f} {prefix}{unit}"
