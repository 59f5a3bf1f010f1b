"""Elad and Aharon's denoising: code overlapping patches with a dictionary, and average them."""

import math
from functools import partial, reduce

import numpy as np

from sepdask.filters.banks import SeparableBank
from sepdask.filters.convolution import program_for
from sepdask.geometry import Grid, Region, Shape, round_up
from sepdask.kernels.separable.workspace import Workspace
from sepdask.kernels.sparse.averaging import add_patches, cut_patches
from sepdask.kernels.sparse.factors import transposed
from sepdask.kernels.sparse.pursuit import Responses
from sepdask.models.denoising.dictionaries import AnyDictionary, Dictionary
from sepdask.models.denoising.patches import PatchGrid, as_volume, corners_of

Atoms = AnyDictionary | SeparableBank

# Coding stops at 1.15 sigma for 64 voxels. The noise of a larger patch strays less from its mean.
_MARGIN, _MARGIN_VOXELS = 0.15, 64
# Filters see the image with its mean, in float32. This far from 0, that loses too many digits.
_HIGHEST_FILTERED = 2.0**12
_BATCH_FLOATS = 2**18
# The noisy image's weight beside a coded patch's, for each sigma of that patch's contrast, and at
# most. Elad and Aharon's 30 / sigma beside 64 patches suits only a range of 0 to 255.
_BLEND, _MAX_BLEND = 0.03, 0.15
# In sigmas. More than this is structure that the atoms cannot express, not noise.
_MAX_CHANGE = 2.0


class PatchCoder:
    """Denoises an image whose noise has a standard deviation of 1, with one dictionary."""

    def __init__(self, dictionary: AnyDictionary) -> None:
        self.size: Shape = tuple(dictionary.size)
        self._coder = dictionary.coder()
        voxels = math.prod(self.size)
        gain = 1 + _MARGIN * math.sqrt(min(_MARGIN_VOXELS / voxels, 1))
        self._error = voxels * gain * gain

    def change(
        self, values: np.ndarray, box: Region, shape: Shape, region: Region, stride: Shape
    ) -> np.ndarray:
        """What to add in ``region``, given the ``values`` in ``box`` of an image of ``shape``.

        Values that are NaN do not count, and their change is NaN.
        """
        grid = PatchGrid(shape, self.size, stride)
        extent = grid.extent(region)
        values = values[extent.relative_to(box).slices]
        # Past the edge of an image that is smaller than a patch, nothing counts.
        short = [(0, max(side - n, 0)) for side, n in zip(self.size, shape, strict=True)]
        values = np.ascontiguousarray(np.pad(values, short, constant_values=np.nan))
        starts = [along - along[0] for along in grid.starts(region)]
        changes, weights = np.zeros((2, *values.shape), np.float32)
        # A batch is whole rows of patches from one plane, which keeps them in C order.
        counts = tuple(map(len, starts))
        rows = max(_BATCH_FLOATS // (max(math.prod(self.size), 256) * counts[-1]), 1)
        for batch in Grid(counts, (1, rows, counts[-1])[-len(counts) :]):
            ranges = [along[span] for along, span in zip(starts, batch.slices, strict=True)]
            self._add_batch(values, corners_of(ranges), changes, weights)
        own = region.relative_to(extent).slices
        return np.where(np.isnan(values[own]), np.float32("nan"), changes[own] / weights[own])

    def _add_batch(
        self, values: np.ndarray, corners: np.ndarray, changes: np.ndarray, weights: np.ndarray
    ) -> None:
        size, count = self.size, len(corners)
        patches = np.empty((count, *(1, *size)[-3:]), np.float32)
        means, scales = np.empty((2, count))
        cut_patches(as_volume(values), corners, patches, means, scales)
        places = corners[:, -len(size) :]
        coded = self._approximate(patches.reshape(count, *size), values, places, means, scales == 1)
        coded = np.ascontiguousarray(coded, np.float32).reshape(patches.shape)
        rule = (_BLEND, _MAX_BLEND, _MAX_CHANGE)
        add_patches(patches, coded, scales, corners, rule, as_volume(changes), as_volume(weights))

    def _approximate(
        self,
        patches: np.ndarray,
        values: np.ndarray,
        corners: np.ndarray,
        means: np.ndarray,
        whole: np.ndarray,
    ) -> np.ndarray:
        """Approximate ``patches``, which are ``values`` at ``corners`` less their ``means``."""
        return self._coder.approximate(patches, error=self._error)


class FilteringCoder(PatchCoder):
    """Gets the patches' correlations with the atoms by K separable filters, recombined."""

    def __init__(self, bank: SeparableBank) -> None:
        weights = np.eye(bank.rank) if bank.weights is None else bank.weights.astype(float)
        atoms = _combined(bank.factors, weights)
        norms = np.array([math.sqrt(math.fsum((atom * atom).flat)) for atom in atoms])
        used = norms > 0
        atoms = np.stack([atom / norm for atom, norm in zip(atoms[used], norms[used], strict=True)])
        super().__init__(Dictionary(atoms))
        self._rank = min(bank.rank, len(atoms), atoms[0].size)
        self._sums = np.array([math.fsum(atom.flat) for atom in atoms])
        # The kernel convolves, and flipping the factors makes that a correlation.
        flipped = [factor[:, ::-1] for factor in bank.factors]
        self._program = program_for([SeparableBank(flipped)])
        self._weights = transposed(weights[used] / norms[used, None])

    def _approximate(
        self,
        patches: np.ndarray,
        values: np.ndarray,
        corners: np.ndarray,
        means: np.ndarray,
        whole: np.ndarray,
    ) -> np.ndarray:
        responses, places = self._responses(values, corners)
        code = partial(self._coder.approximate, error=self._error, sparsity=self._rank)

        def by_filters(which: slice | np.ndarray) -> np.ndarray:
            given = Responses(responses, places[which], self._weights, means[which], self._sums)
            return code(patches[which], responses=given)

        if not (direct := ~whole | (np.abs(means) > _HIGHEST_FILTERED)).any():
            return by_filters(slice(None))
        coded = np.empty_like(patches)
        coded[~direct], coded[direct] = by_filters(~direct), code(patches[direct])
        return coded

    def _responses(self, values: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each filter's flat responses, and the patches' places in them."""
        box = Region(tuple(corners[0].tolist()), tuple((corners[-1] + 1).tolist()))
        context = Region(box.start, tuple((corners[-1] + self.size).tolist()))
        # An odd number of cache lines for each filter, so that they do not compete for cache sets.
        responses = np.empty((len(self._weights), round_up(box.size, 32) + 16), np.float32)
        by_place = responses[:, : box.size].reshape(len(responses), *box.shape)
        Workspace(self._program, box.shape).run(values[None], context, by_place)
        return responses, np.ravel_multi_index(tuple((corners - corners[0]).T), box.shape)


def patch_coder(atoms: Atoms) -> PatchCoder:
    """The coder for a dictionary, or for a separable bank that approximates one."""
    return FilteringCoder(atoms) if isinstance(atoms, SeparableBank) else PatchCoder(atoms)


def _combined(factors: tuple[np.ndarray, ...], weights: np.ndarray) -> np.ndarray:
    """The bank's full filters, computed without BLAS, whose bits depend on the CPU."""
    atoms = np.zeros((len(weights), *(factor.shape[1] for factor in factors)))
    for k, column in enumerate(weights.T):
        atoms += reduce(np.multiply.outer, [factor[k] for factor in factors], column)
    return atoms
