import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve
from threadpoolctl import threadpool_limits

from sepdask.cluster.connect import connect
from sepdask.learn.classifiers import networks
from sepdask.learn.classifiers.fitting import best_threshold
from sepdask.learn.classifiers.networks import Network, fit_logistic, fit_perceptron
from sepdask.learn.sampling.samples import Samples


def random_samples(n, n_classes):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((n, 6))
    targets = (features[:, :n_classes] + rng.gumbel(size=(n, n_classes))).argmax(axis=1)
    return Samples(features, targets, rng.uniform(0.5, 2, n))


@pytest.mark.parametrize("n_classes", [2, 4])
def test_gradient_matches_finite_differences(n_classes):
    samples, widths = random_samples(30, n_classes), (6, 5, 4, n_classes - 1)
    start = Network.random(widths, np.random.default_rng(0)).parameters.astype(float) + 0.01
    numeric = approx_fprime(start, lambda values: Network(widths, values).loss(samples)[0])
    np.testing.assert_allclose(Network(widths, start).loss(samples)[1], numeric, atol=1e-4)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # its successor is not in older releases
def test_l1_logistic_regression_equals_scikit_learn():
    samples, penalty = random_samples(2000, 2), 0.02
    (ours,) = fit_logistic(samples, 2, penalty).layers()
    theirs = LogisticRegression(
        C=1 / (penalty * samples.weights.sum()), l1_ratio=1, solver="saga", tol=1e-8, random_state=0
    ).fit(samples.features, samples.targets, samples.weights)
    np.testing.assert_allclose(ours[:, 0], [*theirs.coef_[0], *theirs.intercept_], atol=1e-3)
    assert (ours[2:-1] == 0).all()


def test_the_threshold_has_the_best_weighted_f1():
    samples = random_samples(5000, 2)
    scores = 1 / (1 + np.exp(3 + samples.features[:, 0] - samples.features[:, 1]))
    scored = Samples(np.c_[1 - scores, scores], samples.targets, samples.weights)
    threshold = best_threshold(scored)
    precision, recall, _ = precision_recall_curve(
        samples.targets, scores, sample_weight=samples.weights
    )
    reached = f1_score(samples.targets, scores >= threshold, sample_weight=samples.weights)
    assert reached == pytest.approx(
        (2 * precision * recall / (precision + recall + 1e-12)).max(), abs=2e-3
    )


def test_many_samples_are_fitted_on_the_workers(monkeypatch):
    monkeypatch.setattr(networks, "_LOGISTIC_PARTITION", 1000)
    monkeypatch.setattr(networks, "_PERCEPTRON_PARTITION", 1000)
    samples = random_samples(3000, 3)
    start = Network.random((6, 8, 2), np.random.default_rng(0))

    @threadpool_limits.wrap(limits=1)
    def fit(client):
        perceptron = fit_perceptron(samples, start, 600, np.random.default_rng(0), client=client)
        return fit_logistic(samples, 3, client=client), perceptron

    alone = fit(None)
    with connect() as client:
        threads = fit(client)
    with connect(workers=2) as client:
        processes = fit(client)
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    for one, other, whole in zip(threads, processes, alone, strict=True):
        np.testing.assert_array_equal(one.parameters, other.parameters)
        assert one.loss(samples)[0] == pytest.approx(whole.loss(samples)[0], rel=0.01)
    np.testing.assert_allclose(threads[0].parameters, alone[0].parameters, atol=1e-4)
