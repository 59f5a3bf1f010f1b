"""Stages of separable filters and pointwise mixing, which follow the model's bank."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sepdask.errors import InputError, check_bool, whole_number
from sepdask.filters.archive import Archive, LimitError, frozen_array
from sepdask.filters.banks import SeparableBank
from sepdask.geometry import Grid, Region, Shape
from sepdask.kernels.classify.pointwise import to_probabilities
from sepdask.kernels.network.stack_program import Stack, StackWorkspace, StageShape
from sepdask.models.features import Features, wanted_tiles
from sepdask.models.limits import MAX_REACH, MAX_SCRATCH, MAX_STAGES, MAX_WIDTH

# Wide enough to share the halo's cost, and narrow enough for the slabs to stay in cache.
_TILES = {2: (2048, 192), 3: (128, 64, 64)}


@dataclass(frozen=True, eq=False)
class Stage:
    """``filtered(x) @ weights + biases``, plus ``x`` if residual.

    ``factors`` holds an array (inputs, taps) for each axis, in the order of correlation. An axis
    with a single tap is not filtered, and that tap is 1.
    """

    factors: tuple[np.ndarray, ...]
    dilations: Shape
    weights: np.ndarray
    biases: np.ndarray
    residual: bool

    def __post_init__(self) -> None:
        factors = tuple(frozen_array("a stage's filters", f, ndim=2) for f in self.factors)
        object.__setattr__(self, "factors", factors)
        object.__setattr__(self, "weights", frozen_array("a stage's weights", self.weights, ndim=2))
        object.__setattr__(self, "biases", frozen_array("a stage's biases", self.biases, ndim=1))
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
        return StageShape(len(self.biases), taps, self.dilations, self.residual)


@dataclass(frozen=True, eq=False)
class DeepClassifier:
    """A ReLU follows every stage but the last, which gives logits as a `DenseClassifier` does.

    The first stage only mixes, as its filters are the model's bank.
    """

    stages: tuple[Stage, ...]

    def __post_init__(self) -> None:
        shapes = [stage.shape for stage in self.stages]
        if not 2 <= len(shapes) <= MAX_STAGES or max(s.width for s in shapes) > MAX_WIDTH:
            raise LimitError(
                f"A deep classifier has 2 to {MAX_STAGES} stages of up to {MAX_WIDTH} channels."
            )
        if (
            [s.width for s in shapes[:-1]] != [len(stage.weights) for stage in self.stages[1:]]
            or len({len(s.taps) for s in shapes}) > 1
            or shapes[0] != StageShape.undilated(shapes[0].width, (1,) * len(shapes[0].taps))
        ):
            raise InputError("the classifier's stages do not fit one another")

    @property
    def name(self) -> str:
        return "deep"

    @property
    def n_inputs(self) -> int:
        return len(self.stages[0].weights)

    @property
    def n_outputs(self) -> int:
        return len(self.stages[-1].biases)

    def check(self, features: Features) -> None:
        bank = features.banks[0]
        is_plain = isinstance(bank, SeparableBank) and bank.weights is None
        if not is_plain or [n % 2 for n in bank.size] != [1] * len(self.stages[0].factors):
            raise InputError("a deep classifier needs separable filters of odd size on its axes")
        if max(halo := self.stack(features).halo) > MAX_REACH:
            raise LimitError(f"The model reaches {halo} voxels, and the limit is {MAX_REACH}.")
        slab = math.prod(self.stack(features).context(_TILES[len(halo)])[1:])
        widest = max(len(stage.biases) for stage in self.stages)
        if 4 * widest * slab * (2 * halo[0] + len(self.stages)) > MAX_SCRATCH:
            raise LimitError("The model is so wide and reaches so far that it needs over 4 GiB.")

    def stack(self, features: Features) -> Stack:
        bank, first = features.banks[0], self.stages[0].shape
        shapes = [first._replace(taps=bank.size), *(stage.shape for stage in self.stages[1:])]
        return Stack(len(features.banks), len(bank), shapes)

    def one_slice_deep(self) -> DeepClassifier:
        """A 2D classifier as a 3D one, which takes each slice of a stack alone."""
        return DeepClassifier(
            tuple(
                replace(
                    stage,
                    factors=(np.ones((len(stage.weights), 1)), *stage.factors),
                    dilations=(1, *stage.dilations),
                )
                for stage in self.stages
            )
        )

    def scratch_bytes(self, features: Features, shape: Shape) -> int:
        """What `sweep` holds for a region of up to ``shape``."""
        tile = tuple(map(min, shape, _TILES[len(shape)]))
        logits = 4 * (self.n_outputs + 1) * math.prod(tile)
        return StackWorkspace(self.stack(features), tile).n_bytes + 2 * logits

    def sweep(
        self, features: Features, data: np.ndarray, region: Region, keep: np.ndarray | None
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """As ``Features.sweep``, but yields probabilities."""
        stack, tiles = self.stack(features), _even_tiles(region.shape)
        workspace = StackWorkspace(stack, tiles.cell)
        self.pack(features, stack, workspace.parameters)
        for tile, wanted in wanted_tiles(tiles, keep):
            image = workspace.image(tile.shape)
            features.fill(data, tile.shifted(region.start), stack.halo, wanted, image)
            values = workspace.run(tile.shape)
            to_probabilities(values.reshape(len(values), -1))
            yield tile, values

    def pack(self, features: Features, stack: Stack, numbers: np.ndarray) -> None:
        """Write the bank and the stages as ``stack`` lays them out."""
        for k, stage in enumerate(self.stages):
            inputs, mixing = stack.inputs(k), stack.mixing(numbers, k)
            mixing[inputs, : len(stage.biases)] = stage.weights
            mixing[-1, : len(stage.biases)] = stage.biases
            factors = stage.factors if k else bank_taps(features)
            for view, factor in zip(stack.factors(numbers, k), factors, strict=True):
                view[:, inputs] = factor.T

    def to_archive(self) -> Archive:
        parts = {}
        for k, stage in enumerate(self.stages):
            arrays = {f"factor{axis}": factor for axis, factor in enumerate(stage.factors)}
            arrays |= {"weights": stage.weights, "biases": stage.biases}
            meta = {"dilations": stage.dilations, "residual": stage.residual}
            parts[f"stage{k}"] = Archive("stage", meta, arrays)
        return Archive.of_parts("deep", {"n_stages": len(parts)}, parts)

    @classmethod
    def from_archive(cls, archive: Archive) -> DeepClassifier:
        stages = []
        for part in (archive.part(f"stage{k}") for k in range(archive.meta["n_stages"])):
            arrays, dilations = part.arrays, tuple(part.meta["dilations"])
            factors = tuple(arrays[f"factor{axis}"] for axis in range(len(dilations)))
            residual = check_bool("residual", part.meta["residual"])
            stages.append(Stage(factors, dilations, arrays["weights"], arrays["biases"], residual))
        return cls(tuple(stages))


def bank_taps(features: Features) -> list[np.ndarray]:
    """(all channels' filters, taps) for each axis, as the kernel applies them."""
    banks = (bank.factors for bank in features.banks if isinstance(bank, SeparableBank))
    factors = [np.concatenate(same_axis)[:, ::-1] for same_axis in zip(*banks, strict=True)]
    for axis in range(1, len(factors)):
        if factors[axis].shape[1] == 1:  # which the kernel would skip
            factors[0], factors[axis] = factors[0] * factors[axis], np.ones_like(factors[axis])
    return factors


def unpack(stack: Stack, numbers: np.ndarray) -> tuple[tuple[SeparableBank, ...], DeepClassifier]:
    """Each channel's bank and the classifier: the reverse of `DeepClassifier.pack`."""
    stages, banks = [], []
    for k, shape in enumerate(stack.shapes):
        inputs, mixing = stack.inputs(k), stack.mixing(numbers, k)[:, : shape.width]
        factors = tuple(view[:, inputs].T for view in stack.factors(numbers, k))
        if k == 0:
            by_channel = (np.split(factor[:, ::-1], stack.n_channels) for factor in factors)
            banks = [SeparableBank(own) for own in zip(*by_channel, strict=True)]
            factors = (np.ones((len(inputs), 1)),) * len(factors)
        stages.append(Stage(factors, shape.dilations, mixing[inputs], mixing[-1], shape.residual))
    return tuple(banks), DeepClassifier(tuple(stages))


def _even_tiles(shape: Shape) -> Grid:
    """Of about one size, since a sliver would pay for a whole halo."""
    counts = Grid(shape, _TILES[len(shape)]).counts
    return Grid(
        shape, tuple(max(-(-n // max(c, 1)), 1) for n, c in zip(shape, counts, strict=True))
    )
