import os
import time

import numpy as np
import psutil
import pytest
from scipy import ndimage

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.cluster.executor import Executor, Partitions
from sepdask.errors import MissingInputError
from sepdask.learn.classifiers import networks
from sepdask.learn.sampling.samples import Samples


@pytest.fixture(scope="module")
def processes():
    with connect(workers=2) as client:
        yield client


@pytest.fixture(scope="module")
def threads():
    with connect() as client:
        yield client


@pytest.fixture(params=[None, "threads", "processes"])
def client(request):
    return request.param and request.getfixturevalue(request.param)


def kill_a_worker(client):
    """Kill the one that holds the most results. Its nanny then starts another."""
    client.wait_for_workers(2, timeout=60)
    held = client.has_what()
    address = max(held, key=lambda worker: len(held[worker]))
    assert held[address]
    worker = psutil.Process(client.run(os.getpid, workers=[address])[address])
    assert worker.ppid() == os.getpid()
    worker.kill()


def test_results_come_in_the_order_of_the_items(client):
    def slowly(seconds, table):
        time.sleep(seconds)
        return table[seconds]

    with Executor(client, {0.05: "a", 0: "b"}) as executor:
        assert executor.map(slowly, [0.05, 0, 0]) == ["a", "b", "b"]
        assert executor.map(slowly, []) == []


def test_partitions_are_mapped_regrouped_and_summed_in_order(client):
    words = Partitions.scatter(client, ["a", "b", "c"])
    repeated = words.apply(lambda word, n, end: word * n + end, [1, 2, 3], end=".")
    assert repeated.sum(lambda word: (word, len(word))) == ("a.bb.ccc.", 9)
    assert (words + repeated).take([[0, 4], [2]]).map("-".join) == ["a-bb.", "c"]
    assert words.take([2, [0, 0]]).gather() == ["c", ["a", "a"]]


def test_large_arguments_raise_no_warning(processes):
    ones = np.ones(1_500_000)
    parts = Partitions.scatter(processes, [ones, 2 * ones])
    assert parts.sum(lambda part, other: part @ other, other=ones) == 3 * len(ones)


def test_partitions_stay_apart_on_the_workers(processes):
    parts = Partitions.scatter(processes, [np.ones(500_000)] * 2)
    assert len(set(parts.map(lambda _: os.getpid()))) == 2


def test_an_error_in_an_earlier_step_comes_back_as_itself(client):
    def fail(_):
        raise MissingInputError("the cause")

    with pytest.raises(MissingInputError, match=r"^the cause$"):
        Partitions.scatter(client, [1, 2]).apply(fail).take([[0, 1]]).map(sum)


def learn_filters(client):
    image = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((40, 50)), 1)
    return sd.learn_filters(image, n_filters=3, size=5, client=client).filters


def learn_dictionary(client):
    image = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((80, 80)), 1)
    return sd.learn_dictionary(image, size=4, n_atoms=16, iterations=4, client=client).atoms


def fit_logistic(client):
    features = np.random.default_rng(0).standard_normal((400, 3))
    samples = Samples(features, (features[:, 0] > features[:, 1] ** 2).astype(int), np.ones(400))
    return networks.fit_logistic(samples, 2, client=client).parameters


@pytest.mark.parametrize("learn", [learn_filters, learn_dictionary, fit_logistic])
def test_a_learner_keeps_its_bits_when_a_worker_is_killed(learn, threads, processes, monkeypatch):
    monkeypatch.setattr(networks, "_LOGISTIC_PARTITION", 100)
    monkeypatch.setattr("sepdask.learn.bank.learning._ITERATIONS", 9)
    expected = learn(threads)
    calls, add = [], Partitions.sum

    def killing(*arguments, **keywords):
        calls.append(total := add(*arguments, **keywords))
        if len(calls) == 2:
            kill_a_worker(processes)
        return total

    monkeypatch.setattr(Partitions, "sum", killing)
    np.testing.assert_array_equal(learn(processes), expected)
    assert len(calls) > 2
