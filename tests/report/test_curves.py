import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_curve

import sepdask as sd

RNG = np.random.default_rng(0)
TRUTH = RNG.random((200, 200)) < 0.2
PROBABILITY = expit(RNG.normal(size=TRUTH.shape) + 2 * TRUTH - 1)


def test_curves_follow_scikit_learn_with_few_points(tmp_path):
    model, observer = sd.evaluate(PROBABILITY, TRUTH), sd.evaluate(PROBABILITY > 0.7, TRUTH)
    figure = sd.plot_curves({"model": model, "$observer^$": observer})
    figure.savefig(tmp_path / "curves.png")
    roc, pr = figure.axes
    x, y = roc.lines[0].get_data()
    rates, recalls, _ = roc_curve(TRUTH.ravel(), PROBABILITY.ravel())
    assert len(x) < TRUTH.size / 4
    assert np.interp(x + y, rates + recalls, recalls) == pytest.approx(y, abs=1e-3)
    assert np.trapezoid(y, x) == pytest.approx(model.auc, abs=1e-3)
    recall, precision = pr.lines[0].get_data()
    assert np.diff(recall) @ precision[1:] == pytest.approx(model.pr_auc, abs=1e-3)
    dot = [np.mean(PROBABILITY[side] > 0.7) for side in (~TRUTH, TRUTH)]
    assert roc.lines[-1].get_xydata()[0] == pytest.approx(dot)
    assert [text.get_text() for text in roc.get_legend().get_texts()] == [
        f"model: AUC {model.auc:.3f}",
        f"$observer^$: F1 {observer.f1:.3f}",
    ]


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(sd.InputError, match="probabilities"):
        sd.plot_curves(sd.evaluate(TRUTH, TRUTH))
    with pytest.raises(sd.InputError, match="result of evaluate"):
        sd.plot_curves(PROBABILITY)
