"""Codes the patches of a tile, with a dictionary or with its separable approximation."""

import math
from functools import partial, reduce

import numpy as np

from sepdask.filters.banks import SeparableBank
from sepdask.filters.convolution import program_for
from sepdask.geometry import Region, Shape, round_up
from sepdask.kernels.separable.workspace import Workspace
from sepdask.kernels.sparse.averaging import centred_correlations
from sepdask.models.denoising.dictionaries import AnyDictionary, Dictionary

Atoms = AnyDictionary | SeparableBank

# Coding stops at 1.15 sigma for 64 voxels. The noise of a larger patch strays less from its mean.
_MARGIN, _MARGIN_VOXELS = 0.15, 64
# Filters see the image with its mean, in float32. This far from 0, that loses too many digits.
_HIGHEST_FILTERED = 2.0**12


class PatchCoder:
    """For patches with noise of standard deviation 1, and without their means."""

    def __init__(self, dictionary: AnyDictionary) -> None:
        self.size: Shape = tuple(dictionary.size)
        self._coder = dictionary.coder()
        voxels = math.prod(self.size)
        gain = 1 + _MARGIN * math.sqrt(min(_MARGIN_VOXELS / voxels, 1))
        self._error = voxels * gain * gain

    def __call__(
        self,
        patches: np.ndarray,
        values: np.ndarray,
        corners: np.ndarray,
        means: np.ndarray,
        whole: np.ndarray,
    ) -> np.ndarray:
        """Approximate ``patches``, which were cut from ``values`` at ``corners`` in C order."""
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
        self._program = program_for([SeparableBank(flipped, weights[used] / norms[used, None])])

    def __call__(
        self,
        patches: np.ndarray,
        values: np.ndarray,
        corners: np.ndarray,
        means: np.ndarray,
        whole: np.ndarray,
    ) -> np.ndarray:
        correlations = self._correlations(values, corners, means)
        code = partial(self._coder.approximate, error=self._error, sparsity=self._rank)
        direct = ~whole | (np.abs(means) > _HIGHEST_FILTERED)
        correlations[direct] = 0
        coded = code(patches, correlations=correlations)
        if direct.any():
            coded[direct] = code(patches[direct])
        return coded

    def _correlations(
        self, values: np.ndarray, corners: np.ndarray, means: np.ndarray
    ) -> np.ndarray:
        box = Region(tuple(corners[0].tolist()), tuple((corners[-1] + 1).tolist()))
        context = Region(box.start, tuple((corners[-1] + self.size).tolist()))
        # An odd number of cache lines for each atom, so that they do not compete for cache sets.
        responses = np.empty((len(self._sums), round_up(box.size, 32) + 16), np.float32)
        by_place = responses[:, : box.size].reshape(len(responses), *box.shape)
        Workspace(self._program, box.shape).run(values[None], context, by_place)
        places = np.ravel_multi_index(tuple((corners - corners[0]).T), box.shape)
        out = np.empty((len(corners), len(self._sums)), np.float32)
        centred_correlations(responses, places, means, self._sums, out)
        return out


def patch_coder(atoms: Atoms) -> PatchCoder:
    return FilteringCoder(atoms) if isinstance(atoms, SeparableBank) else PatchCoder(atoms)


def _combined(factors: tuple[np.ndarray, ...], weights: np.ndarray) -> np.ndarray:
    """As ``SeparableBank.reconstruct``, but without BLAS, whose bits depend on the CPU."""
    atoms = np.zeros((len(weights), *(factor.shape[1] for factor in factors)))
    for k, column in enumerate(weights.T):
        atoms += reduce(np.multiply.outer, [factor[k] for factor in factors], column)
    return atoms
