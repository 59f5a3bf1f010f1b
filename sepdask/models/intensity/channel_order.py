"""Notices that an image has its channels in another order than the training images."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sepdask.models.intensity.matching import Comparison
from sepdask.models.intensity.profiles import Profile

_MIN_COST, _MAX_SHARE_LEFT = 0.8, 0.35


def better_order(comparisons: Sequence[Comparison]) -> list[int] | None:
    """The image's channel for each of the model's, if that fits far better than their own order.

    A gain that all channels share plays no part. Where no channel is as in training, each may
    have been stretched on its own, so they are also compared without their gains.
    """
    is_pooled = any(comparison.is_pooled for comparison in comparisons)
    order = _order_by(partial(_traits, is_pooled=is_pooled), comparisons)
    is_stretched = all(c.found.contrast and c.found.noise and c.misfits(1) for c in comparisons)
    return order or (_order_by(_shapes, comparisons) if is_stretched and not is_pooled else None)


def _order_by(
    traits: Callable[[Sequence[Profile]], np.ndarray], comparisons: Sequence[Comparison]
) -> list[int] | None:
    found = traits([comparison.found for comparison in comparisons])
    images = zip(*(comparison.trained for comparison in comparisons), strict=False)
    # (training images, the model's channels, the image's channels, traits)
    gaps = np.array([np.abs(traits(image)[:, None] - found) for image in images])
    costs = gaps.sum(axis=-1)
    as_given = costs.trace(axis1=1, axis2=2).min()
    if as_given < _MIN_COST:
        return None
    from scipy.optimize import linear_sum_assignment  # slow to import

    rows, orders = np.arange(len(found)), [linear_sum_assignment(cost)[1] for cost in costs]
    image = int(np.argmin([cost[rows, o].sum() for cost, o in zip(costs, orders, strict=True)]))
    columns = orders[image]
    detail = gaps[image, ..., -1]
    looks_swapped = detail.trace() - detail[rows, columns].sum() > _MIN_COST / 2
    if not looks_swapped and all(comparison.is_close_match() for comparison in comparisons):
        return None
    is_better = costs[image, rows, columns].sum() < _MAX_SHARE_LEFT * as_given
    return list(map(int, columns)) if is_better else None


def _traits(channels: Sequence[Profile], is_pooled: bool) -> np.ndarray:
    """(channels, traits): logarithms, less their mean over the channels. Detail comes last."""
    rows = []
    for one in channels:
        grain = max(0 if is_pooled else one.noise, one.step / 2, one.contrast / 100, 1e-30)
        level, contrast = abs(one.level) + 3 * grain, max(one.contrast, grain)
        rows.append([level, level, 1] if is_pooled else [level, grain, contrast, one.detail])
    traits = np.array(rows)
    logs = np.log(np.where(traits.all(axis=0), traits, 1))
    return logs - logs.mean(axis=0)


def _shapes(channels: Sequence[Profile]) -> np.ndarray:
    """Those of the `_traits` that a channel's own gain and offset leave as they are."""
    _, grain, contrast, detail = _traits(channels, is_pooled=False).T
    return np.column_stack([contrast - grain, detail])
