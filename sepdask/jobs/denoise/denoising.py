"""What is done with one box of an image, on a worker or in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sepdask.engine.job import Block
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image, read_mask
from sepdask.models.denoising.denoiser import Denoiser, Piece

# A tile in several stages of its making, a batch of patches, and the coder.
_SCRATCH_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Denoising:
    image: Image
    mask: Image | None
    dtype: np.dtype
    preview: OutputRegion
    skip_nan: bool
    denoisers: tuple[Denoiser, ...] = ()

    @property
    def halo(self) -> Shape:
        return tuple(map(max, zip(*(denoiser.halo for denoiser in self.denoisers), strict=True)))

    @property
    def work(self) -> MemoryModel:
        def on(sample: Image) -> Denoising:
            return replace(self, image=sample, mask=None, preview=OutputRegion.of(sample))

        work = MemoryModel.of(
            TimingSample(self.image, lambda sample: on(sample).compute),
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
