"""A network of separable filters and pointwise mixings, which starts with the model's bank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sepdask.errors import InputError, check_bool, one_of, whole_number
from sepdask.filters.archive import Archive, LimitError, frozen_array
from sepdask.filters.banks import SeparableBank
from sepdask.geometry import Region, Shape
from sepdask.kernels.borders import gather
from sepdask.kernels.classify.pointwise import to_rough_probabilities
from sepdask.kernels.network.architecture import Architecture, StageShape
from sepdask.kernels.network.ends import is_readable
from sepdask.kernels.network.inference import Screen, Voxels, even_cells, run_network, working_bytes
from sepdask.models.features import Features, Normalisation, refuse_if_reached
from sepdask.models.limits import MAX_REACH, MAX_SCALES, MAX_SCRATCH, MAX_STAGES, MAX_WIDTH

PRESETS = ("multiscale", "deep")

_LARGEST = float(np.finfo(np.float32).max)
_LEAST_KNEE = 1e-3
_CERTAIN = 100.0  # a logit past which the probability no longer changes
_LEAST_PROBABILITY = 2e-35  # just over what such a logit gives
# A region is evaluated in parts no larger than this, as some whole planes of each are held.
_LARGEST_PART = {2: (8192, 1024), 3: (1024, 512, 512)}
_LARGEST_COPY = {2: (2048, 1024), 3: (128, 256, 256)}  # where a part must be copied first


@dataclass(frozen=True, eq=False)
class Stage:
    """``filtered(x) @ weights + biases``, plus ``x`` if residual, at one ``scale``.

    ``factors`` holds an array (inputs, taps) for each axis, in the order of correlation. An axis
    with a single tap is not filtered, and that tap is 1.
    """

    factors: tuple[np.ndarray, ...]
    dilations: Shape
    weights: np.ndarray
    biases: np.ndarray
    residual: bool
    scale: int = 0

    def __post_init__(self) -> None:
        factors = tuple(frozen_array("a stage's filters", f, ndim=2) for f in self.factors)
        object.__setattr__(self, "factors", factors)
        object.__setattr__(self, "weights", frozen_array("a stage's weights", self.weights, ndim=2))
        object.__setattr__(self, "biases", frozen_array("a stage's biases", self.biases, ndim=1))
        whole_number("a stage's scale", self.scale, minimum=0, maximum=MAX_SCALES - 1)
        for dilation in self.dilations:
            whole_number("a dilation", dilation, maximum=MAX_REACH)
        n_in, n_out = self.weights.shape
        fits = len(factors) == len(self.dilations) and len(self.biases) == n_out
        fits &= n_in == n_out or not check_bool("residual", self.residual)
        for factor in factors:
            fits &= len(factor) == n_in and factor.shape[1] % 2 == 1
            fits &= factor.shape[1] > 1 or bool((factor == 1).all())
        if not fits:
            raise InputError("a stage's filters, weights and biases do not fit one another")

    @property
    def shape(self) -> StageShape:
        taps = tuple(factor.shape[1] for factor in self.factors)
        return StageShape(len(self.biases), taps, self.dilations, self.residual, self.scale)


@dataclass(frozen=True, eq=False)
class NetworkClassifier:
    """The ``stages`` and ``pooling`` of an `Architecture`, with their parameters.

    The first stage only mixes, as its filters are the model's bank. The last gives logits as a
    `DenseClassifier` does, followed by one regression output for each name in ``extra_outputs``.
    ``name`` is the preset. A network of one scale reflects the image at its edges. ``screen`` holds
    the weights of a `Screen`, by which cells of sure background skip the finest scales.
    """

    stages: tuple[Stage, ...]
    pooling: tuple[Shape, ...] = ()
    name: str = "deep"
    extra_outputs: tuple[str, ...] = ()
    prior_shifts: tuple[float, ...] = ()  # within the logits' biases; further training undoes them
    screen: np.ndarray | None = None
    knees: tuple[float, ...] = ()  # as in an `Architecture`

    def __post_init__(self) -> None:
        one_of("the network's name", self.name, PRESETS)
        shapes = [stage.shape for stage in self.stages]
        if not 2 <= len(shapes) <= MAX_STAGES or max(s.width for s in shapes) > MAX_WIDTH:
            raise LimitError(
                f"A network has 2 to {MAX_STAGES} stages of up to {MAX_WIDTH} channels."
            )
        ones = (1,) * len(shapes[0].taps)
        if (
            [s.width for s in shapes[:-1]] != [len(stage.weights) for stage in self.stages[1:]]
            or {len(lengths) for lengths in (*(s.taps for s in shapes), *self.pooling)}
            != {len(ones)}
            or shapes[0] != StageShape(shapes[0].width, ones, ones)
            or not Architecture(1, 1, tuple(shapes), self.pooling).is_u_shaped()
            or not all(isinstance(name, str) for name in self.extra_outputs)
            or len(self.prior_shifts) not in (0, self.n_outputs)
        ):
            raise InputError("the classifier's stages do not fit one another")
        if not all(_LEAST_KNEE <= knee <= 1 / _LEAST_KNEE for knee in self.knees):
            raise InputError(f"a network's knees must be from {_LEAST_KNEE} to {1 / _LEAST_KNEE}")
        if self.screen is not None:
            object.__setattr__(self, "screen", frozen_array("the screen", self.screen, ndim=2))
            network = Architecture(1, 1, tuple(shapes), self.pooling)
            shape = max(self.n_outputs - 1, 1), network.n_inputs(network.screened_stage) + 1
            if not self.pooling or self.screen.shape != shape:
                raise InputError("the classifier's screen does not fit its stages")

    @classmethod
    def from_parameters(
        cls, network: Architecture, parameters: np.ndarray, name: str, extra: Sequence[str] = ()
    ) -> tuple[tuple[SeparableBank, ...], NetworkClassifier]:
        """Each channel's bank, and the classifier. It is the reverse of `parameters`."""
        stages, banks = [], []
        for k, shape in enumerate(network.stages):
            mixing, filtered = network.mixing(parameters, k), network.factors(parameters, k)
            ones = np.ones((len(mixing) - 1, 1))
            factors = tuple(filtered.get(axis, ones) for axis in range(network.ndim))
            if k == 0:
                by_channel = (np.split(f[:, ::-1], network.n_channels) for f in factors)
                banks = [SeparableBank(own) for own in zip(*by_channel, strict=True)]
                factors = (ones,) * network.ndim
            weights, biases = mixing[:-1], mixing[-1]
            stages.append(Stage(factors, shape.dilations, weights, biases, *shape[-2:]))
        classifier = cls(tuple(stages), network.pooling, name, tuple(extra), knees=network.knees)
        return tuple(banks), classifier

    @property
    def n_inputs(self) -> int:
        return len(self.stages[0].weights)

    @property
    def n_outputs(self) -> int:
        """The number of logits."""
        return len(self.stages[-1].biases) - len(self.extra_outputs)

    def check(self, features: Features) -> None:
        """Refuse a bank that cannot be the first stage's, and a network past the limits."""
        bank = features.banks[0]
        is_plain = isinstance(bank, SeparableBank) and bank.weights is None
        if not is_plain or [n % 2 for n in bank.size] != [1] * len(self.stages[0].factors):
            raise InputError("a network needs separable filters of odd size on its axes")
        if len(self.knees) not in (0, len(features.banks)):
            raise InputError("a network needs a knee for each channel, or none")
        network = self.architecture(features)
        if max(network.halo) > MAX_REACH:
            raise LimitError(
                f"The model reaches {network.halo} voxels, and the limit is {MAX_REACH}."
            )
        if working_memory(network, np.dtype(np.float32), _LARGEST_PART[network.ndim]) > MAX_SCRATCH:
            raise LimitError("The model is so wide and reaches so far that it needs over 4 GiB.")

    def architecture(self, features: Features) -> Architecture:
        bank, first = features.banks[0], self.stages[0].shape
        shapes = (first._replace(taps=bank.size), *(stage.shape for stage in self.stages[1:]))
        return Architecture(len(features.banks), len(bank), shapes, self.pooling, self.knees)

    def parameters(self, features: Features) -> np.ndarray:
        """The bank and the stages, laid out as their `architecture` says."""
        network = self.architecture(features)
        parameters = np.zeros(network.size, np.float32)
        for k, stage in enumerate(self.stages):
            network.mixing(parameters, k)[...] = np.vstack([stage.weights, stage.biases])
            factors = stage.factors if k else bank_taps(features.banks)
            for axis, view in network.factors(parameters, k).items():
                view[...] = factors[axis]
        return parameters

    def one_slice_deep(self) -> NetworkClassifier:
        """A 2D classifier as a 3D one, which takes each slice of a stack alone."""
        stages = (
            replace(
                stage,
                factors=(np.ones((len(stage.weights), 1)), *stage.factors),
                dilations=(1, *stage.dilations),
            )
            for stage in self.stages
        )
        return replace(self, stages=tuple(stages), pooling=tuple((1, *f) for f in self.pooling))

    def sweep(
        self,
        features: Features,
        data: np.ndarray,
        region: Region,
        keep: np.ndarray | None,
        origin: Shape | None = None,
        negligible: float = 0,
        background: int = 0,
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """As `DenseClassifier.sweep`, with the probabilities followed by any extra outputs.

        ``origin`` is the index in the image of the first voxel of ``data``, by default 0.
        ``background`` is the index of that class's logit, if there are several.
        """
        screen = None
        if self.screen is not None:
            fill = np.full(len(self.stages[-1].biases), -_CERTAIN)
            fill[background] = 0 if self.n_outputs > 1 else fill[background]
            screen = Screen(self.screen, fill)
        network, parameters = self.architecture(features), self.parameters(features)
        for tile, values in network_outputs(
            network, parameters, features.normalisation, data, region, keep, origin, screen
        ):
            scores = values[: self.n_outputs].reshape(self.n_outputs, -1)
            to_rough_probabilities(scores, negligible)
            if screen and not negligible:
                scores *= scores > _LEAST_PROBABILITY
            yield tile, values

    def to_archive(self) -> Archive:
        """Version 1 knows only networks of one scale, with no other outputs than logits."""
        is_plain = not (self.pooling or self.extra_outputs or self.knees) and self.name == "deep"
        parts = {}
        for k, stage in enumerate(self.stages):
            arrays = {f"factor{axis}": factor for axis, factor in enumerate(stage.factors)}
            arrays |= {"weights": stage.weights, "biases": stage.biases}
            meta = {"dilations": stage.dilations, "residual": stage.residual}
            parts[f"stage{k}"] = Archive(
                "stage", meta | ({} if is_plain else {"scale": stage.scale}), arrays
            )
        if is_plain:
            return Archive.of_parts("deep", {"n_stages": len(parts)}, parts)
        fields: dict[str, object] = {"pooling": self.pooling, "name": self.name}
        fields["extra_outputs"] = self.extra_outputs
        fields |= {"prior_shifts": self.prior_shifts} if self.prior_shifts else {}
        fields |= {"knees": self.knees} if self.knees else {}
        archive = Archive.of_parts("network", {"n_stages": len(parts), **fields}, parts)
        screen = {} if self.screen is None else {"screen": self.screen}
        return replace(archive, arrays={**archive.arrays, **screen}, version=2)

    @classmethod
    def from_archive(cls, archive: Archive) -> NetworkClassifier:
        stages, meta = [], archive.meta
        for part in (archive.part(f"stage{k}") for k in range(meta["n_stages"])):
            arrays, dilations = part.arrays, tuple(part.meta["dilations"])
            factors = tuple(arrays[f"factor{axis}"] for axis in range(len(dilations)))
            flags = check_bool("residual", part.meta["residual"]), part.meta.get("scale", 0)
            stages.append(Stage(factors, dilations, arrays["weights"], arrays["biases"], *flags))
        if archive.kind == "deep":
            return cls(tuple(stages))
        pooling = tuple(
            tuple(whole_number("a pooling factor", f, maximum=2) for f in factors)
            for factors in meta["pooling"]
        )
        shifts, knees = (tuple(map(float, meta.get(key, ()))) for key in ("prior_shifts", "knees"))
        extra, screen = tuple(meta["extra_outputs"]), archive.arrays.get("screen")
        return cls(tuple(stages), pooling, meta["name"], extra, shifts, screen, knees)


def working_memory(network: Architecture, dtype: np.dtype, block: Shape) -> int:
    """About the most bytes that `network_outputs` takes for a ``block``, or for a slice of it."""
    is_copied = not (network.pooling and is_readable(np.empty(1, dtype.newbyteorder("="))))
    largest = (_LARGEST_COPY if is_copied else _LARGEST_PART)[network.ndim]
    part = even_cells(Region.whole(block[-network.ndim :]), largest)[0]
    copy = np.float32().nbytes * network.n_channels * part.padded(network.halo).size
    return working_bytes(network, part.shape) + copy * is_copied


def network_outputs(
    network: Architecture,
    parameters: np.ndarray,
    normalisation: Normalisation,
    data: np.ndarray,
    region: Region,
    keep: np.ndarray | None,
    origin: Shape | None = None,
    screen: Screen | None = None,
) -> Iterator[tuple[Region, np.ndarray]]:
    """Yield the tiles of ``region`` of ``data`` (C, *spatial) that have something to ``keep``,
    with the network's raw outputs. Tiles are relative to ``region``."""
    near = data[:, *region.grown(network.halo, data.shape[1:]).slices]
    if data.dtype.kind == "f" and not max(float(near.max()), -float(near.min())) <= _LARGEST:
        size = tuple(2 * reach + 1 for reach in network.halo)
        refuse_if_reached(data, region.padded(network.halo), size, keep)
    is_copied = not (network.pooling and is_readable(data))
    largest = (_LARGEST_COPY if is_copied else _LARGEST_PART)[network.ndim]
    for part in even_cells(region, largest):
        own = None if keep is None else keep[part.relative_to(region).slices]
        if own is not None:
            if not own.any():
                continue
            around = Region.around(own)
            part, own = around.shifted(part.start), own[around.slices]
        box, shift = part.grown(network.halo, data.shape[1:]), origin or (0,) * network.ndim
        if not network.pooling:  # which has no cells to place, and reflects the image
            box = part.padded(network.halo)
            shift = tuple(-at for at in box.start)
        if is_copied:
            gather(data, box, values := np.empty((len(data), *box.shape), np.float32))
        else:
            values = data[:, *box.slices]
        voxels = Voxels(values, box.shifted(shift).start, normalisation.scaling)
        for tile, found in run_network(
            network, parameters, voxels, part.shifted(shift), own, screen
        ):
            yield tile.relative_to(region.shifted(shift)), found


def bank_taps(banks: Sequence[object]) -> list[np.ndarray]:
    """For each axis, the taps (all channels' filters, length) as the kernel applies them."""
    own = (bank.factors for bank in banks if isinstance(bank, SeparableBank))
    factors = [np.concatenate(same_axis)[:, ::-1] for same_axis in zip(*own, strict=True)]
    for axis in range(1, len(factors)):
        if factors[axis].shape[1] == 1:  # which the kernel would skip
            factors[0], factors[axis] = factors[0] * factors[axis], np.ones_like(factors[axis])
    return factors
