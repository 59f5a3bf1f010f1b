"""Choose the shapes of a job's chunks, shards and blocks.

Chunks and shards follow from the image alone, so that an output is the same on any cluster.
A block is a box of whole shards, and follows the cluster too.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from sepdask.cluster.resources import Capacity
from sepdask.engine.planning.memory import MemoryModel
from sepdask.errors import InputError, whole_number
from sepdask.geometry import Grid, Shape, round_up
from sepdask.io.output.arrays import ShardLayout
from sepdask.io.output.formats import FORMATS, OME_04, OME_05

ShapeLike = int | Sequence[int] | None

_CHUNK_VOXELS = 2**18
_SHARD_VOXELS = (2**18, 2**24)
# Enough shards to share among the cores of a machine; few enough for a file system.
_SHARDS_WANTED, _MAX_SHARDS = 32, 2**15
# Where a file is a chunk, which a viewer must decode whole: usually, and for a huge image.
_FILE_VOXELS, _MAX_FILE_VOXELS, _MAX_FILE_BYTES = 2**21, 2**24, 2**26
# A few seconds of work; but more where such blocks would decode each voxel over twice.
_USUAL_BLOCK_VOXELS, _MAX_BLOCK_VOXELS, _FAIR_DECODING = 2**27, 2**31, 2.0
# Decoding a voxel, and running a task at all, in units of the time to compute a voxel.
_DECODE_COST, _TASK_COST = 0.25, 2e5
# The same for a voxel in the halo of a block, which a network filters too.
_HALO_COST = 0.6
# What a task's block may take where the user has set no memory limit; and for a network.
_DEFAULT_TASK_MEMORY, _DEFAULT_NETWORK_MEMORY = 512 * 2**20, 2**30


@dataclass(frozen=True)
class LayoutOptions:
    """The shapes and the format that the user gave, checked against each other."""

    chunk: Shape | None
    shard: Shape | None
    block: Shape | None
    ome_version: str | None = None

    @classmethod
    def parse(
        cls,
        axes: str,
        shape: Shape,
        chunk: ShapeLike,
        shard: ShapeLike,
        block: ShapeLike,
        ome_version: str | None = None,
    ) -> "LayoutOptions":
        if not isinstance(ome_version, str | None) or ome_version not in (None, *FORMATS):
            raise InputError(
                f"ome_version is {ome_version!r}, but must be the text '0.4' or '0.5'."
            )
        given = {"chunk": chunk, "shard": shard, "block": block}
        shapes = {name: parse_shape(name, value, axes) for name, value in given.items()}
        sizes = {shapes["chunk"], shapes["shard"]} - {None}
        if ome_version == OME_04.ome_version and len(sizes) > 1:
            raise InputError(
                f"chunk is {shapes['chunk']} and shard is {shapes['shard']}, but OME-Zarr 0.4 has "
                "no shards: each file is one chunk. Leave shard out, or write OME-Zarr 0.5."
            )
        for (small, inner), (large, outer) in itertools.combinations(shapes.items(), 2):
            if inner is None or outer is None:
                continue
            # A block that spans an axis holds all its shards, whatever their length.
            spans = [large == "block" and o >= n for o, n in zip(outer, shape, strict=True)]
            if any(o % i and not s for o, i, s in zip(outer, inner, spans, strict=True)):
                raise InputError(
                    f"{large} is {outer}, but must be a whole number of {small}s of {inner} "
                    f"along each axis. Change one of them, or leave one out."
                )
        return cls(**shapes, ome_version=ome_version)


def parse_shape(name: str, value: ShapeLike, axes: str) -> Shape | None:
    if value is None:
        return None
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return (whole_number(name, value),) * len(axes)
    lengths = tuple(value)  # type: ignore[arg-type]
    if len(lengths) != len(axes):
        raise InputError(
            f"{name} is {lengths}, but must have one length for each of {', '.join(axes)}."
        )
    return tuple(whole_number(f"{name} along {a}", n) for a, n in zip(axes, lengths, strict=True))


def choose_layout(work: MemoryModel, layout_options: LayoutOptions) -> ShardLayout:
    """The chunks and shards of a new output."""
    form = FORMATS[layout_options.ome_version or OME_05.ome_version]
    if not form.has_shards:
        file = (
            layout_options.chunk
            or layout_options.shard
            or _default_file(work, layout_options.block)
        )
        return ShardLayout(file, file, form)
    chunk = layout_options.chunk or _default_chunk(work.shape, _CHUNK_VOXELS)
    shard = layout_options.shard
    if shard is None:
        shard = _default_shard(work, chunk)
        if layout_options.block is not None:
            units = layout_options.chunk or (1,) * len(chunk)
            shard = tuple(map(_fit_in_block, shard, layout_options.block, work.shape, units))
    if layout_options.chunk is None:
        chunk = tuple(map(_nearest_divisor, shard, chunk))
    return ShardLayout(chunk, shard)


def _default_file(work: MemoryModel, block: Shape | None) -> Shape:
    """The chunk for a format without shards: between a usual chunk and a shard in size."""
    wanted = min(max(work.voxels // _SHARDS_WANTED, _CHUNK_VOXELS), _FILE_VOXELS)
    wanted = max(wanted, min(2 * work.voxels // _MAX_SHARDS, _MAX_FILE_VOXELS))
    chunk = _default_chunk(work.shape, min(wanted, _MAX_FILE_BYTES // work.written_bytes))
    if block is None:
        return chunk
    return tuple(map(_fit_in_block, chunk, block, work.shape, itertools.repeat(1)))


def _default_chunk(shape: Shape, voxels: int) -> Shape:
    """A chunk of at most ``voxels``, as close to a cube as the image allows."""
    chunk = [1] * len(shape)
    while 2 * math.prod(chunk) <= voxels:
        short = [axis for axis in reversed(range(len(shape))) if chunk[axis] < shape[axis]]
        if not short:
            break
        axis = min(short, key=chunk.__getitem__)
        chunk[axis] = min(2 * chunk[axis], shape[axis])
    return tuple(chunk)


def _default_shard(work: MemoryModel, chunk: Shape) -> Shape:
    """Double the chunk along whichever axis wastes least on halos, until it is large enough."""
    voxels = work.n_frames * math.prod(work.shape)
    least, most = _SHARD_VOXELS
    wanted = min(max(voxels // _SHARDS_WANTED, least), most)
    # Past that size only to keep files few, and never so far that a small worker cannot cope.
    wanted = max(wanted, min(2 * voxels // _MAX_SHARDS, 4 * most))
    if work.shard_bytes is not None:
        wanted = min(wanted, work.shard_bytes // work.written_bytes)
    shard = chunk
    while True:
        larger = [
            (*shard[:axis], min(2 * shard[axis], round_up(n, chunk[axis])), *shard[axis + 1 :])
            for axis, n in reversed(list(enumerate(work.shape)))
            if shard[axis] < n
        ]
        larger = [option for option in larger if math.prod(option) <= wanted]
        if not larger:
            return shard
        shard = min(larger, key=lambda option: work.decoded(option) * work.read(option))


def _fit_in_block(shard: int, block: int, length: int, unit: int) -> int:
    if block >= length:
        return min(shard, max(block // unit, 1) * unit)
    return unit * _nearest_divisor(block // unit, shard // unit)


def _nearest_divisor(number: int, wanted: int) -> int:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    divisors = small + [number // d for d in small]
    return min(divisors, key=lambda d: max(d / wanted, wanted / d))


def choose_block(work: MemoryModel, shard: Shape, wanted: Shape | None, cluster: Capacity) -> Shape:
    """The block that should finish soonest within memory, or ``wanted`` in whole shards."""
    counts = Grid(work.shape, shard).counts
    if wanted is not None:
        return tuple(
            s * (count if b >= n else max(b // s, 1))
            for b, s, n, count in zip(wanted, shard, work.shape, counts, strict=True)
        )

    def fastest(blocks: list[Shape]) -> Shape:
        return min(blocks, key=lambda block: _duration(work, block, cluster.threads), default=shard)

    options = fitting_blocks(work, shard, cluster)
    usual = fastest([block for block in options if math.prod(block) <= _USUAL_BLOCK_VOXELS])
    return usual if work.decode_overhead(usual) <= _FAIR_DECODING else fastest(options)


def fitting_blocks(work: MemoryModel, shard: Shape, cluster: Capacity) -> list[Shape]:
    """Candidate blocks that fit in memory: fractions of each axis, and short runs of shards."""
    lengths = [
        sorted({s * k for i in range(1, min(count, 8) + 1) for k in (i, 2 * i, -(-count // i))})
        for s, count in zip(shard, Grid(work.shape, shard).counts, strict=True)
    ]
    # The caller's own process holds other data, and no limit would restart it.
    budget = work.budget(cluster) // (2 if cluster.in_process else 1)
    if not cluster.is_memory_given:
        usual = _DEFAULT_NETWORK_MEMORY if work.working_bytes else _DEFAULT_TASK_MEMORY
        budget = min(budget, max(usual, work.memory(shard, shard)))
    return [
        block
        for block in itertools.product(*lengths)
        if all(b < n + s for b, n, s in zip(block, work.shape, shard, strict=True))
        and math.prod(block) <= _MAX_BLOCK_VOXELS
        and work.memory(block, shard) <= budget
    ]


def _duration(work: MemoryModel, block: Shape, threads: int) -> float:
    """Estimate a stage's time with such blocks, in units of the time to compute one voxel."""
    per_frame = len(Grid(work.shape, block))
    voxels = math.prod(work.shape)
    frame = voxels + _DECODE_COST * work.decoded(block) + _TASK_COST * per_frame
    if work.working_bytes:
        frame += _HALO_COST * (work.read(block) - voxels)
    largest = frame * math.prod(map(min, block, work.shape)) / voxels
    rounds = -(-work.n_frames * per_frame // threads)
    return max(rounds * frame / per_frame, largest) + 0.25 * largest
