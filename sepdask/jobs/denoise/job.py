"""Denoise an image of any size by sparse coding of its patches."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client
from numpy.typing import DTypeLike

from sepdask.engine.enquiry import Enquiry, Findings
from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.limits import usable_cores
from sepdask.engine.options import RunOptions, on_demand
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import run_job
from sepdask.engine.shapes import Request, ShapeLike
from sepdask.engine.stages import Block, Job, Stage
from sepdask.engine.workload import Rehearsal, Workload
from sepdask.errors import InputError, yes_or_no
from sepdask.geometry import Region, Shape
from sepdask.io.images import as_companion, as_source
from sepdask.io.lazy import unmodified_source
from sepdask.io.output_arrays import OutputArray, Tiling
from sepdask.io.output_folder import OutputFolder
from sepdask.io.output_ome import image_attributes
from sepdask.io.source import Source, read_mask
from sepdask.io.views import channel_indices, cropped, with_channels
from sepdask.jobs.denoise.settings import Settings
from sepdask.jobs.preview import Preview
from sepdask.kernels.halving import mean
from sepdask.models.denoiser import Denoiser, Piece
from sepdask.overlap import is_dask, is_xarray, map_located, real_array

# A tile in several stages of its making, a batch of patches, and the coder.
_SCRATCH_BYTES = 64 * 2**20


def denoise(
    image: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    sigma: Any = None,
    dictionary: Any = None,
    method: str | None = None,
    stride: ShapeLike = None,
    noise: str = "gaussian",
    gain: Any = None,
    offset: Any = None,
    mask: Any = None,
    skip_nan: bool = False,
    region: Any = None,
    channel: Any = None,
    dtype: DTypeLike | None = None,
    seed: int = 0,
    axes: str | None = None,
    level: int | None = None,
    voxel_size: Sequence[float] | None = None,
    chunk: ShapeLike = None,
    shard: ShapeLike = None,
    block: ShapeLike = None,
    ome_version: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    part: str | None = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> Any:
    """Denoise each channel of each frame of a 2D or 3D image.

    With ``out``, write OME-Zarr there as `segment` does, and return a report. Without it, return
    the same kind of array as ``image``: NumPy, lazy dask or xarray. Chunks and blocks never change
    the result.

    Parameters
    ----------
    sigma
        The noise's standard deviation, or one for each channel. Estimated if left out.
    dictionary
        One from `learn_dictionary`, a SeparableBank that approximates its atoms, or the path of
        either. If left out, one is learned from each channel by ``method`` ("ksvd", the default,
        "rank1" or "kronecker") with ``seed``.
    stride
        The step between patches, for all axes or each: 1 in 2D and 2 in 3D by default.
        A larger one is faster and less exact.
    noise, gain, offset
        With "poisson", the variance at a level is ``gain * (level - offset)``, and is stabilised.
        Both are estimated if left out.
    mask
        Where this is 0, values are neither used nor changed, and may be NaN.
    skip_nan
        NaN and infinity count as outside the mask.
    region
        Write only this box, equal to that part of the full run: the noise and the dictionary
        still come from the whole image. Only with ``out``.
    channel
        Denoise and write only these channels, by index or name. Only with ``out``.
    dtype
        The result's type, if not the image's. Values are rounded and clipped, never rescaled.
    dry_run, part, voxel_size, ome_version
        As for `segment`, and only with ``out``. A dry run learns nothing.
    axes, level, chunk, shard, block, overwrite, client, workers, scheduler, memory, progress
        As for `segment`. Without ``out``, the cluster only learns the dictionary, and a NumPy
        array is denoised on ``workers`` threads, by default one for each core.
    """
    options = RunOptions.parse(
        overwrite=overwrite,
        dry_run=dry_run,
        part=part,
        progress=progress,
        client=client,
        workers=workers,
        scheduler=scheduler,
        memory=memory,
    )
    if out is None:
        storage = {"chunk": chunk, "shard": shard, "block": block, "ome_version": ome_version}
        reading = {"level": level, "region": region, "channel": channel, "voxel_size": voxel_size}
        _check_without_out(image, **storage, **reading, part=part, dry_run=dry_run or None)
    else:
        folder = OutputFolder.at(out)
        for role, item in {"image": image, "dictionary": dictionary, "mask": mask}.items():
            if isinstance(item, str | os.PathLike):
                folder.refuse_overlap(role, item)
    declared = as_source(image, axes=axes, level=level)
    keep = None if mask is None else as_companion(mask, declared, "mask", axes=axes, level=level)
    source = as_source(declared, voxel_size=voxel_size)
    source = with_channels(source, channel_indices(source, channel))
    preview = Preview.of(source, region)
    settings = Settings.parse(
        source,
        noise=noise,
        sigma=sigma,
        gain=gain,
        offset=offset,
        dictionary=dictionary,
        method=method,
        stride=stride,
        seed=seed,
    )
    task = _Denoising(
        source, keep, _result_dtype(dtype, source), preview, yes_or_no("skip_nan", skip_nan)
    )
    if isinstance(image.data if is_xarray(image) else image, np.ndarray):
        task.check_whole()
    if out is not None:
        request = Request.parse(
            source.spatial_axes, preview.box.shape, chunk, shard, block, ome_version=ome_version
        )
        return run_job(_enquiry(task, settings, folder, options), folder, request, options)
    with on_demand(options, (source, keep)) as cluster:
        findings = settings.find(source, keep, task.dtype, cluster, progress)
    task = replace(task, denoisers=settings.denoisers(findings))
    return _like(image, task, workers or usable_cores())


def _check_without_out(image: Any, **options: Any) -> None:
    if isinstance(image, str | os.PathLike) or not hasattr(image, "shape"):
        raise InputError(
            "Without out, the image must be an array. Give out='result.ome.zarr', or pass "
            "sepdask.open_image(path) for a lazy result."
        )
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{' and '.join(given)} cannot be used without out. Give out, or drop it.")


def _result_dtype(dtype: DTypeLike | None, source: Source) -> np.dtype:
    try:
        result = source.dtype if dtype is None else np.dtype(dtype).newbyteorder("=")
    except TypeError:
        result = np.dtype(object)
    if result.kind not in "uif" or result.itemsize > 8:
        named = f"{source.name} holds {result}" if dtype is None else f"dtype is {dtype!r}"
        raise InputError(f"{named}, but the result needs a dtype such as 'uint16' or 'float32'.")
    return result


@dataclass(frozen=True)
class _Denoising:
    image: Source
    mask: Source | None
    dtype: np.dtype
    preview: Preview
    skip_nan: bool
    denoisers: tuple[Denoiser, ...] = ()

    @property
    def halo(self) -> Shape:
        return tuple(map(max, zip(*(denoiser.halo for denoiser in self.denoisers), strict=True)))

    @property
    def work(self) -> Workload:
        def on(sample: Source) -> _Denoising:
            return replace(self, image=sample, mask=None, preview=Preview.of(sample))

        work = Workload.of(
            Rehearsal(self.image, lambda sample: on(sample).compute),
            self.mask,
            self.denoisers,
            channels=range(self.image.n_channels),
            halo=self.halo,
            written_bytes=self.image.n_channels * self.dtype.itemsize,
            scratch_bytes=_SCRATCH_BYTES,
        )
        flags = self.skip_nan * (self.image.n_channels + 1)
        return self.preview.share_of(replace(work, read_bytes=work.read_bytes + flags))

    def check_whole(self) -> None:
        """An image in memory can be refused before anything is learned from it."""
        box = self.preview.box
        for frame in range(self.image.n_frames):
            self._pieces(self.image.read(box, frame=frame), box, frame)

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        """Read the block once, and denoise it a shard at a time."""
        block = self.preview.in_image(block)
        box = block.region.grown(self.halo, self.image.spatial_shape)
        pieces = self._pieces(self.image.read(box, frame=block.frame), box, block.frame)
        for shard in block.shards.values():
            result = np.empty((len(pieces), *shard.shape), self.dtype)
            for denoiser, piece, channel in zip(self.denoisers, pieces, result, strict=True):
                denoiser.fill(piece, shard, channel)
            yield [result]

    def on_array(
        self, data: np.ndarray, box: Region, region: Region, threads: int = 1
    ) -> np.ndarray:
        """The result in ``region``, from the ``data`` in ``box``. All are over t, c and space."""
        result = np.empty(region.shape, self.dtype)
        read, wanted = (Region(r.start[2:], r.stop[2:]) for r in (box, region))
        for frame, (values, channels) in enumerate(zip(data, result, strict=True), box.start[0]):
            pieces = self._pieces(values, read, frame, box.start[1])
            for number, (piece, out) in enumerate(zip(pieces, channels, strict=True), box.start[1]):
                self.denoisers[number].fill(piece, wanted, out, threads)
        return result

    def _pieces(self, data: np.ndarray, box: Region, frame: int, first: int = 0) -> list[Piece]:
        """One for each channel of ``data``, which are numbered from ``first``."""
        image = self.image
        inside = None if self.mask is None else read_mask(self.mask, box, frame)
        pieces = [Piece(values, inside, box, image.spatial_shape) for values in data]
        if self.skip_nan:
            return [piece.where_finite() for piece in pieces]
        for channel, piece in enumerate(pieces, first):
            place = {a: i for a, i in (("t", frame), ("c", channel)) if a in image.axes}
            piece.refuse_not_finite(image.name, place)
        return pieces


def _like(image: Any, task: _Denoising, threads: int) -> Any:
    """The result as an array of the same kind, shape and order of axes as ``image``."""
    source, given = task.image, real_array(image)
    is_opened = is_xarray(image) and unmodified_source(image) is not None
    stored = source.axes if is_opened else source.stored_axes
    order = [stored.index(axis) for axis in source.axes]
    data = given.reshape([source.sizes[axis] for axis in stored]).transpose(order)
    spread = data.reshape(source.n_frames, source.n_channels, *source.spatial_shape)
    if is_dask(spread):
        halo = (0, 0, *task.halo)
        result = map_located(task.on_array, spread, halo, dtype=task.dtype, name="denoise")
    else:
        whole = Region.whole(spread.shape)
        result = task.on_array(spread, whole, whole, threads)
    result = result.reshape(data.shape).transpose(np.argsort(order).tolist()).reshape(given.shape)
    if not is_xarray(image):
        return result
    return type(image)(result, image.coords, image.dims, image.name, image.attrs)


def _enquiry(
    task: _Denoising, settings: Settings, folder: OutputFolder, options: RunOptions
) -> Enquiry:
    image, mask = task.image, task.mask
    asked = {
        "kind": "denoise",
        "image": input_fingerprint(image, "image", folder),
        "mask": None if mask is None else input_fingerprint(mask, "mask", folder),
        "dtype": task.dtype.name,
        **settings.fingerprint(),
        **({"skip_nan": True} if task.skip_nan else {}),
        **task.preview.record,
    }
    like = cropped(image, task.preview.box)
    pyramid = Pyramid.of(like, folder, overwrite=options.overwrite)

    def build(task: _Denoising, tiling: Tiling) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        counts = image.n_frames, image.n_channels
        array = OutputArray("0", task.dtype, image.axes, *counts, like.spatial_shape, tiling)
        root = image_attributes(array, like, pyramid.steps, "denoised")
        root["sepdask"] = {"noise": [asdict(denoiser.noise) for denoiser in task.denoisers]}
        root["sepdask"] |= task.preview.record
        first = Stage("denoise", (array,), task.work, task.compute)
        return pyramid.stages(first, [[mean] * image.n_channels]), {"": root}

    def define(findings: Findings) -> Job:
        ready = replace(task, denoisers=settings.denoisers(findings))
        return Job(asked, ready.work, partial(build, ready))

    guess = partial(settings.guess, image, mask, for_timing=options.dry_run)
    find = partial(settings.find, image, mask, task.dtype, progress=options.progress)
    return Enquiry(asked, guess, find, define, (image, mask))
