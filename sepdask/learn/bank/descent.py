"""Updates the filters by a gradient step, from the statistics that the workers summed."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sepdask.filters.low_rank import outer_products, rank_one_factors, shrink
from sepdask.learn.bank.sparse_coding import CodingStep, Sums

_MOMENTUM = 0.7


@dataclass
class Descent:
    """Projected gradient descent with momentum, on filters of norm 1."""

    filters: np.ndarray
    velocity: np.ndarray
    shifts: np.ndarray  # since the last step
    restarted: np.ndarray  # since the last step
    rate: float = 0.5
    ceiling: float = math.inf  # an objective above this means too high a learning rate

    @classmethod
    def starting_at(cls, filters: np.ndarray) -> Descent:
        shifts = np.zeros((len(filters), filters.ndim - 1), np.int64)
        return cls(filters, np.zeros_like(filters), shifts, np.zeros(len(filters), bool))

    def next_step(self, *, search: bool) -> CodingStep:
        step = CodingStep(self.filters, self.shifts, self.restarted, search)
        self.shifts, self.restarted = np.zeros_like(self.shifts), np.zeros_like(self.restarted)
        return step

    def update(self, sums: Sums, *, nuclear_weight: float = 0.0) -> None:
        """Take a gradient step, and adapt the learning rate.

        ``nuclear_weight`` is Eq. 2's λ* over a filter's usage. Infinity forces rank one.
        """
        if sums.objective > self.ceiling:
            self.rate /= 2
            self.velocity[...] = 0
        else:
            self.rate = min(1.1 * self.rate, 1.0)
        self.ceiling = sums.objective
        # Usage is the curvature along each tap, exactly so if a filter's atoms do not overlap.
        usage = sums.usage.reshape(-1, *[1] * (self.filters.ndim - 1))
        pull = sums.descent / np.where(usage > 0, usage, np.inf)
        moved = unit(self.filters + self.rate * pull + _MOMENTUM * self.velocity)
        if nuclear_weight:
            moved = _lower_rank(moved, self.rate * nuclear_weight)
            # Lower rank costs some fit, so allow that much of a rise.
            change = moved - self.filters
            self.ceiling += max(float(np.sum(change * (usage * change / 2 - sums.descent))), 0)
        self.filters, self.velocity = moved, moved - self.filters

    def recentre(self) -> None:
        """Shift each filter by whole taps to bring the centre of its energy to the middle."""
        middle = (np.array(self.filters.shape[1:]) - 1) / 2
        centres = np.array([ndimage.center_of_mass(np.square(taps)) for taps in self.filters])
        # A filter that sits half-way between two taps must not hop to and fro.
        shifts = np.where(np.abs(middle - centres) > 0.75, np.rint(middle - centres), 0).astype(int)
        if shifts.any():
            pairs = zip(self.filters, shifts, strict=True)
            self.filters = unit(np.stack([ndimage.shift(f, by, order=0) for f, by in pairs]))
            self.shifts += shifts
            self._mark_changed(np.unique(np.nonzero(shifts)[0]))

    def restart(self, dead: np.ndarray, replacements: np.ndarray) -> None:
        self.filters = self.filters.copy()
        self.filters[dead] = replacements
        self.restarted |= dead
        self._mark_changed(dead)

    def _mark_changed(self, which: np.ndarray) -> None:
        """Mark filters as changed, so that a rise of the objective keeps the learning rate."""
        self.velocity[which] = 0
        self.ceiling = math.inf


def unit(filters: np.ndarray) -> np.ndarray:
    """Return each filter scaled to norm 1, in float32."""
    norms = np.sqrt(np.square(filters).sum(axis=tuple(range(1, filters.ndim)), keepdims=True))
    return (filters / np.where(norms > 0, norms, 1)).astype(np.float32)


def _lower_rank(filters: np.ndarray, amount: float) -> np.ndarray:
    """The nuclear norm's proximal step, then norm 1. The leading term is never shrunk away."""
    shrunk = np.zeros_like(filters) if math.isinf(amount) else unit(shrink(filters, amount))
    lost = ~shrunk.reshape(len(shrunk), -1).any(axis=1)
    if lost.any():
        shrunk[lost] = unit(outer_products(rank_one_factors(filters[lost])))
    return shrunk
