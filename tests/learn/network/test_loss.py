import numpy as np
import pytest
from scipy.special import softmax

from sepdask.learn.network.loss import Loss
from sepdask.learn.network.scoring import THRESHOLDS, Counts


def probabilities(logits):
    return softmax(np.vstack([0 * logits, logits]) if len(logits) == 1 else logits, axis=0)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_the_gradient_is_that_of_cross_entropy_plus_soft_dice(n_classes):
    rng, loss = np.random.default_rng(0), Loss(np.ones(n_classes, np.float32), 1.0)
    logits, direction = rng.normal(size=(2, loss.n_logits, 500))
    targets = rng.integers(-1, n_classes, 500).astype(np.int8)

    def value(at):
        found, known = probabilities(at)[:, targets >= 0], targets[targets >= 0]
        truth = known == np.arange(n_classes)[:, None]
        dice = 2 * (found * truth).sum(axis=1) / (found.sum(axis=1) + truth.sum(axis=1) + 1)
        return -np.log(found[truth]).mean() - dice[1:].mean()

    errors, total = loss.gradient(logits.astype(np.float32), targets, loss.new_state())
    slope = (value(logits + 1e-6 * direction) - value(logits - 1e-6 * direction)) / 2e-6
    assert (errors * direction).sum() / total == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_counts_give_the_best_threshold_and_its_scores(n_classes):
    rng = np.random.default_rng(0)
    targets = rng.integers(n_classes, size=3000) * (rng.random(3000) < 0.3)
    found = softmax(
        3 * (targets == np.arange(n_classes)[:, None]) + rng.normal(0, 2, (n_classes, 3000)), axis=0
    )

    def scores(threshold):
        given = np.where(1 - found[0] >= threshold, found[1:].argmax(axis=0) + 1, 0)
        hits = ((given == targets) & (given > 0)).sum()
        return hits / max((given > 0).sum(), 1), hits / (targets > 0).sum()

    counts = Counts.of(found[n_classes == 2 :], targets, np.ones(n_classes))
    best = counts.best_threshold()
    assert counts.precision_and_recall(best) == pytest.approx(scores(best), abs=1e-5)
    f1 = [2 * p * r / (p + r or 1) for p, r in map(scores, [best, *THRESHOLDS])]
    assert f1[0] >= 0.999 * max(f1)
