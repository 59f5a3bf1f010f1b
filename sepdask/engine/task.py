"""What a job computes in each block. This file is quick to import, so a spec.py may use it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from sepdask.geometry import Region, Shape

if TYPE_CHECKING:
    import numpy as np
    from distributed import Client
    from numpy.typing import DTypeLike

    from sepdask.engine.estimates import Estimates
    from sepdask.engine.planning.memory import MemoryModel
    from sepdask.io.image.image import Image
    from sepdask.io.output.arrays import OutputArray
    from sepdask.kernels.downsample import Rule

Groups = dict[str, dict[str, Any]]
"""The attributes of each zarr group of an output, by its path."""


@dataclass(frozen=True)
class OutputSpec:
    """One array of an output, with its pyramid."""

    name: str
    dtype: DTypeLike
    n_channels: int | None = None
    """None for an array with no channel axis."""
    rules: Sequence[Rule] | None = None
    """``rules[c]`` downsamples channel c. By default each takes the mean."""
    group: str = ""
    """The path of the group that holds it."""
    is_sparse: bool = False
    """Whether it is mostly runs of one value, as labels are."""


@dataclass(frozen=True)
class Piece:
    """The input around one shard. Boxes are in the image's coordinates.

    ``data`` is (channels, *box.shape), and must not be written to. It covers ``region``, which
    is to be computed, and at least the halo around that, as far as the image goes. A task that
    goes slice by slice gets 2D pieces, whose ``z`` is the slice's index.
    """

    data: np.ndarray
    box: Region
    region: Region
    frame: int = 0
    mask: np.ndarray | None = None
    """Where the job's mask is not zero, in ``box``. None if it has no mask."""
    others: Sequence[np.ndarray] = ()
    """As ``data``, for each of the task's `other_images`."""
    z: int | None = None
    padding: np.ndarray | None = None
    """Where ``data`` was zero padding before it was filled, in ``box``. None if nowhere."""

    @property
    def inner(self) -> Region:
        """``region``, as indices into ``data``."""
        return self.region.relative_to(self.box)

    @property
    def corner(self) -> Shape:
        """The index in the image of the first voxel of ``data``, along all its spatial axes."""
        return self.box.start if self.z is None else (self.z, *self.box.start)

    def within(self, box: Region) -> Piece:
        """The same piece, with only the data in ``box``."""
        here: Any = (..., *box.relative_to(self.box).slices)
        mask = None if self.mask is None else self.mask[here]
        others = [other[here] for other in self.others]
        padding = None if self.padding is None else self.padding[here]
        data = self.data[here]
        return replace(self, data=data, box=box, mask=mask, others=others, padding=padding)

    def around(self, halo: Shape) -> Piece:
        """The same piece, with only the data within ``halo`` of its region."""
        return self.within(self.inner.grown(halo, self.box.shape).shifted(self.box.start))


@dataclass(frozen=True)
class BlockTask(ABC):
    """A function of an image that needs only a halo around each voxel.

    A subclass adds its settings as fields, and defines `outputs` and `compute`. The engine reads
    blocks, skips those outside the mask, goes through frames and slices, crops to a region, plans
    memory, and writes shards and pyramids.
    """

    image: Image
    mask: Image | None = field(default=None, kw_only=True)

    is_zero_outside_mask: ClassVar[bool] = True
    """Whether a shard that lies wholly outside the mask is all zeros, and need not be read."""

    reads_image: ClassVar[bool] = True
    """False if `compute` reads what it needs by itself. Its pieces then have no channels."""

    @abstractmethod
    def outputs(self) -> Sequence[OutputSpec]:
        """The arrays that are written."""

    @abstractmethod
    def compute(self, piece: Piece) -> Sequence[np.ndarray]:
        """Return an array of (channels, *piece.region.shape) for each of the outputs."""

    @property
    def halo(self) -> Shape:
        """The context needed along each axis. With two lengths, a stack goes slice by slice."""
        return (0,) * len(self.image.spatial_shape)

    @property
    def channels(self) -> Sequence[int]:
        """The image's channels to read."""
        return range(self.image.n_channels)

    @property
    def other_images(self) -> Sequence[Image]:
        """Further inputs of the image's shape."""
        return ()

    @property
    def padding_fill(self) -> tuple[float, ...] | None:
        """Each channel's background, if zero padding is to be treated as the image's edge is."""
        return None

    @property
    def computes_whole_blocks(self) -> bool:
        """Whether a piece is a whole block and not a shard, because work in the halo is costly."""
        return False

    def fingerprint(self) -> dict[str, Any]:
        """JSON for all that decides the result, besides the image, the mask and the region.

        By default, the subclass's own fields.
        """
        return {each.name: getattr(self, each.name) for each in fields(self)[2:]}

    def parameters(self) -> Any:
        """What each worker must hold, such as a model, for the plan to measure."""
        return None

    def memory(self, usual: MemoryModel) -> MemoryModel:
        """Add what `compute` holds besides its input and its results."""
        return usual

    def on_sample(self, sample: Image) -> Self:
        """The same task on a small image in memory, which the plan times."""
        return replace(self, image=sample, mask=None)

    @property
    def needs_estimates(self) -> bool:
        """Whether `estimate` must run first."""
        return False

    def placeholder_estimates(self) -> Estimates:
        """Quick stand-ins for those of `estimate`, which are good only for planning."""
        return []

    def estimate(self, cluster: Callable[[], Client], region: Region) -> Estimates:
        """Measure the image before any block is computed. The result is stored in the output.

        Calling ``cluster`` starts the cluster. ``region`` is the box that will be written.
        """
        return []

    def with_estimates(self, estimates: Estimates) -> Self:
        """The task that uses these estimates."""
        return self

    def notes(self) -> Mapping[str, Any]:
        """JSON to keep in the output's attribute "sepdask"."""
        return {}

    def groups(self, arrays: Sequence[OutputArray], like: Image, steps: Sequence[Shape]) -> Groups:
        """The OME metadata of ``arrays``, which lie where ``like`` does."""
        from sepdask.io.output.ome import image_attributes

        return {"": image_attributes(arrays[0], like, steps, self.outputs()[0].name)}
